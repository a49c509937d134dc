"""The `ranges` option: the lowest and highest value that each input takes."""

import math
from collections.abc import Mapping
from numbers import Real
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax2tf import dtypes
from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.ir.builder import TensorType

_EXAMPLE = "as in ranges={'ids': (1, 999)}"


class InputRange(NamedTuple):
    """A closed interval, whose ends may be infinite."""

    low: float = -math.inf
    high: float = math.inf

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.high - self.low)

    def uniform(
        self, rng: np.random.Generator, shape: tuple[int, ...], integers: bool
    ) -> np.ndarray:
        values = rng.uniform(self.low, self.high + integers, shape)
        return np.minimum(np.floor(values), self.high) if integers else values

    def resample_outside(
        self, values: np.ndarray, rng: np.random.Generator, integers: bool
    ) -> np.ndarray:
        """Return `values`, with those outside the range replaced by values inside it."""
        if self.is_finite:
            others = self.uniform(rng, values.shape, integers)
        else:
            others = self.low + abs(values) if self.low > -math.inf else self.high - abs(values)
        return np.where((values >= self.low) & (values <= self.high), values, others)


def range_of(dtype: np.dtype) -> InputRange:
    """The finite values that `dtype` can hold."""
    if dtype == dtypes.BOOL:
        return InputRange(0, 1)
    if dtypes.is_inexact(dtype):
        return InputRange(-(largest := float(ml_dtypes.finfo(dtype).max)), largest)
    limits = ml_dtypes.iinfo(dtype)
    # Beyond this, the float64 in which values are drawn would round out of the type.
    return InputRange(max(limits.min, -(2**53)), min(limits.max, 2**53))


def parse_ranges(given: object, types: Mapping[str, TensorType]) -> dict[str, InputRange]:
    if not isinstance(given, Mapping):
        raise InputError(f"`ranges` gives inputs their lowest and highest value, {_EXAMPLE}")
    if unknown := [name for name in given if name not in types]:
        raise InputError(f"`ranges` names {unknown}, and the inputs are {list(types)}")
    return {name: _parse(name, ends, types[name][1]) for name, ends in given.items()}


def _parse(name: str, ends: Tree, dtype: np.dtype) -> InputRange:
    is_listed = isinstance(ends, tuple | list) or getattr(ends, "ndim", 0) == 1
    pair = [x.item() if getattr(x, "ndim", 1) == 0 else x for x in ends] if is_listed else []
    if len(pair) != 2 or not all(isinstance(x, Real) for x in pair) or not pair[0] <= pair[1]:
        raise InputError(
            f"the range of {name} is {ends!r:.80}; give its lowest and highest value, {_EXAMPLE}"
        )
    low, high = map(float, pair)
    if not dtypes.is_inexact(dtype):
        low, high = float(np.ceil(low)), float(np.floor(high))
    limits = range_of(dtype)
    if max(low, limits.low) > min(high, limits.high):
        raise InputError(f"the range {tuple(pair)} of {name} holds no {dtype}; widen it")
    return InputRange(*(float(np.clip(x, *limits)) if math.isfinite(x) else x for x in (low, high)))
