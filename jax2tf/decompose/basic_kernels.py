"""Ops that nearly every runtime has a kernel for, in terms of those that a microcontroller has."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dims, dtypes
from jax2tf.decompose.approximation import is_negative
from jax2tf.decompose.bits import keeps_low_bits
from jax2tf.decompose.common import (
    EXACT_IN_FLOAT32,
    Binary,
    elementwise,
    iota_along,
    lacks,
    like,
    on_dtype,
    reshape,
    take,
    where,
)
from jax2tf.decompose.reductions import reduce_with
from jax2tf.decompose.scatter import scatter_in_a_loop
from jax2tf.dims import Shape
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.graph import Node
from jax2tf.ir.pattern import scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Arithmetic, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_ON_INT32 = on_dtype(lambda dtype: dtype == dtypes.INT32)
_MOST_WORDS = 256


# ---- Integers ----


@decomposition("floor_div", when=_ON_INT32)
def floor_divide(x: Array, y: Array) -> Array:
    quotient = elementwise("trunc_div", x, y)
    rest = x - quotient * y
    return quotient - (rest * lax.sign(y) < 0).astype(x.dtype)


def _has_natural_operands(node: Node, target: Target) -> bool:
    return _ON_INT32(node, target) and all(range_of(x).low >= 0 for x in node.inputs)


decomposition("floor_div", when=_has_natural_operands)(functools.partial(elementwise, "trunc_div"))


def _is_exact_in_floats(node: Node, target: Target) -> bool:
    if target.arithmetic is Arithmetic.INTEGER_ONLY:
        return False
    (x,) = node.inputs
    terms = math.prod(x.shape[i] for i in node.params["axes"]) if node.op == "reduce_sum" else 1
    return _ON_INT32(node, target) and range_of(x).magnitude * terms <= EXACT_IN_FLOAT32


def _reduce_in_floats(op: str, x: Array, *, axes: Sequence[int], out_shape: Shape) -> Array:
    found = kernel(op, x.astype(np.float32), shape=out_shape, axes=tuple(axes))
    return kernel("cast", found, shape=out_shape, dtype=x.dtype)


for _op, _combine in (("reduce_sum", lax.add), ("largest", lax.max), ("smallest", lax.min)):
    _identity = {"largest": -(2**31), "smallest": 2**31 - 1}.get(_op, 0)
    decomposition(_op, when=_ON_INT32)(functools.partial(reduce_with, _combine, _identity))
    decomposition(_op, when=_is_exact_in_floats)(functools.partial(_reduce_in_floats, _op))


def _is_short(node: Node, target: Target) -> bool:
    """Whether a word for each of its bits takes less memory than `bits.py`'s table."""
    is_short = target.scarce_memory and dims.static_size(node.output.shape) <= _MOST_WORDS
    is_mask = node.op == "and" and keeps_low_bits(node, target)
    return is_short and _ON_INT32(node, target) and not is_mask


def _bit_by_bit(combine: Binary, x: Array, y: Array, *, out_shape: Shape) -> Array:
    """A product moves each bit to the sign."""
    weights = (2 ** np.arange(32, dtype=np.uint32)).astype(np.int32)[:, None]
    rows = (reshape(jnp.broadcast_to(each, out_shape), 1, math.prod(out_shape)) for each in (x, y))
    bits = combine(*(row * weights[::-1] < 0 for row in rows))
    return reshape(reduce_with(lax.add, 0, bits.astype(np.int32) * weights, axes=[0]), *out_shape)


for _op, _combine in (("and", lax.bitwise_and), ("or", lax.bitwise_or), ("xor", lax.ne)):
    decomposition(_op, when=_is_short)(functools.partial(_bit_by_bit, _combine))


# ---- Powers ----


def _has_floats_but_no_pow(node: Node, target: Target) -> bool:
    return not target.has("pow") and all(x.dtype == dtypes.FLOAT32 for x in node.inputs)


@decomposition("pow", when=_has_floats_but_no_pow)
def power(x: Array, y: Array) -> Array:
    """`exp(y log |x|)`, with C's signs and special cases."""
    size, is_whole = lax.abs(x), lax.floor(y) == y
    is_odd = is_whole & (lax.floor(y * 0.5) != y * 0.5)
    result = where((y == 0) | (x == 1) | ((size == 1) & (y == y)), like(x, 1), _of_size(size, y))
    result = where(is_negative(x) & is_odd, -result, result)
    return where((x < 0) & (x > -np.inf) & ~is_whole, like(x, np.nan), result)


def _of_size(size: Array, y: Array) -> Array:
    return lax.exp(y * lax.log(size))


def _constant_is(place: int, test: Callable[[float], bool]) -> Callable[[Node, Target], bool]:
    def condition(node: Node, target: Target) -> bool:
        found = scalar(node.inputs[place])
        return _has_floats_but_no_pow(node, target) and found is not None and test(found)

    return condition


@decomposition("pow", when=_constant_is(1, lambda y: math.isfinite(y) and y % 1 != 0))
def power_with_fraction(x: Array, y: Array) -> Array:
    """The logarithm of a negative number is NaN, as its power is; minus infinity's is not."""
    return _of_size(where(x == -np.inf, like(x, np.inf), x), y)


@decomposition("pow", when=_constant_is(0, lambda x: x == 2))
def power_of_two(two: Array, y: Array) -> Array:
    """Exact where `y` is whole, as `ldexp` and fixed-point code need."""
    whole = lax.floor(where(lax.abs(y) < 126, y, like(y, 0)))
    index = kernel("cast", whole, shape=y.shape, dtype=np.int32) + 126
    table = np.ldexp(np.float32(1), np.arange(-126, 126))
    return take(table, index) * lax.exp((y - whole) * math.log(2))


# ---- Selecting and scattering, one element or row at a time ----


@decomposition("top", when=lacks("top"))
def top_by_selection(x: Array, *, out_shape: Shape) -> list[Array]:
    """Take the first of the largest that are left, k times. It needs no more memory than `x`."""
    columns, lowest = iota_along(x, 1), dtypes.extreme(x.dtype, highest=False)

    def step(left: Array, _: None) -> tuple[Array, tuple[Array, Array]]:
        best = kernel("largest", where(left, x, lowest), shape=x.shape[:1], axes=(1,))
        hits = (left & (x == best[:, None])).astype(np.float32)
        first = kernel("arg_extreme", hits, shape=best.shape, dtype=np.int32, axis=1, largest=True)
        return left & (columns != first[:, None]), (best, first)

    found = lax.scan(step, jnp.ones(x.shape, bool), length=out_shape[1])[1]
    return [each.T for each in found]


_without_sorting = functools.partial(decomposition, when=lacks("top"))
_without_sorting("add_rows")(functools.partial(scatter_in_a_loop, lax.add))
_without_sorting("set_rows")(functools.partial(scatter_in_a_loop, lambda old, new: new))


@_without_sorting("extreme_rows")
def extreme_rows(table: Array, rows: Array, updates: Array, *, largest: bool) -> Array:
    return scatter_in_a_loop(lax.max if largest else lax.min, table, rows, updates)


@_without_sorting("segment_product")
def segment_product(updates: Array, rows: Array, *, out_shape: Shape) -> Array:
    return scatter_in_a_loop(lax.mul, jnp.ones(out_shape, updates.dtype), rows, updates)
