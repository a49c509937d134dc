"""The errors of a quantised model's outputs, and the budget that limits them."""

from collections import defaultdict
from dataclasses import dataclass
from typing import NamedTuple, Self

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Sample
from jax2tf.errors import VerificationError
from jax2tf.exporting import verification
from jax2tf.exporting.report import OutputReport
from jax2tf.frontend.inputs import Feeds
from jax2tf.quantise.recipe import FULL, Recipe, default_budget
from jax2tf.quantise.search import Score, Solution

# With fewer elements, their standard deviation says little, and their size is used.
_FEWEST_FOR_A_SPREAD = 8
_MOST_LAYERS_NAMED = 5


@dataclass
class _Sums:
    count: int = 0
    mean: float = 0.0
    # Of the squared distances from the mean, and from JAX's answer.
    spread: float = 0.0
    error: float = 0.0
    is_exact: bool = False
    rows: int = 0
    agreeing: int = 0

    def add(self, got: np.ndarray, want: np.ndarray) -> None:
        if got.shape != want.shape:
            self.error, self.count = np.inf, self.count + 1
        elif not dtypes.is_inexact(want.dtype):
            self.is_exact, self.count = True, self.count + want.size
            self.error += np.count_nonzero(got.astype(want.dtype) != want)
        elif want.size:
            for parts in zip(verification.blocks(got), verification.blocks(want)):
                self._add_floats(*(x.astype(np.float64) for x in parts))
            if want.ndim and want.shape[-1] > 1:
                same = got.argmax(-1) == want.argmax(-1)
                self.rows, self.agreeing = self.rows + same.size, self.agreeing + int(same.sum())

    def _add_floats(self, got: np.ndarray, want: np.ndarray) -> None:
        ordinary = np.abs(want) < verification.LARGEST_ORDINARY
        if not ordinary.all():
            # A mask, an infinity or NaN has to stay what it is, and sets no scale.
            if not np.allclose(got[~ordinary], want[~ordinary], 0.25, equal_nan=True):
                self.error = np.inf
            kept = ordinary if want[ordinary].any() else np.isfinite(want)
            got, want = got[kept], want[kept]
        if want.size:
            total, gap = self.count + want.size, want.mean() - self.mean
            self.spread += want.var() * want.size + gap**2 * self.count * want.size / total
            self.count, self.mean = total, self.mean + gap * want.size / total
            self.error += np.nan_to_num(np.square(got - want).sum(), nan=np.inf, posinf=np.inf)

    def relative(self) -> float:
        if self.is_exact or not self.error or not self.count:
            return float(self.error / max(self.count, 1))
        size = self.spread + self.count * self.mean**2
        is_spread = self.count >= _FEWEST_FOR_A_SPREAD and self.spread > 1e-12 * size
        return float(
            np.sqrt(self.error / ((self.spread if is_spread else size) or 1e-6 * self.count))
        )


class Errors:
    """The error of each output, over all the samples that were added."""

    def __init__(self) -> None:
        self._sums: defaultdict[tuple[str, str], _Sums] = defaultdict(_Sums)
        # Element by element, as for a model that is not quantised.
        self.worst = verification.Error()

    def add(self, sample: Sample, got: Feeds) -> None:
        for name in sample.entry.own_outputs:
            self._sums[sample.entry.name, name].add(got[name], sample.expected[name])
            self.worst = self.worst.merged(
                verification.difference(got[name], sample.expected[name])
            )

    def error(self) -> float:
        """Of the worst output: the root mean square error over its standard deviation, or for
        integers the share that differ."""
        return max((sums.relative() for sums in self._sums.values()), default=0.0)

    def outputs(self) -> list[OutputReport]:
        return [
            {
                "signature": signature,
                "name": name,
                "error": sums.relative(),
                "top_class_agreement": sums.agreeing / sums.rows if sums.rows else None,
            }
            for (signature, name), sums in self._sums.items()
        ]


class Budget(NamedTuple):
    """The limits on `Errors`. At least one is set."""

    # On each output's root mean square error.
    error: float | None
    # On each element.
    tolerance: float | None

    @classmethod
    def of(cls, recipe: Recipe, tolerance: float | None, float_tolerance: float) -> Self:
        """A tolerance replaces the default budget, which allows for a model's own coarse floats."""
        default = max(default_budget(recipe), float_tolerance / 2)
        return cls(recipe.budget or (default if tolerance is None else None), tolerance)

    def score(self, errors: Errors) -> Score:
        limited = [(errors.error(), self.error), (errors.worst.relative, self.tolerance)]
        excess = max(error / (limit + 1e-30) for error, limit in limited if limit is not None)
        return Score(errors.error(), excess)

    def check(self, errors: Errors, solution: Solution, recipe: Recipe) -> None:
        """Raise if the budget is broken, or if the user's own limit has left nothing quantised."""
        precisions, effects = solution
        is_float = all(to == FULL for layer, to in precisions.items() if layer.weight)
        is_users = self.tolerance is not None or recipe.budget is not None
        # Another runtime than that of the trials rounds its sums in its own way.
        if self.score(errors).excess <= 1.001 and not (is_users and effects and is_float):
            return
        worst = sorted(effects, key=effects.__getitem__, reverse=True)[:_MOST_LAYERS_NAMED]
        lines = "".join(
            f"\n  - {x.name} at {x.source}: {effects[x]:.2g} in {x.choices[0]}" for x in worst
        )
        limit = f"the budget {self.error:g}" if self.error else f"tolerance {self.tolerance:g}"
        raise VerificationError(
            f"In {recipe.precision}, the model cannot stay within {limit} of JAX unless all is "
            "left in float32. Alone, these layers move the outputs most, by this share of their "
            f"standard deviation:{lines}\nRaise the tolerance or the budget, name fewer weights in "
            "the recipe, or choose a wider precision. Nothing was exported."
        )
