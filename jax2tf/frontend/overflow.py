"""Finding numbers that a cast to a narrower dtype, such as JAX's to 32 bits, would change."""

import jax
import numpy as np

from jax2tf import dtypes
from jax2tf.errors import InputError
from jax2tf.frontend import compat


def find_overflow(array: np.ndarray | jax.Array, dtype: np.dtype | None = None) -> str | None:
    """Describe a number in `array` that `dtype` cannot hold; None if all fit.

    The default dtype is the one that JAX would narrow the array to.
    """
    if compat.key_impl(array) or not array.size or array.dtype.kind in "bc":
        return None
    dtype = np.dtype(dtype or jax.dtypes.canonicalize_dtype(array.dtype))
    if np.can_cast(array.dtype, dtype):
        return None
    array = np.asarray(array)
    finite = np.isfinite(array) if dtypes.is_float(array.dtype) else True
    ends = np.array([f(array, where=finite, initial=0) for f in (np.min, np.max)], array.dtype)
    with np.errstate(over="ignore"):
        kept = (
            np.isfinite(ends.astype(dtype))
            if dtypes.is_float(dtype)
            else ends.astype(dtype) == ends
        )
    return None if kept.all() else f"{ends[~kept][0]}, which {dtype} cannot hold"


def check_range(name: str, array: np.ndarray | jax.Array, dtype: np.dtype | None = None) -> None:
    """Refuse an array for which `find_overflow` finds a number."""
    if number := find_overflow(array, dtype):
        way_out = "widen the model's dtype" if dtype else "turn on jax_enable_x64"
        raise InputError(f"{name} holds {number}; {way_out}, or store smaller numbers")
