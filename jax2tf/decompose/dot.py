"""Contractions, as matmuls."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.decompose.common import arange, reshape, where
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.kernel import kernel
from jax2tf.frontend.trees import Tree
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def operand_dtype(lhs: Array, rhs: Array, result: np.dtype) -> np.dtype:
    """The dtype to multiply in: the result's, unless the operands hold more than it does."""
    for x in (lhs, rhs):
        both_inexact = dtypes.is_inexact(x.dtype) and dtypes.is_inexact(result)
        if both_inexact and x.dtype != result and x.dtype.itemsize >= result.itemsize:
            return x.dtype if x.dtype.itemsize >= 4 else dtypes.FLOAT32
    return result


def _as_matrices(
    x: Array, batch: Sequence[int], rows: Sequence[int], columns: Sequence[int], stack: Shape
) -> tuple[Array, bool]:
    """`x` as a stack of matrices, and whether they are transposed, which `matmul` undoes itself."""
    if flipped := bool(columns) and x.ndim - 1 in rows:
        rows, columns = columns, rows
    height, width = (math.prod(x.shape[axis] for axis in axes) for axes in (rows, columns))
    return reshape(lax.transpose(x, [*batch, *rows, *columns]), *stack, height, width), flipped


@decomposition("dot_general")
def dot_general(
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    preferred_element_type: np.dtype | None,
    out_shape: Shape,
    out_dtype: np.dtype,
) -> Array:
    """Transpose and reshape both operands to stacks of matrices, for one `matmul`."""
    (lhs_contract, rhs_contract), (lhs_batch, rhs_batch) = dimension_numbers
    dtype = operand_dtype(lhs, rhs, out_dtype)
    lhs, rhs = (lax.convert_element_type(x, dtype) for x in (lhs, rhs))
    if lhs_contract:  # In the order in which the left operand has them, which saves it a transpose.
        lhs_contract, rhs_contract = zip(*sorted(zip(lhs_contract, rhs_contract)))
    lhs_other = [axis for axis in range(lhs.ndim) if axis not in (*lhs_contract, *lhs_batch)]
    rhs_other = [axis for axis in range(rhs.ndim) if axis not in (*rhs_contract, *rhs_batch)]
    stack = tuple(lhs.shape[axis] for axis in lhs_batch)
    if not lhs_contract:  # No axes are merged, so these transposes can cancel with those around.
        lhs = lax.transpose(lhs, [*lhs_batch, *lhs_other])
        rhs = lax.transpose(rhs, [*rhs_batch, *rhs_other])
        lhs = reshape(lhs, *lhs.shape, *[1] * len(rhs_other))
        rhs = reshape(rhs, *stack, *[1] * len(lhs_other), *rhs.shape[len(stack) :])
        return (lhs * rhs).astype(out_dtype)
    stack = (math.prod(stack),) if len(stack) > 2 else stack
    a, transpose_a = _as_matrices(lhs, lhs_batch, lhs_other, lhs_contract, stack)
    b, transpose_b = _as_matrices(rhs, rhs_batch, rhs_contract, rhs_other, stack)
    shape = (*stack, a.shape[-1 if transpose_a else -2], b.shape[-2 if transpose_b else -1])
    result = kernel("matmul", a, b, shape=shape, transpose_a=transpose_a, transpose_b=transpose_b)
    return reshape(result, *out_shape).astype(out_dtype)


@decomposition("matmul")
def matmul_by_broadcasting(a: Array, b: Array, *, transpose_a: bool, transpose_b: bool) -> Array:
    """Multiply elementwise and sum, for dtypes that have no matmul kernel."""
    a, b = a.mT if transpose_a else a, b.mT if transpose_b else b
    return lax.reduce_sum(a[..., None] * b[..., None, :, :], (a.ndim - 1,))


def _group_mask(group_sizes: Array, length: Dim) -> Array:
    """Whether each position lies in each group, with shape [..., group, position]."""
    sizes = group_sizes.astype(np.int32)[..., None]
    ends = jnp.cumsum(sizes, axis=-2)
    return (arange(length) >= ends - sizes) & (arange(length) < ends)


@decomposition("ragged_dot_general")
def ragged_dot(
    lhs: Array,
    rhs: Array,
    group_sizes: Array,
    *,
    ragged_dot_dimension_numbers: lax.RaggedDotDimensionNumbers,
    preferred_element_type: np.dtype | None,
    group_offset: Array | None,
) -> Array:
    """One dense matmul for each group, of which each row keeps its own group's result."""
    numbers = ragged_dot_dimension_numbers
    (lhs_contract, rhs_contract), (lhs_batch, rhs_batch) = numbers.dot_dimension_numbers
    (ragged,) = numbers.lhs_ragged_dimensions
    if ragged in lhs_batch or group_offset is not None or group_sizes.ndim > 1:
        return NotImplemented
    if not dims.is_static(*group_sizes.shape):
        return NotImplemented
    mask = _group_mask(group_sizes, lhs.shape[ragged])

    def dot(a: Array, b: Array, dropped: int | None = None) -> Array:
        def renumbered(axes: Sequence[int]) -> list[int]:
            return [axis - (dropped is not None and axis > dropped) for axis in axes]

        layout = (lhs_contract, renumbered(rhs_contract)), (lhs_batch, renumbered(rhs_batch))
        return lax.dot_general(a, b, layout, preferred_element_type=preferred_element_type)

    def masked(group: int, x: Array, axis: int, otherwise: ArrayLike = 0) -> Array:
        return where(lax.broadcast_in_dim(mask[group], x.shape, (axis,)), x, otherwise)

    groups = range(group_sizes.shape[0])
    if ragged in lhs_contract:
        other = rhs_contract[list(lhs_contract).index(ragged)]
        return jnp.stack([dot(masked(g, lhs, ragged), masked(g, rhs, other)) for g in groups])
    (group_axis,) = numbers.rhs_group_dimensions
    place = len(lhs_batch) + sum(a not in (*lhs_contract, *lhs_batch) for a in range(ragged))
    result: Tree = 0
    for group in groups:
        weights = lax.index_in_dim(rhs, group, group_axis, keepdims=False)
        result = masked(group, dot(lhs, weights, group_axis), place, result)
    return result
