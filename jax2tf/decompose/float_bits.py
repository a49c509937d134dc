"""Bitcasts of floats of any width, for a runtime with bit operations on integers but no bitcast.

A NaN loses its sign and payload.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose.approximation import choose, is_negative
from jax2tf.decompose.common import like, take
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_IEEE = dtypes.HALVES | dtypes.FLOATS


def _wide_dtypes(dtype: np.dtype) -> tuple[np.dtype, np.dtype]:
    """The float and the integer in which the parts of such a float are computed."""
    return (dtypes.FLOAT64, dtypes.INT64) if dtype.itemsize == 8 else (dtypes.FLOAT32, dtypes.INT32)


def _scales(dtype: np.dtype) -> np.ndarray:
    """For each value of the exponent field, the power of two that scales the mantissa."""
    info = jnp.finfo(dtype)
    exponents = np.maximum(np.arange(2**info.nexp - 1), 1) + info.minexp - 1
    return np.append(np.ldexp(1.0, exponents), np.inf).astype(_wide_dtypes(dtype)[0])


def _float_from_bits(bits: Array, dtype: np.dtype) -> Array:
    info, (real, integer) = jnp.finfo(dtype), _wide_dtypes(dtype)
    one, highest = 2**info.nmant, 2**info.nexp - 1
    bits = bits.astype(integer)
    fraction = bits & like(bits, one - 1)
    field = lax.shift_right_logical(bits, like(bits, info.nmant)).astype(np.int32) & highest
    mantissa = choose(field == 0, fraction, fraction + one).astype(real) * (1 / one)
    size = choose((field == highest) & (fraction != 0), math.nan, mantissa)
    sign = choose(bits < 0, -1, jnp.ones((), real))
    return (size * take(_scales(dtype), field) * sign).astype(dtype)


def _bits_from_float(x: Array) -> Array:
    """The bits as a signed integer, with the exponent found by a logarithm."""
    dtype, info, (real, integer) = x.dtype, jnp.finfo(x.dtype), _wide_dtypes(x.dtype)
    one, highest, scales = 2**info.nmant, 2**info.nexp - 1, _scales(dtype)
    x = x.astype(real)
    size = choose(lax.is_finite(x), lax.abs(x), 0)
    # The nearest power of two is the binade's own or the next, however log rounds.
    nearest = jnp.clip(lax.log(size) / math.log(2) + (1.5 - info.minexp), 1, highest - 1)
    nearest = nearest.astype(np.int32)
    field = choose((size < take(scales, nearest)) & (nearest > 1), nearest - 1, nearest)
    mantissa = (size / take(scales, field) * float(one)).astype(integer)
    bits = choose(jnp.isinf(x), highest * one, (field.astype(integer) - 1) * one + mantissa)
    bits = choose(is_negative(x), bits + like(bits, -(2 ** (info.bits - 1))), bits)
    return choose(jnp.isnan(x), highest * one + one // 2, bits).astype(_as_integer(dtype))


def _as_integer(dtype: np.dtype) -> np.dtype:
    return np.dtype(f"int{8 * dtype.itemsize}")


def _has_floats_and_masks(node: Node, target: Target) -> bool:
    floats = {x.dtype for x in node.inputs + node.outputs if dtypes.is_float(x.dtype)}
    has_masks = all(target.supports("and", _wide_dtypes(dtype)[1]) for dtype in floats)
    return bool(floats) and floats <= _IEEE and has_masks


@decomposition("bitcast_convert_type", when=_has_floats_and_masks)
def bitcast_through_integers(x: Array, *, new_dtype: np.dtype) -> Array:
    """Take a float apart or put it together. Between the two, only integers are bitcast."""
    if dtypes.is_float(x.dtype):
        return lax.bitcast_convert_type(_bits_from_float(x), new_dtype)
    return _float_from_bits(lax.bitcast_convert_type(x, _as_integer(new_dtype)), new_dtype)
