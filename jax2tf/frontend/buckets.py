"""Sizes to which an export pads its inputs, so that a compiler meets only a few shapes."""

import itertools
import math
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral, Number

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.errors import InputError
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds

# Each is compiled when the model is loaded.
_MAX_COMBINATIONS = 256


class Buckets:
    """The `buckets` and `pad_values` options of an export."""

    def __init__(
        self,
        sizes: Mapping[str, Sequence[int]] | None = None,
        pad_values: Mapping[str, float] | None = None,
    ) -> None:
        sizes = {} if sizes is None else sizes
        pad_values = {} if pad_values is None else pad_values
        if not isinstance(sizes, Mapping) or not all(map(_is_size_list, sizes.values())):
            raise InputError(
                'buckets gives dynamic dimensions their sizes, as in {"b": [1, 8, 32]}'
            )
        is_number = (Number, np.bool_)
        if not isinstance(pad_values, Mapping) or not all(
            isinstance(value, is_number) for value in pad_values.values()
        ):
            raise InputError('pad_values gives inputs a number each, as in {"ids": 0, "mask": 0}')
        if pad_values and not sizes:
            raise InputError("pad_values needs buckets, the sizes to pad to")
        self.sizes = {name: sorted(set(map(int, choices))) for name, choices in sizes.items()}
        self.pad_values = dict(pad_values)

    def __bool__(self) -> bool:
        return bool(self.sizes)

    def of(self, entry: Entry) -> dict[str, list[int]]:
        """The bucket sizes of each dynamic dimension that `entry` has."""
        return {
            name: self.sizes[name]
            for name in dims.variables(entry.dynamic_dims)
            if name in self.sizes
        }

    def repeats_rows(self, entry: Entry, dimension: str) -> bool:
        """Whether `dimension` is padded by repeating the last row, for lack of a pad value."""
        return any(name not in self.pad_values for name, _ in _axes_with(entry, dimension))

    def check(self, entries: Sequence[Entry]) -> None:
        """Refuse buckets and pad values that do not suit these entries."""
        dynamic = {name for entry in entries for name in dims.variables(entry.dynamic_dims)}
        if unknown := sorted(set(self.sizes) - dynamic):
            raise InputError(
                f"buckets names {unknown}, and the dynamic dimensions are "
                f"{sorted(dynamic) or 'none'}"
            )
        inputs = {name for entry in entries for name in entry.inputs}
        if unknown := sorted(set(self.pad_values) - inputs):
            raise InputError(f"pad_values names {unknown}, and the inputs are {sorted(inputs)}")
        if self and entries[0].state.names:
            raise InputError("padding would reach the state; give fixed sizes in place of buckets")
        for entry in entries:
            self._check_entry(entry)

    def _check_entry(self, entry: Entry) -> None:
        own = self.of(entry)
        if (count := math.prod(map(len, own.values()))) > _MAX_COMBINATIONS:
            raise InputError(f"the buckets make {count} shapes; the limit is {_MAX_COMBINATIONS}")
        for name, (_, dtype) in entry.inputs.items():
            value = self.pad_values.get(name, 0)
            with np.errstate(invalid="ignore"):
                if not dtypes.is_inexact(dtype) and np.array(value).astype(dtype) != value:
                    raise InputError(f"the pad value {value} does not fit {name}, which is {dtype}")
        for dimension in own:
            for name, axis in _axes_with(entry, dimension):
                if str(size := entry.inputs[name][0][axis]) != dimension:
                    raise InputError(
                        f"dimension {axis} of {name} is {size}; to have buckets, {dimension} has "
                        "to stand alone"
                    )
                if axis and self.repeats_rows(entry, dimension):
                    lacking = [
                        n for n, _ in _axes_with(entry, dimension) if n not in self.pad_values
                    ]
                    raise InputError(
                        f"padding {dimension} needs a value for {lacking[0]} that the model "
                        f"ignores: pad_values={{'{lacking[0]}': 0}}"
                    )
        for sizes in self.combinations(entry):
            if not entry.meets_constraints(sizes):
                raise InputError(
                    f"the bucket {sizes} breaks a constraint; list sizes that meet them"
                )

    def combinations(self, entry: Entry) -> Iterator[dict[str, int]]:
        """Yield each combination of bucket sizes, one for each shape that is compiled."""
        if own := self.of(entry):
            yield from (dict(zip(own, sizes)) for sizes in itertools.product(*own.values()))

    def needing_padding(self, entry: Entry) -> Iterator[dict[str, int]]:
        """Yield sizes midway between buckets, so that padding to each bucket gets verified."""
        short = {
            name: [(low + 1 + high) // 2 for low, high in itertools.pairwise([0, *choices])]
            for name, choices in self.of(entry).items()
        }
        for turn in range(max(map(len, short.values()), default=0)):
            yield {name: choices[turn % len(choices)] for name, choices in short.items()}

    def without_padding(self, feeds: Feeds) -> Feeds:
        """Replace pad values in generated inputs: a model has no defined output for all padding."""
        return feeds | {
            name: np.where(feeds[name] == pad, np.asarray(not pad, feeds[name].dtype), feeds[name])
            for name, pad in self.pad_values.items()
            if name in feeds
        }


def _is_size_list(value: object) -> bool:
    if not isinstance(value, Sequence) or not value:
        return False
    return all(isinstance(n, Integral) and int(n) > 0 for n in value)


def _axes_with(entry: Entry, dimension: str) -> Iterator[tuple[str, int]]:
    """Yield (input name, axis) for each axis whose size depends on `dimension`."""
    for name, (shape, _) in entry.inputs.items():
        yield from ((name, i) for i, n in enumerate(shape) if dimension in dims.variables([n]))
