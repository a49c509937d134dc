"""What the report says of a quantised export."""

from collections.abc import Mapping
from dataclasses import dataclass

from jax2tf.exporting.quantised.budget import Budget, Errors
from jax2tf.exporting.quantised.datasets import Dataset
from jax2tf.exporting.report import LayerReport, Quantization, Report
from jax2tf.exporting.verifier import labels
from jax2tf.quantise.candidates import Layer
from jax2tf.quantise.planner import Planner
from jax2tf.quantise.recipe import BITS, Recipe
from jax2tf.quantise.result import QuantisedPorts
from jax2tf.quantise.search import Solution

_MUCH_LARGER = 1.25


@dataclass
class Summary:
    recipe: Recipe
    budget: Budget
    planner: Planner
    solution: Solution
    ports: QuantisedPorts
    data: Dataset
    errors: Errors
    # The names of those on which it was measured.
    runtimes: list[str]

    def add_to(self, report: Report, float_size: int) -> None:
        """Add to a report what quantisation did and measured."""
        report.quantization = self._facts(float_size)
        report.warnings = self._warnings() + report.warnings
        self._set_port_dtypes(report.signatures)
        if not report.verified:
            return
        where, tolerance = " and ".join(self.runtimes), self.budget.tolerance
        report.verification = f"on {where} against JAX, with {labels(self.data.counted)}"
        report.max_error, report.max_abs_error = self.errors.worst
        report.tolerance = self.budget.error if tolerance is None else tolerance
        report.max_error = self.errors.error() if tolerance is None else report.max_error

    def _set_port_dtypes(self, signatures: Mapping[str, Mapping[str, dict[str, str]]]) -> None:
        for (signature, side), quantisers in self.ports.items():
            specs = signatures[signature][side]
            for name in quantisers:
                specs[name] = quantisers[name].dtype.name + specs[name][specs[name].index("[") :]

    def _warnings(self) -> list[str]:
        first, last = (
            sum(layer.size * BITS[precision] for layer, precision in choice.items())
            for choice in (self.planner.first_choices(), self.solution.precisions)
        )
        if last <= _MUCH_LARGER * first:
            return []
        return [
            f"to stay within the budget, the weights take {last / first:.1f} times the room that "
            f"{self.recipe.precision} would; a Recipe with a larger budget shrinks them"
        ]

    def _facts(self, float_size: int) -> Quantization:
        return {
            "precision": self.recipe.precision,
            "float_size_bytes": float_size,
            "budget": self.budget.error,
            "outputs": self.errors.outputs(),
            "layers": [self._layer(*pair) for pair in self.solution.precisions.items()],
            "codes": [
                {
                    "signature": signature,
                    "name": name,
                    "dtype": quantiser.dtype.name,
                    "scale": quantiser.scale,
                    "zero_point": quantiser.zero_point,
                }
                for (signature, _), quantisers in self.ports.items()
                for name, quantiser in quantisers.items()
            ],
        }

    def _layer(self, layer: Layer, precision: str) -> LayerReport:
        first = layer.choices[0]
        facts: LayerReport = {
            "name": layer.name,
            "source": layer.source,
            "weights": layer.size,
            "precision": precision,
            "error": self.planner.error(layer, precision),
            "error_as_asked": self.planner.error(layer, first),
            "reason": layer.reason,
            "chosen_by": "limit" if layer.reason else "precision",
        }
        if layer.is_set_by_recipe:
            facts["chosen_by"] = "recipe"
        elif precision != first:
            effect = self.solution.sensitivities[layer]
            facts["reason"] = f"in {first} it alone moves the outputs by {effect:.1%}"
            facts["chosen_by"] = "budget"
        return facts
