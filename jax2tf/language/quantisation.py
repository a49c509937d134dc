"""Quantising a language model as far as its budget allows, on text that did not calibrate it."""

import dataclasses
import math
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path

import numpy as np

from jax2tf.backends.common.interface import Written
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import InputError, VerificationError
from jax2tf.exporting import memory, reporting
from jax2tf.exporting.quantised import advice, summary
from jax2tf.exporting.quantised.budget import Budget
from jax2tf.exporting.quantised.errors import Errors
from jax2tf.exporting.report import Report
from jax2tf.frontend.entry import Entry
from jax2tf.language.calibration import Passages
from jax2tf.language.generation import open_model
from jax2tf.language.verification import Call, replay
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.evaluate import Evaluator, Observer
from jax2tf.quantise.planner import CalibrationData, Planner
from jax2tf.quantise.recipe import CALIBRATED, Recipe, default_budget
from jax2tf.quantise.search import Score, search

# Random tokens are no text, so they only have to show that nothing is broken far into the context.
# SmolLM2's error on them is nearly three times that on text.
_BUDGETS_ON_RANDOM_TOKENS, _ERRORS_ON_RANDOM_TOKENS = 2, 4
_LOGITS = ("decode", "logits")
_RANDOM = "random tokens, after each prefill and up to the end of the context"


def for_language_model(recipe: Recipe | None, note: Callable[[str], None]) -> Recipe | None:
    """The recipe without fixed scales for activations, which a few tokens exceed a thousandfold."""
    if recipe is None or set(CALIBRATED).isdisjoint([recipe.precision, *recipe.weights.values()]):
        return recipe
    if recipe.integer_io:
        raise InputError("a language model takes tokens and gives float32 logits; drop integer_io")
    note('8-bit weights are "dynamic" in a language model, whose activations have no fixed range')
    dynamic = dict.fromkeys(CALIBRATED, "dynamic")
    weights = {name: dynamic.get(to, to) for name, to in recipe.weights.items()}
    precision = dynamic.get(recipe.precision, recipe.precision)
    return dataclasses.replace(recipe, precision=precision, weights=weights)


def _score(errors: Errors, budget: float) -> Score:
    logits = errors.outputs[_LOGITS]
    error = float(max(logits.relative(), math.sqrt(logits.divergence() or 0)))
    return Score(error, error / budget)


@dataclasses.dataclass
class Quantisation:
    backend: QuantisingBackend
    recipe: Recipe
    entries: Sequence[Entry]
    # Gives the logits of many tokens, so that it calibrates every layer at once. It is not written.
    reader: Entry
    passages: Passages
    path: Path

    def write(self, in_floats: Report, far: Sequence[Call]) -> Report:
        """Leaves at `path` the narrowest model found within the budget, or raises."""
        recipe, progress = self.recipe, self.backend.settings.progress
        held_out, description = self.passages.held_out, self.passages.description
        # Most logits are of tokens that are never chosen, and err most. So their error may be twice
        # that of other outputs, while the limit on divergence, the budget squared, stays the same.
        budget = recipe.budget or 2 * default_budget(recipe)
        planner = self._calibrated()
        written, errors = Written({}), Errors()

        def trial(precisions: Precisions, isolated: Sequence[Layer] | None) -> Score:
            nonlocal written, errors
            shutil.rmtree(self.path.parent)
            self.path.parent.mkdir()
            written = self.backend.write_as(
                self.entries, [], self.path, planner.quantise(precisions)
            )
            memory.release()
            errors = self._measure(held_out if isolated is None else held_out[:1])
            return _score(errors, budget)

        progress("Rounding the weights, and measuring the error")
        first = trial(planner.first_choices(), None)
        solution = search(planner, first, trial, progress)
        if solution.sensitivities:
            trial(solution.precisions, None)
        Budget(budget, None).check(score := _score(errors, budget), description, solution, recipe)
        far_off = self._measure([far]).outputs[_LOGITS].relative()
        limit = max(_BUDGETS_ON_RANDOM_TOKENS * budget, _ERRORS_ON_RANDOM_TOKENS * score.error)
        if not far_off <= limit:
            raise VerificationError(
                f"In {recipe.precision}, logits are off by {score.error:.1%} of their spread "
                f"on text, and by {far_off:.1%} on {_RANDOM}. Choose a wider precision. Nothing "
                "was exported."
            )

        report = reporting.describe(in_floats.to, self.backend, self.entries, self.path, written)
        report.quantization = {
            "precision": recipe.precision,
            "float_size_bytes": in_floats.size_bytes,
            "budget": budget,
            "outputs": list(summary.output_reports(errors)),
            "layers": [summary.layer_report(planner, solution, x) for x in solution.precisions],
            "codes": [],
            "measured_on": description,
            "coverage": [{"case": _RANDOM, "handling": "probed", "error": float(far_off)}],
            "advice": advice.on_budget_alone(recipe, solution.precisions, first.error),
        }
        report.verification = f"in float32, {in_floats.verification}; quantised, on {description}"
        report.tolerance, report.max_error = budget, score.error
        report.max_abs_error = errors.worst_element.absolute
        return report

    def _calibrated(self) -> Planner:
        backend, reader, texts = self.backend, self.reader, self.passages.calibrating
        graphs = {x.name: backend.lowered(x) for x in [*self.entries, *[reader] * bool(texts)]}
        planner = Planner(graphs, self.recipe, backend.policy)
        # A prefill needs no queries in its last layer, and so merges other weights there.
        in_decode = set(graphs["decode"].walk())
        for layer in (x for x in planner.layers if in_decode.isdisjoint(x.nodes)):
            layer.prefer_not(["int4"], "only a prefill reads it, and no text calibrates it")
        (count,), _ = reader.inputs["input_pos"]
        names = list(reader.inputs)[2:]

        def run(observe: Observer) -> None:
            evaluate = Evaluator(backend.target)
            for number, tokens in enumerate(texts, 1):
                backend.settings.progress(f"Calibrating on passage {number} of {len(texts)}")
                cache = [np.zeros(*reader.inputs[name]) for name in names]
                for at in np.arange(len(tokens), dtype=np.int32).reshape(-1, count):
                    inputs = [np.array([tokens], np.int32)[:, at], at, *cache]
                    results = evaluate(graphs[reader.name], inputs, {}, observe)
                    cache = list(map(dict(zip(reader.outputs, results)).__getitem__, names))
            backend.settings.progress("Fitting the weights to their inputs")

        planner.calibrate(CalibrationData(run if texts else None, bool(texts), True, {}), ())
        return planner

    def _measure(self, conversations: Sequence[Sequence[Call]]) -> Errors:
        errors = Errors([_LOGITS])
        with open_model(self.path, isolated=True) as decoder:
            for calls in conversations:
                for _, got, want in replay(decoder, calls):
                    errors.add("decode", {"logits": got}, {"logits": want})
        return errors
