"""What would make a quantised model smaller, where it stayed much wider than was asked."""

import math
from collections.abc import Iterator, Sequence

from jax2tf.exporting.quantised.datasets import Dataset, Split
from jax2tf.exporting.quantised.trials import Measurements
from jax2tf.quantise.candidates import Layer, Precisions
from jax2tf.quantise.recipe import BITS, HALF, Recipe
from jax2tf.quantise.weights import is_large

_MUCH_LARGER = 1.25
# Of a batch, or tokens of a sequence.
_ENOUGH_ROWS = 256


def _extra_bits(recipe: Recipe, precisions: Precisions) -> dict[Layer, int]:
    """By layer that the recipe does not name, the bits that it takes beyond what was asked."""
    return {
        layer: layer.size * (BITS[precision] - BITS[recipe.precision])
        for layer, precision in precisions.items()
        if layer.weight and is_large(layer.weight.array) and not layer.is_set_by_recipe
    }


def growth(recipe: Recipe, precisions: Precisions) -> float:
    """The room that the weights take, over what they would in the precisions that were asked."""
    room = sum(layer.size * BITS[precision] for layer, precision in precisions.items())
    return room / (room - sum(_extra_bits(recipe, precisions).values())) if room else 1.0


def advise(
    recipe: Recipe,
    precisions: Precisions,
    split: Split,
    first: Measurements,
    unreached: Sequence[Layer],
) -> list[str]:
    """The remedies, for the largest cause first. `first` measured every layer's first choice."""
    if growth(recipe, precisions) <= _MUCH_LARGER:
        return []
    causes: dict[tuple[str, ...], int] = {}
    by_budget = tuple(_for_the_budget(recipe, split, first))
    for layer, bits in _extra_bits(recipe, precisions).items():
        if layer in unreached:
            where = unreached[0].source
            remedies: tuple[str, ...] = (f"give examples that take every branch, as at {where}",)
        elif precisions[layer] != layer.choices[0]:
            remedies = by_budget
        elif "no example" in layer.reason:
            remedies = ("give examples of real inputs",)
        else:
            remedies = (f"change the layers that cannot have {recipe.precision}: {layer.reason}",)
        causes[remedies] = causes.get(remedies, 0) + bits
    worthwhile = [x for x in causes if causes[x] > sum(causes.values()) / 10]
    ranked = sorted(worthwhile, key=causes.__getitem__, reverse=True)
    return list(dict.fromkeys(text for remedies in ranked for text in remedies))


def on_budget_alone(recipe: Recipe, precisions: Precisions, error: float) -> list[str]:
    """The remedy where the examples are not in question. `error` is that of the first choices."""
    is_widened = any(precision != layer.choices[0] for layer, precision in precisions.items())
    has_grown = growth(recipe, precisions) > _MUCH_LARGER
    return [_larger_budget(error)] if is_widened and has_grown and error < 1 else []


def _larger_budget(error: float) -> str:
    needed = math.ceil(error / (unit := 10 ** math.floor(math.log10(error + 1e-9) - 1))) * unit
    return f"a Recipe with a larger budget shrinks the file: {needed:.2g} would widen no layer"


def _rows(data: Dataset) -> int:
    return sum(max(math.prod(y.shape[:-1]) for y in x.expected.values()) for x in data.counted)


def _for_the_budget(recipe: Recipe, split: Split, first: Measurements) -> Iterator[str]:
    """The remedies for layers that were widened to meet the budget."""
    failing = [data for data in first if first[data].score.excess > 1]
    if not failing:
        return
    worst = max(failing, key=lambda data: first[data].score.error)
    for (_, name), output in first[worst].errors.outputs.items():
        if not output.is_logits and output.without_shifts() < output.relative() / 2:
            yield f"if {name} goes into a softmax, name it in `logits`: whole rows of it shift"
    if split.held_out not in failing and split.rest not in failing:
        is_stream = bool(worst.earlier)
        remedy = "let the state forget faster" if is_stream else "add a constraint or `ranges`"
        yield f"{remedy}, if you can: the budget is broken only on {worst.description}"
    elif not split.calibration.counted:
        yield "give examples of real inputs, to which the rounding is then fitted"
    elif _rows(split.calibration) < _ENOUGH_ROWS and recipe.precision not in (HALF, "uint8"):
        yield "give more examples, so that the rounding fits real inputs better"
    if (error := first[worst].score.error) < 1:
        yield _larger_budget(error)
    elif not worst.earlier:
        yield f"change the layers that were kept wider: {recipe.precision} ruins their results"
