"""Changing dtype. The `cast` kernel is only given values that the new dtype can hold."""

import ml_dtypes
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose.common import is_complex, like, reshape, span, where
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
        x = lax.real(x)
        return lax.convert_element_type(x, new_dtype)
    if new_dtype == dtypes.BOOL:
        return lax.ne(x, like(x, 0))
    if is_complex(new_dtype) and not is_complex(x.dtype):
        real = lax.convert_element_type(x, np.finfo(new_dtype).dtype)
        return lax.complex(real, like(real, 0))
    if dtypes.is_float(x.dtype) and dtypes.is_integer(new_dtype):
        return _saturated(x, new_dtype)
    if x.dtype in dtypes.FLOAT8 or new_dtype in dtypes.FLOAT8:
        x = _cast(x, np.float32)
    return _cast(x, new_dtype)


def _saturated(x: Array, dtype: np.dtype) -> Array:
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


def _from_carrier(node: Node, target: Target) -> bool:
    return node.inputs[0].dtype == np.uint32 and np.dtype("uint32") in target.carriers


@decomposition("convert_element_type", when=_from_carrier)
def convert_carried_uint32(x: Array, *, new_dtype: np.dtype) -> Array:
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
    """Wrap or round by arithmetic, since the carrier holds more than the dtype that it carries."""
    if dtypes.is_float(new_dtype):
        return _cast(_rounded(x.astype(np.float32), new_dtype), new_dtype)
    width = dtypes.bits(new_dtype)
    if not dtypes.is_integer(x.dtype) or width == 32:
        return NotImplemented
    lowest = np.int32(ml_dtypes.iinfo(new_dtype).min)
    return _cast(((_cast(x, np.int32) - lowest) & np.int32(2**width - 1)) + lowest, new_dtype)


@decomposition("narrow_result")
def narrow_result(x: Array, *, out_dtype: np.dtype) -> Array:
    """The float32 result of an op on narrow floats, rounded as their own arithmetic would."""
    if out_dtype == ml_dtypes.bfloat16:
        return _cast(_to_bfloat16(x), out_dtype)
    return _cast(_rounded(x, out_dtype), out_dtype)


@decomposition("narrow_result", when=lambda _, target: target.arithmetic != Arithmetic.FLOAT)
def narrow_quantised_result(x: Array, *, out_dtype: np.dtype) -> Array:
    """Quantisation rounds more than a half float does, so only overflow is left to follow."""
    if out_dtype not in dtypes.HALVES:
        return NotImplemented
    return _cast(_overflowed(x, out_dtype) if out_dtype == np.float16 else x, out_dtype)


def _clamped(x: Array, low: float, high: float) -> Array:
    """What it gives for NaN is up to the runtime."""
    x = kernel("maximum", x, np.float32(low), shape=x.shape)
    return kernel("minimum", x, np.float32(high), shape=x.shape)


def _to_bfloat16(x: Array) -> Array:
    """Adding and removing a number 2^16 times as large drops 16 bits. Exact up to 2^111."""
    large = _clamped(x, -(2.0**111), 2.0**111) * np.float32(2**16)
    return (x - large) + large


def _overflowed(x: Array, dtype: np.dtype) -> Array:
    """Infinite from the first power of two that is beyond the dtype's range."""
    scale = np.float32(2.0 ** (128 - ml_dtypes.finfo(dtype).maxexp))
    return x * scale * (1 / scale)


def _rounded(x: Array, dtype: np.dtype) -> Array:
    """To the nearest value of a narrower float type, ties to even.

    Mostly without selects, which small runtimes run slowly. Their own casts will not do: TF.js has
    none, and WebGPU skips LiteRT's.
    """
    if dtype == ml_dtypes.bfloat16:
        scale = where(lax.abs(x) > 2.0**100, np.float32(2.0**-24), np.float32(1))
        return _to_bfloat16(x * scale) / scale
    info = ml_dtypes.finfo(dtype)
    sign, size = _clamped(x * np.float32(2.0**126), -1, 1), lax.abs(x)
    # Veltkamp's splitting. Subnormal numbers keep the spacing of the smallest normal ones.
    large = _clamped(size, float(info.tiny), 2.0**info.maxexp)
    large = large * np.float32(2 ** (23 - info.nmant) + 1)
    nearest = (size - large) + large
    if dtype == ml_dtypes.float8_e4m3fn:  # It has no infinity.
        return where(nearest > np.float32(info.max), np.nan, nearest * sign)
    return _overflowed(nearest, dtype) * sign


@decomposition("bitcast_convert_type")
def bitcast_integers(x: Array, *, new_dtype: np.dtype) -> Array:
    """Every case in terms of value conversions, and of the one between float32 and int32."""
    if {x.dtype, np.dtype(new_dtype)} == {dtypes.FLOAT32, dtypes.INT32}:
        return NotImplemented
    if x.dtype == np.float32:
        return lax.bitcast_convert_type(lax.bitcast_convert_type(x, np.int32), new_dtype)
    if new_dtype == np.float32:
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
    shifted = [span(parts, x.ndim - 1, i, 1) << like(parts, i * old) for i in range(new // old)]
    return reshape(sum(shifted[1:], shifted[0]), *x.shape[:-1])
