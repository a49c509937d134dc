"""Reductions and cumulative operations."""

import functools
import math
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf import dims
from jax2tf.decompose.common import (
    Binary,
    Combine,
    dim_value,
    iota_along,
    is_complex,
    like,
    on_dtype,
    prefix_scan,
    replace_axis,
    reshape,
    slice_axis,
    where,
)
from jax2tf.decompose.elementwise import drops_nan
from jax2tf.frontend import compat
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# Up to this many elements, XLA on the CPU also combines them strictly from left to right.
_LONGEST_SEQUENCE = 32
_LONGEST_UNROLLED = 9


def _on_lists(function: Binary) -> Combine:
    return lambda earlier, later: [function(earlier[0], later[0])]


def _reduced_axes_first(x: Array, axes: Sequence[int]) -> Array:
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    length = math.prod(x.shape[axis] for axis in axes)
    return reshape(lax.transpose(x, sorted(axes) + kept), length, *(x.shape[a] for a in kept))


def _tree_reduce(combine: Combine, arrays: Sequence[Array]) -> list[Array]:
    """Reduce the leading axis pairwise. It combines neighbours, so their order is kept."""
    length = arrays[0].shape[0]
    if not dims.is_static(length):
        arrays, length = (
            [slice_axis(x, 0, length - 1, 1) for x in prefix_scan(combine, arrays, 0)],
            1,
        )
    while length > 1:
        pairs, odd = divmod(length, 2)
        merged = combine(*([slice_axis(x, 0, side, pairs, 2) for x in arrays] for side in (0, 1)))
        arrays = [
            lax.concatenate([m, slice_axis(x, 0, length - odd, odd)], 0)
            for m, x in zip(merged, arrays)
        ]
        length = pairs + odd
    return [reshape(x, *x.shape[1:]) for x in arrays]


def reduce_with(function: Binary, identity: ArrayLike, x: Array, *, axes: Sequence[int]) -> Array:
    rows = _reduced_axes_first(x, axes)
    if dims.may_be_empty(rows.shape[:1]):
        first = jnp.full((1, *rows.shape[1:]), np.array(identity).astype(x.dtype))
        rows = lax.concatenate([first, rows], 0)
    return _tree_reduce(_on_lists(function), [rows])[0]


def _extreme(name: str, x: Array, *, axes: Sequence[int]) -> Array:
    shape = [dim for axis, dim in enumerate(x.shape) if axis not in axes]
    return kernel(name, x, shape=shape, axes=tuple(axes))


def _extreme_or_nan(name: str, x: Array, *, axes: Sequence[int]) -> Array:
    return where(jnp.any(jnp.isnan(x), tuple(axes)), like(x, np.nan), _extreme(name, x, axes=axes))


for _name, _kernel, _function, _identity in (
    ("reduce_max", "largest", lax.max, -np.inf),
    ("reduce_min", "smallest", lax.min, np.inf),
):
    decomposition(_name)(functools.partial(_extreme, _kernel))
    decomposition(_name, when=drops_nan)(functools.partial(_extreme_or_nan, _kernel))
    decomposition(_name, when=on_dtype(is_complex))(
        functools.partial(reduce_with, _function, _identity)
    )
for _name, _function, _identity in (
    ("reduce_and", lax.bitwise_and, -1),
    ("reduce_or", lax.bitwise_or, 0),
    ("reduce_xor", lax.bitwise_xor, 0),
    ("reduce_prod", lax.mul, 1),
):
    decomposition(_name)(functools.partial(reduce_with, _function, _identity))


def _arg_by_comparing(largest: bool, x: Array, axis: int) -> Array:
    """The index of the first NaN, or else of the first element that equals the extreme."""
    best = (jnp.max if largest else jnp.min)(x, axis=axis, keepdims=True)
    hit = (x == best) | jnp.isnan(x)
    return lax.reduce_min(where(hit, iota_along(x, axis), dim_value(x.shape[axis] - 1)), (axis,))


def _arg_by_kernel(largest: bool, x: Array, axis: int) -> Array:
    shape = replace_axis(x.shape, axis)
    return kernel("arg_extreme", x, shape=shape, dtype=np.int32, axis=axis, largest=largest)


def _arg_extreme(
    find: Callable[[bool, Array, int], Array],
    largest: bool,
    x: Array,
    *,
    axes: Sequence[int],
    index_dtype: np.dtype,
) -> Array:
    return find(largest, x, axes[0]).astype(index_dtype)


for _name, _largest in (("argmax", True), ("argmin", False)):
    decomposition(_name)(functools.partial(_arg_extreme, _arg_by_comparing, _largest))
    decomposition(_name, when=lambda node, _: range_of(node.inputs[0]).is_finite)(
        functools.partial(_arg_extreme, _arg_by_kernel, _largest)
    )


@decomposition("arg_extreme")
def arg_extreme(x: Array, *, axis: int, largest: bool) -> Array:
    return _arg_by_comparing(largest, x, axis)


def reduce_leading_axis(
    jaxpr: compat.Jaxpr, consts: Sequence[Array], arrays: Sequence[Array], initial: Sequence[Array]
) -> Sequence[Array]:
    """Reduce the leading axis with a user's computation on scalars, given as a jaxpr."""

    def combine(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
        shape = later[0].shape
        flat = [reshape(x, math.prod(shape)) for x in (*earlier, *later)]
        results = jax.vmap(lambda *scalars: compat.evaluate(jaxpr, *consts, *scalars))(*flat)
        return [reshape(x, *shape) for x in results]

    length, *shape = arrays[0].shape
    state = [lax.broadcast(value, shape) for value in initial]
    if dims.is_static(length) and length > _LONGEST_SEQUENCE:
        return combine(state, _tree_reduce(combine, arrays))
    if dims.is_static(length) and length <= _LONGEST_UNROLLED:
        for i in range(length):
            state = combine(state, [reshape(slice_axis(x, 0, i, 1), *shape) for x in arrays])
        return state
    return lax.scan(lambda state, row: (combine(state, row), None), state, list(arrays))[0]


@decomposition("reduce")
def reduce(
    *operands: Array, computation: object, jaxpr: compat.Jaxpr, dimensions: Sequence[int]
) -> Sequence[Array]:
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    arrays = tuple(_reduced_axes_first(x, dimensions) for x in arrays)
    return reduce_leading_axis(jaxpr, (), arrays, initial)


def _cumulative(function: Binary, x: Array, *, axis: int, reverse: bool) -> Array:
    x = lax.rev(x, (axis,)) if reverse else x
    (x,) = prefix_scan(_on_lists(function), [x], axis)
    return lax.rev(x, (axis,)) if reverse else x


for _name, _combine in (
    ("cumsum", lax.add),
    ("cumprod", lax.mul),
    ("cummax", lax.max),
    ("cummin", lax.min),
    ("cumlogsumexp", jnp.logaddexp),
):
    decomposition(_name)(functools.partial(_cumulative, _combine))
