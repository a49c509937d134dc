"""Sorting, top-k and the total order of floats, from one kernel: a stable top-k."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose.approximation import is_negative
from jax2tf.decompose.common import (
    Binary,
    arange,
    flatten,
    has,
    is_complex,
    like,
    reshape,
    scale_index,
    slice_axis,
    take,
    where,
)
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.kernel import kernel_with_results
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# From floats to keys with no NaN, most significant first, that order as the floats should.
FloatKeys = Callable[[Array], list[Array]]


def _total_order_bits(x: Array) -> Array:
    """Signed integers that order as the floats do in IEEE 754's total order."""
    bits = lax.bitcast_convert_type(x, dtypes.signed(x.dtype))
    return where(bits < 0, bits ^ dtypes.extreme(bits.dtype, highest=True), bits)


def _bits_key(x: Array) -> list[Array]:
    return [_total_order_bits(x)]


def _class_and_value_keys(x: Array) -> list[Array]:
    """Two finite keys: the class of a float, then its value. Every NaN counts as positive.

    TF.js has no bitcast, and its top-k compares by subtracting, which fails on infinities.
    """
    finite = lax.is_finite(x)
    kind = where(finite, np.int32(1), where(jnp.isnan(x), np.int32(3), np.int32(2)))
    return [where(is_negative(x), -kind, kind), where(finite, x, like(x, 0))]


def _shifted_value_key(x: Array) -> list[Array]:
    """One finite key, so that one top-k is enough. Every NaN counts as positive.

    Each value moves two floats toward zero, which frees the two largest for infinity and NaN.
    Only the three smallest subnormals lose their order, and JAX's sort takes those for zero.
    A GPU has no subnormals to move into, so on WebGL the four smallest normal floats can swap.
    """
    limits = np.finfo(x.dtype)
    # A product with the float just below 1 is the next float toward zero, down to `tiny`.
    below_one, unit = np.nextafter(like(x, 1), like(x, 0)), limits.smallest_subnormal
    size = lax.abs(x)
    is_small = size <= limits.tiny + unit
    size = where(is_small, where(size > 2 * unit, size - 2 * unit, 0), size * below_one * below_one)
    size = where(lax.is_finite(x), size, where(jnp.isnan(x), limits.max, limits.max * below_one))
    return [where(is_negative(x), where(size > 0, -size, -unit), size)]


def _sort_keys(float_keys: FloatKeys, x: Array, *, total_order: bool) -> list[Array]:
    """Keys without NaN, most significant first, by which `x` sorts as it does in JAX."""
    if is_complex(x.dtype):
        parts = (x.real, x.imag)
        return [
            key for part in parts for key in _sort_keys(float_keys, part, total_order=total_order)
        ]
    if not dtypes.is_float(x.dtype):
        return [x.astype(np.int32) if x.dtype.itemsize < 4 else x]
    x = x.astype(np.float32) if x.dtype.itemsize < 4 else x
    if not total_order:
        # JAX's sort compares floats, so zeros of either sign tie, and on the CPU subnormals too.
        is_zero = lax.abs(x) < np.finfo(x.dtype).tiny
        x = where(jnp.isnan(x), like(x, np.nan), where(is_zero, like(x, 0), x))
    return float_keys(x)


def _reverse_order(key: Array) -> Array:
    return -key if dtypes.is_float(key.dtype) else lax.sub(~like(key, 0), key)


def _top_kernel(x: Array, k: Dim) -> list[Array]:
    shape = (x.shape[0], k)
    return kernel_with_results("top", x, results=[(shape, x.dtype), (shape, np.int32)])


def _take_along_rows(x: Array, columns: Array) -> Array:
    first = reshape(scale_index(arange(x.shape[0]), x.shape[1]), x.shape[0], 1)
    return take(flatten(x), columns + first)


def _descending_order(keys: Sequence[Array], k: Dim) -> Array:
    """The first `k` indices in descending order, by a stable pass for each key (LSD radix sort)."""
    if len(keys) == 1:
        return _top_kernel(keys[0], k)[1]
    length = keys[0].shape[1]
    order = _top_kernel(keys[-1], length)[1]
    for key in reversed(keys[:-1]):
        order = _take_along_rows(order, _top_kernel(_take_along_rows(key, order), length)[1])
    return slice_axis(order, 1, 0, k)


def _to_rows(x: Array, axis: int) -> Array:
    x = jnp.moveaxis(x, axis, -1)
    return reshape(x, math.prod(x.shape[:-1]), x.shape[-1])


def _from_rows(rows: Array, shape: Shape, axis: int) -> Array:
    others = [dim for i, dim in enumerate(shape) if i != axis % len(shape)]
    return jnp.moveaxis(reshape(rows, *others, rows.shape[1]), -1, axis)


def sort(
    float_keys: FloatKeys, *operands: Array, dimension: int, is_stable: bool, num_keys: int
) -> list[Array]:
    rows = [_to_rows(x, dimension) for x in operands]
    keys = [key for x in rows[:num_keys] for key in _sort_keys(float_keys, x, total_order=False)]
    order = _descending_order(list(map(_reverse_order, keys)), rows[0].shape[1])
    return [_from_rows(_take_along_rows(x, order), operands[0].shape, dimension) for x in rows]


def _top_k(float_keys: FloatKeys, x: Array, k: Dim, axis: int, largest: bool) -> list[Array]:
    rows = _to_rows(x, axis)
    keys = _sort_keys(float_keys, rows, total_order=True)
    order = _descending_order(keys if largest else list(map(_reverse_order, keys)), k)
    return [_from_rows(result, x.shape, axis) for result in (_take_along_rows(rows, order), order)]


def top_k(
    float_keys: FloatKeys, x: Array, *, k: Dim, axis: int = -1, is_stable: bool = True
) -> list[Array]:
    return _top_k(float_keys, x, k, axis, largest=True)


def approx_top_k(
    float_keys: FloatKeys,
    x: Array,
    *,
    k: Dim,
    reduction_dimension: int,
    recall_target: float,
    is_max_k: bool,
    reduction_input_size_override: int,
    aggregate_to_topk: bool,
    out_shape: Shape,
) -> list[Array]:
    """The exact top-k, as JAX computes it everywhere but on a TPU."""
    return _top_k(float_keys, x, out_shape[reduction_dimension], reduction_dimension, is_max_k)


for _function in (sort, top_k, approx_top_k):
    for _float_keys, _when in (
        (_class_and_value_keys, None),
        (_shifted_value_key, lambda _, target: target.assume_finite),
        (_bits_key, has("bitcast_convert_type")),
    ):
        decomposition(_function.__name__, when=_when)(functools.partial(_function, _float_keys))


def _needs_the_sign_of_nan(node: Node, target: Target) -> bool:
    can_read_it = target.has("bitcast_convert_type")
    return not can_read_it and not target.assume_finite and range_of(node.inputs[0]).nan


@decomposition("top_k", when=_needs_the_sign_of_nan)
def refuse_top_k(x: Array, *, k: Dim, axis: int = -1, is_stable: bool = True) -> list[Array]:
    raise NotImplementedError(
        "it orders NaN by a sign that this runtime cannot read; "
        "leave assume_finite on, or take a slice of jnp.argsort"
    )


def _compare_bits(compare: Binary, x: Array, y: Array) -> Array:
    return compare(*(_total_order_bits(v) if dtypes.is_float(v.dtype) else v for v in (x, y)))


def _compare_values(compare: Binary, x: Array, y: Array) -> Array:
    """Compare with NaN last. It ignores the signs of zero and NaN, which JAX removes beforehand."""
    if not dtypes.is_float(x.dtype):
        return compare(x, y)
    nan_x, nan_y = jnp.isnan(x), jnp.isnan(y)
    by_nan = compare(nan_x.astype(np.int32), nan_y.astype(np.int32))
    return where(nan_x | nan_y, by_nan, compare(x, y))


# Comparisons in the total order, on which `searchsorted` and its relatives rest.
for _name, _compare in (("eq_to", lax.eq), ("le_to", lax.le), ("lt_to", lax.lt)):
    decomposition(_name)(functools.partial(_compare_values, _compare))
    decomposition(_name, when=has("bitcast_convert_type"))(
        functools.partial(_compare_bits, _compare)
    )
