"""Integer arithmetic where JAX defines what TensorFlow leaves undefined, or raises on."""

import functools

import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose import bits
from jax2tf.decompose.common import elementwise, has, lacks, like, on_dtype, where
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_for_integers = functools.partial(decomposition, when=on_dtype(dtypes.is_integer))


def _quotient(x: Array, y: Array) -> Array:
    """`x / y` rounded toward zero, unless `y` is 0. It never divides by 0 or -1, which trap."""
    if dtypes.is_unsigned(x.dtype):
        return elementwise("trunc_div", x, where(y == 0, like(y, 1), y))
    quotient = elementwise("trunc_div", x, where((y == 0) | (y == -1), like(y, 1), y))
    return where(y == -1, -x, quotient)


@_for_integers("div")
def divide(x: Array, y: Array) -> Array:
    return where(y == 0, ~like(x, 0), _quotient(x, y))


@_for_integers("rem")
def remainder(x: Array, y: Array) -> Array:
    return lax.sub(x, lax.mul(_quotient(x, y), y))


@decomposition("trunc_div")
def divide_without_kernel(x: Array, y: Array) -> Array:
    if x.dtype.itemsize > 4:
        return NotImplemented
    if x.dtype == np.int32:
        return bits.exact_divide(x, y)
    # Halving brings the dividend into the signed range; the estimate is then at most one short.
    half = lax.shift_right_logical(x, like(x, 1)).astype(np.int32)
    estimate = bits.exact_divide(half, lax.max(y.astype(np.int32), np.int32(1))).astype(x.dtype)
    estimate = where(y.astype(np.int32) < 0, like(x, 0), estimate + estimate)
    return estimate + lax.ge(x - estimate * y, y).astype(x.dtype)


@_for_integers("mul")
def multiply(x: Array, y: Array) -> Array:
    return bits.wrapping_multiply(x, y)


def _by_small_constant(node: Node, target: Target) -> bool:
    """Whether one factor is so small that the product fits in a double, as TF.js needs."""
    known = [x.const for x in node.inputs if x.const is not None and x.dtype == np.int32]
    return any(np.abs(factor.astype(np.int64)).max(initial=0) < 2**21 for factor in known)


decomposition("mul", when=_by_small_constant)(lambda x, y: elementwise("small_mul", x, y))


@_for_integers("neg")
def negate(x: Array) -> Array:
    return lax.sub(like(x, 0), x)


@_for_integers("abs")
def absolute(x: Array) -> Array:
    return where(x < 0, -x, x)


def _within_width(count: Array) -> Array:
    width = like(count, dtypes.bits(count.dtype))
    return count < width if dtypes.is_unsigned(count.dtype) else (count >= 0) & (count < width)


@decomposition("shift_left", when=has("left_shift"))
def shift_left(x: Array, count: Array) -> Array:
    return where(_within_width(count), elementwise("left_shift", x, count), like(x, 0))


@decomposition("shift_right_logical", when=has("left_shift"))
def shift_right_logical(x: Array, count: Array) -> Array:
    unsigned = dtypes.unsigned(x.dtype)
    shifted = elementwise("right_shift", x.astype(unsigned), count.astype(unsigned))
    return where(_within_width(count), shifted.astype(x.dtype), like(x, 0))


@decomposition("shift_right_arithmetic", when=has("right_shift"))
def shift_right_arithmetic(x: Array, count: Array) -> Array:
    signed = dtypes.signed(x.dtype)
    count = where(_within_width(count), count, like(count, dtypes.bits(x.dtype) - 1))
    return elementwise("right_shift", x.astype(signed), count.astype(signed)).astype(x.dtype)


def _shift_as_int32(shift: str, x: Array, count: Array) -> Array:
    if x.dtype == np.int32 or x.dtype.itemsize > 4:
        return NotImplemented
    view = dtypes.unsigned if shift == "shift_right_logical" else dtypes.signed
    wide = x.astype(view(x.dtype)).astype(np.int32)
    return getattr(lax, shift)(wide, count.astype(np.int32)).astype(x.dtype)


for _shift in ("shift_left", "shift_right_logical", "shift_right_arithmetic"):
    decomposition(_shift, when=lacks("left_shift"))(functools.partial(_shift_as_int32, _shift))
