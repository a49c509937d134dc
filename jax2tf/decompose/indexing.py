"""Gathers and dynamic slices. Indices are clamped first, so kernels see only ones in range."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dims
from jax2tf.decompose.common import (
    arange,
    as_index,
    block_offsets,
    clip_index,
    dim_value,
    flatten,
    outer_sum,
    reshape,
    row_major_steps,
    scale_index,
    slice_axis,
    slice_block,
    take,
    where,
)
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_MAX_SLICE_AT_RANK = 4


class Slices(NamedTuple):
    """Where the slices of a gather or a scatter lie in its operand."""

    count: Dim
    # By axis, one clamped start for each slice. An axis that is absent starts at zero.
    starts: dict[int, Array]
    # Whether each slice was in range before it was clamped.
    inside: Array


def locate_slices(
    shape: Shape,
    sizes: Sequence[Dim],
    indices: Array,
    indexed_axes: Sequence[int],
    batch_axes: Sequence[tuple[int, int]],
) -> Slices:
    """Read the start of each slice from a gather's or a scatter's indices."""
    batch = indices.shape[:-1]
    count = math.prod(batch)
    table = reshape(as_index(indices), count, indices.shape[-1])
    starts, inside = {}, jnp.ones((count,), bool)
    for column, axis in enumerate(indexed_axes):
        wanted = flatten(slice_axis(table, 1, column, 1))
        clamped = clip_index(wanted, shape[axis] - sizes[axis])
        inside &= lax.eq(wanted, clamped)
        if sizes[axis] != shape[axis]:
            starts[axis] = clamped
    for axis, index_axis in batch_axes:
        if shape[axis] != 1:
            starts[axis] = flatten(lax.broadcast_in_dim(arange(shape[axis]), batch, (index_axis,)))
    return Slices(count, starts, inside)


def flat_rows(slices: Slices, axes: Sequence[int], shape: Shape, sizes: Sequence[Dim]) -> Array:
    """The row of each element of each slice, once `axes` are flattened into one."""
    lengths = [shape[axis] for axis in axes]
    if dims.is_static(*lengths) and math.prod(lengths) >= 2**31:
        raise NotImplementedError("it indexes more than 2^31 rows; split the array")
    steps = row_major_steps(lengths)
    first = jnp.zeros((slices.count,), np.int32)
    for axis, step in zip(axes, steps):
        if axis in slices.starts:
            first += scale_index(slices.starts[axis], step)
    return outer_sum(first, block_offsets([sizes[axis] for axis in axes], steps))


@decomposition("gather")
def gather(
    x: Array,
    indices: Array,
    *,
    dimension_numbers: lax.GatherDimensionNumbers,
    slice_sizes: Sequence[Dim],
    unique_indices: bool,
    indices_are_sorted: bool,
    mode: lax.GatherScatterMode,
    fill_value: float | None,
    out_shape: Shape,
) -> Array:
    """Flatten the indexed axes into one, `take` along it, and transpose to the result's layout."""
    numbers, batch = dimension_numbers, indices.shape[:-1]
    paired = list(zip(numbers.operand_batching_dims, numbers.start_indices_batching_dims))
    slices = locate_slices(x.shape, slice_sizes, indices, numbers.start_index_map, paired)
    axes = sorted(slices.starts)
    rows = flat_rows(slices, axes, x.shape, slice_sizes)

    others = [axis for axis in range(x.ndim) if axis not in axes]
    adjacent = bool(axes) and axes[-1] - axes[0] == len(axes) - 1
    before, after = (others[: axes[0]], others[axes[0] :]) if adjacent else ([], others)
    sizes = [x.shape[axis] if axis in axes else slice_sizes[axis] for axis in range(x.ndim)]
    table = lax.transpose(slice_block(x, [0] * x.ndim, sizes), before + axes + after)
    length = math.prod(sizes[axis] for axis in axes)
    table = reshape(table, *(sizes[a] for a in before), length, *(sizes[a] for a in after))
    picked = take(table, rows, len(before))

    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    places = dict(zip((a for a in range(x.ndim) if a not in dropped), numbers.offset_dims))
    batch_places = [i for i in range(len(out_shape)) if i not in numbers.offset_dims]
    layout = [places[axis] for axis in before if axis in places] + batch_places
    layout += [places[axis] for axis in axes + after if axis in places]
    result = reshape(picked, *(out_shape[place] for place in layout))
    result = lax.transpose(result, np.argsort(layout).tolist())
    if mode != lax.GatherScatterMode.FILL_OR_DROP:
        return result
    inside = lax.broadcast_in_dim(reshape(slices.inside, *batch), out_shape, batch_places)
    return where(inside, result, np.array(fill_value, x.dtype))


def clamped_starts(x: Array, sizes: Sequence[Dim], starts: Sequence[Array]) -> dict[int, Array]:
    """By axis, the clamped start of a slice, for the axes that it does not cover."""
    return {
        axis: clip_index(as_index(start), x.shape[axis] - sizes[axis])
        for axis, start in enumerate(starts)
        if sizes[axis] != x.shape[axis]
    }


def start_vector(starts: dict[int, Array], rank: int) -> Array:
    return lax.concatenate(
        [jnp.reshape(starts.get(axis, dim_value(0)), 1) for axis in range(rank)], 0
    )


@decomposition("dynamic_slice")
def dynamic_slice(x: Array, *start_indices: Array, slice_sizes: Sequence[Dim]) -> Array:
    starts = clamped_starts(x, slice_sizes, start_indices)
    if len(starts) > 1 and x.ndim <= _MAX_SLICE_AT_RANK:
        return kernel("slice_at", x, start_vector(starts, x.ndim), shape=slice_sizes)
    for axis, start in starts.items():
        x = take(x, start + arange(slice_sizes[axis]), axis)
    return x
