"""Conversions between dtypes. The `cast` kernel is only given values that the new dtype can hold.

A carrier is the wider dtype in which a runtime holds one that it lacks, as int32 holds uint8.
"""

import ml_dtypes
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose.common import clamp_finite, is_complex, like, reshape, slice_axis, where
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Arithmetic, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _cast(x: Array, dtype: np.dtype | type) -> Array:
    return x if x.dtype == dtype else kernel("cast", x, shape=x.shape, dtype=dtype)


@decomposition("convert_element_type")
def convert(x: Array, *, new_dtype: np.dtype) -> Array:
    if is_complex(x.dtype) and not is_complex(new_dtype):
        return lax.convert_element_type(lax.real(x), new_dtype)
    if new_dtype == dtypes.BOOL:
        return lax.ne(x, like(x, 0))
    if is_complex(new_dtype) and not is_complex(x.dtype):
        real = lax.convert_element_type(x, np.finfo(new_dtype).dtype)
        return lax.complex(real, like(real, 0))
    if dtypes.is_float(x.dtype) and dtypes.is_integer(new_dtype):
        return _saturating_cast(x, new_dtype)
    if x.dtype in dtypes.FLOAT8 or new_dtype in dtypes.FLOAT8:
        x = _cast(x, np.float32)
    return _cast(x, new_dtype)


def _saturating_cast(x: Array, dtype: np.dtype) -> Array:
    """Convert floats to integers as JAX does: clamped to the dtype's range, and 0 for NaN."""
    x = _cast(x, np.float32) if x.dtype.itemsize < 4 else x
    limits = ml_dtypes.iinfo(dtype)
    beyond = like(x, limits.max + 1)
    x = where(x > like(x, limits.min), x, where(lax.ne(x, x), like(x, 0), like(x, limits.min)))
    safe = where(x < beyond, x, like(x, 0))
    if limits.bits < 32:
        return _cast(where(x < beyond, _cast(safe, np.int32), np.int32(limits.max)), dtype)
    if dtypes.is_unsigned(dtype):
        safe = where(safe < beyond / 2, safe, safe - beyond)
    whole = _cast(_cast(safe, dtypes.signed(dtype)), dtype)
    return where(x < beyond, whole, np.array(limits.max, dtype))


def _is_carried_uint32(node: Node, target: Target) -> bool:
    return node.inputs[0].dtype == np.uint32 and np.dtype("uint32") in target.carriers


@decomposition("convert_element_type", when=_is_carried_uint32)
def convert_carried_uint32(x: Array, *, new_dtype: np.dtype) -> Array:
    """Convert from a uint32 that the runtime holds as the int32 with the same bits."""
    if new_dtype == dtypes.INT64:
        signed = _cast(_cast(x, np.int32), new_dtype)
        return where(signed < 0, signed + 2**32, signed)
    if not dtypes.is_float(new_dtype):
        return NotImplemented
    high = _cast(lax.shift_right_logical(x, np.uint32(16)), np.int32)
    low = _cast(x & np.uint32(0xFFFF), np.int32)
    return (_cast(high, np.float32) * 65536 + _cast(low, np.float32)).astype(new_dtype)


@decomposition("convert_element_type", when=lambda n, target: n.output.dtype in target.carriers)
def convert_to_carrier(x: Array, *, new_dtype: np.dtype) -> Array:
    """Convert to a dtype that the runtime lacks: wrap or round by arithmetic in its carrier."""
    if dtypes.is_float(new_dtype):
        return _cast(_round_to(x.astype(np.float32), new_dtype), new_dtype)
    width = dtypes.bits(new_dtype)
    if not dtypes.is_integer(x.dtype) or width == 32:
        return NotImplemented
    lowest = np.int32(ml_dtypes.iinfo(new_dtype).min)
    return _cast(((_cast(x, np.int32) - lowest) & np.int32(2**width - 1)) + lowest, new_dtype)


@decomposition("narrow_result")
def narrow_result(x: Array, *, out_dtype: np.dtype) -> Array:
    """Round the float32 result of an op on narrow floats, as their own arithmetic would."""
    if out_dtype == ml_dtypes.bfloat16:
        return _cast(_round_to_bfloat16(x), out_dtype)
    return _cast(_round_to(x, out_dtype), out_dtype)


@decomposition("narrow_result", when=lambda _, target: target.arithmetic != Arithmetic.FLOAT)
def narrow_quantised_result(x: Array, *, out_dtype: np.dtype) -> Array:
    """Apply only a half float's overflow, since quantisation rounds more than that dtype does."""
    if out_dtype not in dtypes.HALVES:
        return NotImplemented
    return _cast(_overflow_as(x, out_dtype) if out_dtype == np.float16 else x, out_dtype)


def _round_to_bfloat16(x: Array) -> Array:
    """Round by adding and removing a number 2^16 times as large. Exact up to 2^111."""
    large = clamp_finite(x, -(2.0**111), 2.0**111) * np.float32(2**16)
    return (x - large) + large


def _overflow_as(x: Array, dtype: np.dtype) -> Array:
    """Turn into infinity whatever reaches the first power of two beyond the range of `dtype`."""
    scale = np.float32(2.0 ** (128 - ml_dtypes.finfo(dtype).maxexp))
    return x * scale * (1 / scale)


def _round_to(x: Array, dtype: np.dtype) -> Array:
    """Round to the nearest value of a narrower float dtype, ties to even.

    It mostly avoids selects, which small runtimes run slowly. Their own casts will not do: TF.js
    has none, and WebGPU skips LiteRT's.
    """
    if dtype == ml_dtypes.bfloat16:
        scale = where(lax.abs(x) > 2.0**100, np.float32(2.0**-24), np.float32(1))
        return _round_to_bfloat16(x * scale) / scale
    info = ml_dtypes.finfo(dtype)
    sign, size = clamp_finite(x * np.float32(2.0**126), -1, 1), lax.abs(x)
    # Veltkamp's splitting. Subnormal numbers keep the spacing of the smallest normal ones.
    large = clamp_finite(size, float(info.tiny), 2.0**info.maxexp)
    large = large * np.float32(2 ** (23 - info.nmant) + 1)
    nearest = (size - large) + large
    if dtype == ml_dtypes.float8_e4m3fn:  # It has no infinity.
        return where(nearest > np.float32(info.max), np.nan, nearest * sign)
    return _overflow_as(nearest, dtype) * sign


@decomposition("bitcast_convert_type")
def bitcast_integers(x: Array, *, new_dtype: np.dtype) -> Array:
    """Reduce a bitcast to shifts, conversions and the bitcast between float32 and int32."""
    if {x.dtype, np.dtype(new_dtype)} == {dtypes.FLOAT32, dtypes.INT32}:
        return NotImplemented
    if dtypes.FLOAT32 in (x.dtype, new_dtype):
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32), new_dtype)
    if not (dtypes.is_integer(x.dtype) and dtypes.is_integer(new_dtype)):
        return NotImplemented
    old, new = dtypes.bits(x.dtype), dtypes.bits(new_dtype)
    if old == new:
        return x.astype(new_dtype)
    if old > new:
        shifts = np.arange(0, old, new).astype(x.dtype).reshape((1,) * x.ndim + (-1,))
        return lax.shift_right_logical(reshape(x, *x.shape, 1), shifts).astype(new_dtype)
    parts = x.astype(dtypes.unsigned(x.dtype)).astype(new_dtype)
    shifted = [
        slice_axis(parts, x.ndim - 1, i, 1) << like(parts, i * old) for i in range(new // old)
    ]
    return reshape(sum(shifted[1:], shifted[0]), *x.shape[:-1])
