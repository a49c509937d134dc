"""Quantising an export as far as its error budget allows."""

import collections
import shutil
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from jax2tf import dtypes
from jax2tf.backends.common.child_process import TimeLimit
from jax2tf.backends.common.interface import (
    Runtime,
    Sample,
    Samples,
    Written,
    in_sequence,
)
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.errors import InputError, VerificationError
from jax2tf.exporting import memory, time_limits, verification
from jax2tf.exporting.budget import Tally
from jax2tf.exporting.samples import leading_to
from jax2tf.frontend.entry import Entry, Reset
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.graph import Value
from jax2tf.quantise import evaluate
from jax2tf.quantise.plan import Levels, Part, Plan
from jax2tf.quantise.precision import Precision
from jax2tf.quantise.recipe import BITS, FULL, Recipe, usual_budget
from jax2tf.quantise.rounding import Grid
from jax2tf.quantise.search import Outcome, Result, search

_EXAMPLES_IN_A_QUICK_TRIAL = 12
_MOST_BLAMED, _PROGRESS_LINES = 5, 4


class Quantising:
    def __init__(
        self,
        backend: QuantisingBackend,
        recipe: Recipe,
        entries: Sequence[Entry],
        cases: Samples,
        stable: Samples,
        tolerance: float | None,
        least_budget: float,
    ) -> None:
        """`tolerance` limits each element, and then takes the place of the default budget.

        `stable` are the cases on which JAX's own answer is certain enough to measure an error.
        """
        self._backend, self._recipe, self._entries, self._cases = backend, recipe, entries, cases
        self._tolerance, self._progress = tolerance, backend.settings.progress
        self.budget = recipe.budget or (
            None if tolerance is not None else max(usual_budget(recipe), least_budget)
        )
        # Made-up inputs say little of a model for which there are real ones.
        real = {sample.entry for sample in cases if sample.given_by_user}
        own = [x for x in stable if not isinstance(x.entry, Reset)]
        for entry in entries:
            if not isinstance(entry, Reset) and not any(x.entry is entry for x in own):
                raise InputError(
                    f"JAX's own answers for {entry.name} change with a rounding error on random "
                    "inputs, so the cost of quantising cannot be measured; give examples"
                )
        self.judged = [x for x in own if x.given_by_user or x.entry not in real]
        graphs = {entry.name: backend.lowered(entry) for entry in entries}
        self._plan = Plan(graphs, recipe, backend.integer_ops)
        self._ports: dict[tuple[str, str], dict[str, Grid]] = {}
        self._calibrate([x for x in own if x.given_by_user])
        self.tally = Tally()

    def _script(self, wanted: Samples) -> Samples:
        """With state, the samples before them have to run too."""
        if not self._entries[0].state.initial:
            return wanted
        return self._cases[: 1 + next(i for i, x in enumerate(self._cases) if x is wanted[-1])]

    def _float_ports(self) -> Iterator[tuple[tuple[str, str], str, Value]]:
        for entry in self._entries if self._recipe.integer_io else ():
            graph = self._plan.graphs[entry.name]
            for side, names, values in (
                ("inputs", entry.own_inputs.types, graph.inputs),
                ("outputs", entry.own_outputs, graph.outputs),
            ):
                floats = ((n, x) for n, x in zip(names, values) if dtypes.is_float(x.dtype))
                yield from (((entry.name, side), name, x) for name, x in floats if x.const is None)

    def _calibrate(self, real: Samples) -> None:
        graphs, wanted = self._plan.graphs, real or self.judged
        if any(node.op not in evaluate.OPS for graph in graphs.values() for node in graph.walk()):
            return
        evaluator, script = evaluate.Evaluator(self._backend.target), self._script(wanted)
        watched = set(map(id, wanted))

        def run(watch: evaluate.Watch) -> None:
            numbered = enumerate(script)

            def step(entry: Entry, feeds: Feeds) -> Feeds:
                number, sample = next(numbered)
                if number % -(-len(script) // _PROGRESS_LINES) == 0:
                    self._progress(f"Calibrating on sample {number + 1} of {len(script)}")
                arrays = [feeds[name] for name in entry.inputs]
                shown = watch if id(sample) in watched else lambda value, x: None
                results = evaluator(graphs[entry.name], arrays, entry.sizes_of(feeds), shown)
                return dict(zip(entry.outputs, results))

            collections.deque(in_sequence(script, step), maxlen=0)
            self._progress("Fitting the weights to their inputs")

        ports = list(self._float_ports())
        self._plan.calibrate(run, is_real=bool(real), ports={value for *_, value in ports})
        for key, name, value in ports:
            if not (grid := self._plan.grid(value)):
                raise InputError(
                    f"{name} of {key[0]} holds infinities or masks, and cannot travel as integers; "
                    "drop integer_io, or keep those out of it"
                )
            self._ports.setdefault(key, {})[name] = grid

    def _write(self, precision: Precision, path: Path) -> Written:
        shutil.rmtree(path) if path.is_dir() else path.unlink(missing_ok=True)
        precision.ports = self._ports
        written = self._backend.write_as(self._entries, self._cases, path, precision)
        memory.release()
        return written

    def _run(self, runtime: Runtime, script: Samples, judged: Samples, tally: Tally) -> Tally:
        def call(entry: Entry, feeds: Feeds) -> Feeds:
            taken, given = (self._ports.get((entry.name, x), {}) for x in ("inputs", "outputs"))
            coded = {name: grid.codes(feeds[name]) for name, grid in taken.items()}
            results = runtime.run(entry, self._backend.as_stored(entry, feeds) | coded)
            return results | {name: grid.numbers(results[name]) for name, grid in given.items()}

        counted = set(map(id, judged))
        for sample, got in in_sequence(script, call, holds_state=self._entries[0].state.held):
            if id(sample) in counted:
                tally.add(sample, verification.with_nan_accepted(leading_to(sample, script), got))
        return tally

    def _result(self, tally: Tally) -> Result:
        limited = [(tally.error(), self.budget), (tally.worst.relative, self._tolerance)]
        excess = max(error / (limit + 1e-30) for error, limit in limited if limit is not None)
        return Result(tally.error(), excess)

    def _few(self) -> Samples:
        counts = collections.Counter[Entry]()

        def is_early(sample: Sample) -> bool:
            counts[sample.entry] += 1
            return counts[sample.entry] <= _EXAMPLES_IN_A_QUICK_TRIAL

        return (
            self.judged if self._entries[0].state.initial else list(filter(is_early, self.judged))
        )

    def write(self, path: Path, limit: TimeLimit) -> tuple[Written, list[str]]:
        """Also returns the runtimes on which it was measured."""
        plan, backend = self._plan, self._backend
        self._progress("Rounding the weights")
        if backend.missing_runtime():
            self.outcome = Outcome({p: p.ladder[0] for p in plan.parts}, {})
            return self._write(plan.precision(self.outcome.levels), path), []
        with time_limits.runtimes(backend, path, limit) as runtimes:

            def trial(levels: Levels, alone: Sequence[Part] | None) -> Result:
                self._write(plan.precision(levels, alone or ()), path)
                judged, quickest = (
                    self.judged if alone is None else self._few(),
                    [*runtimes.values()][-1],
                )
                return self._result(self._run(quickest, self._script(judged), judged, Tally()))

            self.outcome = search(plan, trial, self._progress)
            written = self._write(plan.precision(self.outcome.levels), path)
            for where, runtime in runtimes.items():
                self._progress(f"Verifying the quantised model on {where}")
                # Loaded afresh, and on the made-up sizes too, which must at least run.
                self._run(runtime, self._cases, self.judged, self.tally)
        self._check(written)
        return written, list(runtimes)

    def _check(self, written: Written) -> None:
        levels, effects = self.outcome
        result = self._result(self.tally)
        is_narrow = any(part.weight and level != FULL for part, level in levels.items())
        is_asked = self._tolerance is not None or self._recipe.budget is not None
        # Another runtime than that of the trials rounds its sums in its own way.
        if result.excess > 1.001 or (is_asked and effects and not is_narrow):
            worst = sorted(effects, key=effects.__getitem__, reverse=True)[:_MOST_BLAMED]
            lines = "".join(
                f"\n  - {part.name} at {part.source}: {effects[part]:.2g} in {part.ladder[0]}"
                for part in worst
            )
            limit = (
                f"the budget {self.budget:g}" if self.budget else f"tolerance {self._tolerance:g}"
            )
            raise VerificationError(
                f"In {self._recipe.precision}, the model cannot stay within {limit} of JAX unless "
                "all is left in float32. Alone, these layers move the outputs most, by this "
                f"share of their standard deviation:{lines}\nRaise the tolerance or the budget, "
                "name fewer weights in the recipe, or choose a wider precision. Nothing was "
                "exported."
            )
        first, last = (
            sum(part.size * BITS[level] for part, level in choice)
            for choice in (((p, p.ladder[0]) for p in levels), levels.items())
        )
        if last > 1.25 * first:
            written.warnings.append(
                f"to stay within the budget, the weights take {last / first:.1f} times the room "
                f"that {self._recipe.precision} would; a Recipe with a larger budget shrinks them"
            )

    def summary(self, float_size: int | None) -> dict[str, Any]:
        levels, effects = self.outcome
        return {
            "precision": self._recipe.precision,
            "float_size_bytes": float_size,
            "budget": self.budget,
            "outputs": self.tally.outputs(),
            "layers": [self._layer(part, level, effects) for part, level in levels.items()],
            "codes": [
                {
                    "signature": signature,
                    "name": name,
                    "dtype": grid.dtype.name,
                    "scale": grid.scale,
                    "zero_point": grid.zero,
                }
                for (signature, _), grids in self._ports.items()
                for name, grid in grids.items()
            ],
        }

    def retyped(self, entry: Entry, sides: Mapping[str, dict[str, str]]) -> None:
        """Gives the specs of inputs and outputs that travel as codes their dtype, in place."""
        for side, specs in sides.items():
            for name, grid in self._ports.get((entry.name, side), {}).items():
                specs[name] = grid.dtype.name + specs[name][specs[name].index("[") :]

    def _layer(self, part: Part, level: str, effects: Mapping[Part, float]) -> dict[str, Any]:
        reason = part.reason
        if level != part.ladder[0]:
            reason = f"in {part.ladder[0]} it alone moves the outputs by {effects[part]:.2g}"
        return {
            "name": part.name,
            "source": part.source,
            "weights": part.size,
            "precision": level,
            "error": self._plan.error(part, level),
            "error_as_asked": self._plan.error(part, part.ladder[0]),
            "reason": reason,
        }
