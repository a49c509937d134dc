"""The limits on a quantised model's error."""

from collections.abc import Mapping
from typing import NamedTuple, Self

from jax2tf.errors import VerificationError, listing
from jax2tf.exporting.quantised.errors import Errors
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.integer_only import Port
from jax2tf.quantise.recipe import FULL, Recipe, default_budget
from jax2tf.quantise.search import Score, Solution

_MOST_LAYERS_NAMED = 5


class Budget(NamedTuple):
    """At least one of the two limits is set."""

    # On each output's relative error, and with it on the divergence of logits.
    error: float | None
    # On each element.
    tolerance: float | None

    @classmethod
    def of(cls, recipe: Recipe, tolerance: float | None, float_tolerance: float) -> Self:
        """A tolerance replaces the default budget, which allows for a model's own coarse floats."""
        default = max(default_budget(recipe), float_tolerance / 2)
        return cls(recipe.budget or (default if tolerance is None else None), tolerance)

    def score(self, errors: Errors, factor: float = 1.0) -> Score:
        """How errors compare with the limits, once they have grown by `factor`."""
        limited = [(errors.worst(), self.error), (errors.worst_element.relative, self.tolerance)]
        excess = max(error / (limit + 1e-30) for error, limit in limited if limit is not None)
        return Score(factor * errors.worst(), factor * excess)

    def is_met(self, score: Score) -> bool:
        # Another runtime than that of the trials rounds its sums in its own way.
        return score.excess <= 1.001

    def check(self, score: Score, inputs: str, solution: Solution, recipe: Recipe) -> None:
        """Raise if the budget is broken, or if the user's own limit has left nothing quantised."""
        precisions, effects = solution
        is_float = all(to == FULL for layer, to in precisions.items() if layer.weight)
        is_users = self.tolerance is not None or recipe.budget is not None
        if self.is_met(score) and (recipe.integer_io or not (is_users and effects and is_float)):
            return
        first = {layer: layer.choices[0] for layer in precisions}
        raise VerificationError(
            f"In {recipe.precision}, the model cannot stay within {self._limit} of JAX on {inputs} "
            f"unless all is left in float32. {_costliest(effects, first)}\nRaise the tolerance or "
            "the budget, name fewer weights in the recipe, or choose a wider precision. Nothing "
            "was exported."
        )

    def refusal_of_layers(self, score: Score, inputs: str, widest: Solution) -> VerificationError:
        return VerificationError(
            f"{self._in_integers(score, inputs)}, even with its layers in int16. "
            f"{_costliest(widest.sensitivities, widest.precisions)}\nA value whose largest and "
            "smallest sizes both matter, such as a power before a logarithm, needs more than 16 "
            "bits: work with its root, or add a larger floor to it. Or raise the budget, or drop "
            "integer_io. Nothing was exported."
        )

    def refusal_of_ports(
        self, score: Score, inputs: str, effects: Mapping[Port, float], recipe: Recipe
    ) -> VerificationError:
        """`effects` has the error that each input or output gives if it alone is quantised."""
        worst = sorted(effects, key=effects.__getitem__, reverse=True)
        named = [port for port in worst if effects[port] >= effects[worst[0]] / 3]
        lines = "".join(
            f"\n  - the {x.side[:-1]} {x.name} of {x.signature}: {effects[x]:.2g}" for x in named
        )
        finer = 'Choose the precision "int16", whose steps are far finer. Or bring'
        remedy = finer if recipe.precision == "int8" else "Bring"
        return VerificationError(
            f"{self._in_integers(score, inputs)}, since an input or an output has one "
            f"{recipe.precision} scale for all of its elements. With all else in float32, that "
            f"moves the outputs by this share of their standard deviation:{lines}\n"
            f"{remedy} the elements of {listing(x.name for x in named)} to one size outside the "
            "model, give more examples if some are clipped, or raise the budget. Nothing was "
            "exported."
        )

    @property
    def _limit(self) -> str:
        return f"the budget {self.error:g}" if self.error else f"tolerance {self.tolerance:g}"

    def _in_integers(self, score: Score, inputs: str) -> str:
        return (
            f"In integers, the model cannot stay within {self._limit} of JAX on {inputs}: "
            f"it is off by {score.error:.2g}"
        )


def _costliest(effects: Mapping[Layer, float], precisions: Precisions) -> str:
    worst = sorted(effects, key=effects.__getitem__, reverse=True)[:_MOST_LAYERS_NAMED]
    lines = (f"\n  - {x.name} at {x.source}: {effects[x]:.2g} in {precisions[x]}" for x in worst)
    return (
        "Alone, these layers move the outputs most, by this share of their standard deviation:"
        + "".join(lines)
    )
