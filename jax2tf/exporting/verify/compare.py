"""The measure of how far an export's output is from JAX's."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from types import MappingProxyType
from typing import TYPE_CHECKING, NamedTuple

import ml_dtypes
import numpy as np

from jax2tf import dtypes
from jax2tf.errors import VerificationError

if TYPE_CHECKING:  # `replay.py` does without JAX.
    from jax2tf.backends.common.interface import Sample, Samples
    from jax2tf.frontend.inputs import Feeds

# Above this, values count as masks such as -1e9.
LARGEST_ORDINARY = 1e6
_BLOCK_SIZE = 2**22
_LARGEST_UNGUARDED = 2.0**100


class Difference(NamedTuple):
    """The largest error among some elements, as `element_errors` measures them."""

    relative: float = 0.0
    absolute: float = 0.0


def largest(differences: Iterable[Difference]) -> Difference:
    return Difference(*map(max, zip(Difference(), *differences)))


def blocks(x: np.ndarray) -> list[np.ndarray]:
    """Split an array into flat pieces, since comparing in float64 takes ten times its memory."""
    return np.array_split(np.ravel(x), 1 + x.size // _BLOCK_SIZE)


def scale(want: np.ndarray) -> float:
    """The mean magnitude of the finite elements, leaving out masks unless there is nothing else."""
    sums = np.zeros((2, 2))
    for block in blocks(want) if dtypes.is_inexact(want.dtype) else ():
        size = np.abs(block[np.isfinite(block)]).astype(np.float64)
        sums += [(part.sum(), part.size) for part in (size[size < LARGEST_ORDINARY], size)]
    total, count = sums[0 if sums[0, 0] else 1]
    return max(float(total / max(count, 1)), _underflow(want.dtype))


def input_scale(sample: Sample) -> float:
    return max(map(scale, sample.feeds.values()), default=0.0)


def _underflow(dtype: np.dtype) -> float:
    """The magnitude below which a dtype loses digits, and runtimes may flush to 0."""
    if not dtypes.is_inexact(dtype):
        return 0.0
    tiny = float(ml_dtypes.finfo(dtype).tiny)
    return tiny * 2**20 if tiny < 1e-30 else tiny


def element_errors(
    got: np.ndarray, want: np.ndarray, unit: float | None = None
) -> tuple[np.ndarray, np.ndarray]:
    """Return each element's relative error, `|got - want| / (|want| + unit)`, and absolute error.

    `unit` is by default the `scale` of `want`. Integers, booleans, NaN and infinities are equal or
    infinitely far apart.
    """
    if not dtypes.is_inexact(want.dtype):
        # Runtimes with no uint32 return its bits as int32.
        equal = (got.astype(want.dtype) if want.dtype == np.uint32 else got) == want
        gap = np.where(equal, 0, np.inf)
        return gap, gap
    unit = unit or scale(want)
    wide = np.complex128 if want.dtype.kind == "c" else np.float64
    got, want = got.astype(wide), want.astype(wide)
    finite = np.isfinite(want) & np.isfinite(got)
    equal = (got == want) | (np.isnan(got) & np.isnan(want))
    with np.errstate(invalid="ignore", over="ignore"):
        gap = np.where(finite, np.abs(got - want), np.where(equal, 0, np.inf))
    return gap / (np.where(finite, np.abs(want), 0) + unit), gap


def difference(got: np.ndarray, want: np.ndarray, min_scale: float = 0.0) -> Difference:
    if got.shape != want.shape:
        return Difference(np.inf, np.inf)
    unit = max(scale(want), min_scale)
    errors = (element_errors(*parts, unit) for parts in zip(blocks(got), blocks(want)))
    return largest(Difference(*(float(x.max(initial=0)) for x in pair)) for pair in errors)


def accept_where(
    got: Feeds, want: Feeds, condition: Callable[[np.ndarray, np.ndarray], np.ndarray]
) -> Feeds:
    """Return `got`, with JAX's value for each float at which `condition(got, want)` holds."""
    return got | {
        name: np.where(condition(got[name], x), x.astype(got[name].dtype), got[name])
        for name, x in want.items()
        if dtypes.is_inexact(x.dtype) and name in got and got[name].shape == x.shape
    }


def accept_nan(calls: Samples, got: Feeds) -> Feeds:
    """Accept NaN in the last call's outputs if an input was huge or not finite.

    Under `assume_finite`, the guard on fast kernels may answer such an input with NaN.
    """
    floats = (x for call in calls for x in call.feeds.values() if dtypes.is_inexact(x.dtype))
    if all(float(np.abs(x).max(initial=0)) < _LARGEST_UNGUARDED for x in floats):
        return got
    return accept_where(got, calls[-1].expected, lambda x, _: np.isnan(x))


def compare_outputs(
    got: Feeds, want: Feeds, min_scales: Mapping[str, float] = MappingProxyType({})
) -> dict[str, Difference]:
    if not set(want) <= set(got):
        raise VerificationError(f"the export returns {sorted(got)}, and JAX {sorted(want)}")
    return {
        name: difference(np.asarray(got[name]), np.asarray(want[name]), min_scales.get(name, 0.0))
        for name in want
    }
