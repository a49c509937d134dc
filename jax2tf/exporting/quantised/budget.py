"""The limits on a quantised model's error."""

from typing import NamedTuple, Self

from jax2tf.errors import VerificationError
from jax2tf.exporting.quantised.errors import Errors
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

    def check(self, score: Score, inputs: str, solution: Solution, recipe: Recipe) -> None:
        """Raise if the budget is broken, or if the user's own limit has left nothing quantised."""
        precisions, effects = solution
        is_float = all(to == FULL for layer, to in precisions.items() if layer.weight)
        is_users = self.tolerance is not None or recipe.budget is not None
        # Another runtime than that of the trials rounds its sums in its own way.
        if score.excess <= 1.001 and not (is_users and effects and is_float):
            return
        worst = sorted(effects, key=effects.__getitem__, reverse=True)[:_MOST_LAYERS_NAMED]
        lines = "".join(
            f"\n  - {x.name} at {x.source}: {effects[x]:.2g} in {x.choices[0]}" for x in worst
        )
        limit = f"the budget {self.error:g}" if self.error else f"tolerance {self.tolerance:g}"
        raise VerificationError(
            f"In {recipe.precision}, the model cannot stay within {limit} of JAX on {inputs} "
            "unless all is left in float32. Alone, these layers move the outputs most, by this "
            f"share of their standard deviation:{lines}\nRaise the tolerance or the budget, name "
            "fewer weights in the recipe, or choose a wider precision. Nothing was exported."
        )
