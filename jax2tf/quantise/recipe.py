"""The names of precisions, and the `Recipe` in which a user asks for them."""

import dataclasses
import difflib
from collections.abc import Collection, Iterable, Mapping
from fnmatch import fnmatchcase
from numbers import Real

import numpy as np

from jax2tf.errors import InputError, listing

FULL, HALF = "float32", "float16"
# A fallback only: int8 weights, which are expanded for float arithmetic.
WEIGHTS_ONLY = "int8 weights"
# A fallback only: as "int16", and a second layer adds what rounding took from the weights.
FINE = "int16 weights"
INT8: np.dtype = np.dtype(np.int8)
INT16: np.dtype = np.dtype(np.int16)
# Static quantisation, with the dtype of its activations, whose scales examples fix beforehand.
CALIBRATED = {"int8": INT8, "int16": INT16, FINE: INT16}
# What a weight takes in each precision.
BITS = {FULL: 32, HALF: 16, FINE: 16, "int4": 4}
BITS |= dict.fromkeys(["uint8", "dynamic", WEIGHTS_ONLY, "int8", "int16"], 8)
# About twice what rounding costs a healthy network, and for int4 what a language model bears.
_BUDGETS = {FULL: 0.01, HALF: 0.01, "int4": 0.25, "int8": 0.04, "int16": 0.05}
_BUDGET_OF_EIGHT_BITS = 0.07


@dataclasses.dataclass(frozen=True)
class Recipe:
    """How to quantise, for `export`'s `quantize`.

    Attributes:
      precision: As `quantize` takes it, for all that `weights` does not name.
      weights: By a weight's name, the precision that it gets whatever the budget; "float32"
        exempts it. A name may be some of the path, as in "Dense_0", and hold `*`. The first that
        matches counts.
      budget: The largest root mean square error, as a share of an output's standard deviation.
      integer_io: With "int8" or "int16", float inputs, outputs and state are quantised too, and
        every op computes on integers. The budget widens layers to int16, and never to floats.
      logits: The names of the outputs that are logits over their last axis, and are judged by
        their divergence. By default they are found, by their names and their shapes.
    """

    precision: str
    _: dataclasses.KW_ONLY
    weights: Mapping[str, str] = dataclasses.field(default_factory=dict)
    budget: float | None = None
    integer_io: bool = False
    logits: Collection[str] | None = None

    def __post_init__(self) -> None:
        pairs = self.weights.items() if isinstance(self.weights, Mapping) else [(None, None)]
        if not all(isinstance(text, str) for pair in pairs for text in pair):
            raise InputError('a recipe\'s weights are a dict, as in {"head/kernel": "float32"}')
        if self.budget is not None and not (isinstance(self.budget, Real) and self.budget > 0):
            raise InputError(f"a recipe's budget is a number above 0, not {self.budget!r}")
        if isinstance(self.logits, str):
            object.__setattr__(self, "logits", (self.logits,))
        names = self.logits if isinstance(self.logits, Collection | None) else [None]
        if not all(isinstance(name, str) for name in names or ()):
            raise InputError(f"a recipe's logits are names of outputs, not {self.logits!r:.80}")
        if self.integer_io and self.precision not in CALIBRATED:
            raise InputError(
                f"integer inputs and outputs need 'int8' or 'int16', not {self.precision!r}"
            )


def as_recipe(quantize: object) -> Recipe | None:
    if quantize is None or isinstance(quantize, Recipe):
        return quantize
    if not isinstance(quantize, str):
        raise InputError(f"quantize is a precision's name or a jax2tf.Recipe, not {quantize!r:.80}")
    return Recipe(quantize)


def precisions_in(recipe: Recipe) -> list[str]:
    """The precisions that a format has to offer for this recipe."""
    named = [name for name in recipe.weights.values() if name != FULL]
    return list(dict.fromkeys([recipe.precision] * (recipe.precision != FULL or not named) + named))


def default_budget(recipe: Recipe) -> float:
    return max(_BUDGETS.get(name, _BUDGET_OF_EIGHT_BITS) for name in precisions_in(recipe))


def _matches(pattern: str, name: str) -> bool:
    return pattern == name or fnmatchcase(f"/{name}/", f"*/{pattern.strip('/')}/*")


def chosen_for(recipe: Recipe, names: Collection[str]) -> str | None:
    """The precision that the recipe gives a weight with these names, if it names it."""
    found = (to for key, to in recipe.weights.items() if any(_matches(key, n) for n in names))
    return next(found, None)


def check_names(recipe: Recipe, names: Iterable[str]) -> None:
    """Raise unless each pattern in the recipe matches one of these weights."""
    names = list(names)
    for pattern in recipe.weights:
        if not any(_matches(pattern, name) for name in names):
            nearest = difflib.get_close_matches(pattern, names, 4, 0.2) or names
            way_out = (
                f"there are {listing(nearest)}" if names else "only those in params have names"
            )
            raise InputError(f"the recipe's {pattern!r} matches no weight; {way_out}")
