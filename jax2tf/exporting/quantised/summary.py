"""What the report says of a quantised export."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from jax2tf.backends.common.quantising import INTEGER_HARDWARE
from jax2tf.errors import listing
from jax2tf.exporting.quantised import advice
from jax2tf.exporting.quantised.datasets import Split
from jax2tf.exporting.quantised.errors import Errors
from jax2tf.exporting.quantised.trials import Outcome, Trials
from jax2tf.exporting.report import CoverageReport, LayerReport, OutputReport, PortReport, Report
from jax2tf.exporting.verify.compare import largest
from jax2tf.quantise.candidates import Layer
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import Recipe
from jax2tf.quantise.search import Solution


@dataclass
class Summary:
    recipe: Recipe
    split: Split
    trials: Trials
    outcome: Outcome
    # The layers that no input reached, and the cases that could not be probed.
    unreached: Sequence[Layer]
    missed: Sequence[str]

    def add_to(self, report: Report, float_size: int) -> None:
        recipe, precisions, budget = (
            self.recipe,
            self.outcome.solution.precisions,
            self.trials.budget,
        )
        remedies = advice.advise(recipe, precisions, self.split, self.outcome.first, self.unreached)
        last = self.outcome.last
        report.quantization = {
            "precision": recipe.precision,
            "float_size_bytes": float_size,
            "budget": budget.error,
            "outputs": list(output_reports(last[self.split.held_out].errors)) if last else [],
            "layers": [
                layer_report(self.trials.planner, self.outcome.solution, x) for x in precisions
            ],
            "codes": list(self._ports()),
            "measured_on": self.split.held_out.description if self.outcome.last else "",
            "coverage": list(self._coverage()),
            "advice": remedies,
        }
        report.warnings += self.split.warnings + self.trials.planner.warnings
        if remedies:
            times = advice.growth(recipe, precisions)
            text = f"the weights take {times:.1f} times the room that {recipe.precision} would"
            report.warnings.insert(0, f"{remedies[0]}. As it is, {text}")
        if in_floats := report.limits.get(INTEGER_HARDWARE):
            report.warnings.insert(
                0,
                "despite integer_io, hardware without floats cannot run the whole model: "
                f"{listing(x.rpartition(': ')[0] for x in in_floats)} stayed in float32. Do "
                "that step outside the model, give examples that reach it, or take it out of the "
                "recipe's weights",
            )
        for (signature, side), quantisers in self.trials.ports.items():
            specs = report.signatures[signature][side]
            for name, quantiser in quantisers.items():
                specs[name] = quantiser.dtype.name + specs[name][specs[name].index("[") :]
        if self.outcome.last:
            held_out, rest = (
                self.outcome.last[x].errors for x in (self.split.held_out, self.split.rest)
            )
            where = " and ".join(self.outcome.runtimes)
            report.verification = f"on {where} against JAX, with {self.split.held_out.description}"
            report.tolerance = budget.error if budget.tolerance is None else budget.tolerance
            relative, report.max_abs_error = largest([held_out.worst_element, rest.worst_element])
            report.max_error = held_out.worst() if budget.tolerance is None else relative

    def _ports(self) -> Iterator[PortReport]:
        for (signature, _), quantisers in self.trials.ports.items():
            for name, (scale, zero_point, dtype) in quantisers.items():
                yield {
                    "signature": signature,
                    "name": name,
                    "dtype": dtype.name,
                    "scale": scale,
                    "zero_point": zero_point,
                }

    def _coverage(self) -> Iterator[CoverageReport]:
        if self.unreached:
            names = listing(layer.name for layer in self.unreached)
            case = f"the branches that no input takes, with {names}"
            yield {"case": case, "handling": "kept wide", "error": None}
        for case in self.missed:
            yield {"case": case, "handling": "not covered", "error": None}
        for probe, (errors, _) in self.outcome.last.items():
            if probe not in (self.split.held_out, self.split.rest):
                case, error = probe.description, float(errors.worst())
                is_bounded = case in self.trials.planner.outgrown and self.recipe.integer_io
                yield {
                    "case": case,
                    "handling": "bounded" if is_bounded else "probed",
                    "error": error,
                }
        probed = {probe.description for probe in self.outcome.last}
        for case in sorted(self.trials.planner.outgrown - probed):
            yield {"case": case, "handling": "bounded", "error": None}
        if not self.split.calibration.counted and not self.recipe.integer_io:
            case = "features of any scale, by equalising the weights that read them"
            yield {"case": case, "handling": "bounded", "error": None}


def output_reports(errors: Errors) -> Iterator[OutputReport]:
    for (signature, name), output in errors.outputs.items():
        yield {
            "signature": signature,
            "name": name,
            "error": float(output.relative()),
            "top_class_agreement": output.top_class_agreement(),
            "logits": output.is_logits,
            "divergence": output.divergence(),
        }


def layer_report(planner: Planner, solution: Solution, layer: Layer) -> LayerReport:
    first, precision = layer.choices[0], solution.precisions[layer]
    facts: LayerReport = {
        "name": layer.name,
        "source": layer.source,
        "weights": layer.size,
        "precision": precision,
        "error": planner.error(layer, precision),
        "error_as_asked": planner.error(layer, first),
        "reason": layer.reason,
        "chosen_by": "limit" if layer.reason else "precision",
    }
    if layer.is_set_by_recipe:
        facts["chosen_by"] = "recipe"
    elif precision != first:
        effect = solution.sensitivities[layer]
        facts["reason"] = f"in {first} it alone moves the outputs by {effect:.1%}"
        facts["chosen_by"] = "budget"
    return facts
