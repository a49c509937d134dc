"""Finding the outputs that are logits: scores over their last axis, which go into a softmax."""

import re
from collections.abc import Sequence

from jax2tf import dims, dtypes
from jax2tf.errors import InputError, listing
from jax2tf.exporting.quantised.errors import OutputKey
from jax2tf.exporting.verify.thresholds import find_thresholds
from jax2tf.frontend.entry import Entry
from jax2tf.quantise.recipe import Recipe

# A table with this many rows is a vocabulary, and no hidden size that happens to equal it.
_SMALLEST_VOCABULARY = 256


def _candidates(entry: Entry) -> list[str]:
    types = {name: entry.outputs[name] for name in entry.own_outputs}
    return [
        n
        for n, (shape, dtype) in types.items()
        if dtypes.is_float(dtype) and shape[-1:] not in ((), (1,))
    ]


def check_logits(recipe: Recipe, entries: Sequence[Entry]) -> None:
    """Raise unless each output that the recipe calls logits can be."""
    names = list(dict.fromkeys(name for entry in entries for name in _candidates(entry)))
    for name in recipe.logits or ():
        if name not in names:
            raise InputError(
                f"`logits` names {name!r}, which is no float output with classes on its last axis; "
                + (
                    f"there are {listing(names)}"
                    if names
                    else "the model has none, so leave it out"
                )
            )


def find_logits(recipe: Recipe, entries: Sequence[Entry]) -> set[OutputKey]:
    """Those that the recipe names; by default, those called so or as wide as the vocabulary."""
    if recipe.logits is not None:
        return {(e.name, name) for e in entries for name in _candidates(e) if name in recipe.logits}
    found = set()
    for entry in entries:
        # The classes of an image's pixels need not be on the last axis.
        shapes = {
            n: entry.outputs[n][0] for n in _candidates(entry) if len(entry.outputs[n][0]) <= 3
        }
        named = {name for name in shapes if re.search("logit", name, re.IGNORECASE)}
        if shapes and not named:
            lengths = {n for each in find_thresholds(entry).values() for n in each.table_lengths}
            vocabularies = {n for n in lengths if dims.at_least(n, _SMALLEST_VOCABULARY)}
            named = {name for name, shape in shapes.items() if shape[-1] in vocabularies}
        found |= {(entry.name, name) for name in named}
    return found
