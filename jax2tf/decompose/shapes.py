"""Primitives that rearrange arrays."""

import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim, min_dim
from jax.typing import ArrayLike

from jax2tf import dims
from jax2tf.decompose.common import (
    arange,
    dim_value,
    pad_axis,
    pad_edges,
    replace_axis,
    reshape,
    scale_index,
    slice_axis,
    slice_block,
    take,
)
from jax2tf.dims import Dim, Shape
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("iota")
def iota(*, dtype: np.dtype, shape: Shape, dimension: int) -> Array:
    return lax.broadcast_in_dim(arange(shape[dimension]).astype(dtype), shape, (dimension,))


@decomposition("dimension_size")
def dimension_size(x: Array, *, dimension: int) -> ArrayLike:
    return dim_value(x.shape[dimension])


@decomposition("stack")
def stack(*parts: Array, axis: int) -> Array:
    return lax.concatenate([lax.expand_dims(part, (axis,)) for part in parts], axis)


@decomposition("unstack")
def unstack(x: Array, *, axis: int) -> list[Array]:
    return [
        reshape(slice_axis(x, axis, i, 1), *replace_axis(x.shape, axis))
        for i in range(x.shape[axis])
    ]


@decomposition("split")
def split(x: Array, *, sizes: Sequence[Dim], axis: int) -> list[Array]:
    return [slice_axis(x, axis, sum(sizes[:i]), count) for i, count in enumerate(sizes)]


@decomposition("tile")
def tile(x: Array, *, reps: Sequence[Dim]) -> Array:
    for axis, count in enumerate(reps):
        if count != 1:
            before, after = math.prod(x.shape[:axis]), math.prod(x.shape[axis:])
            copies = lax.broadcast_in_dim(reshape(x, before, after), (before, count, after), (0, 2))
            x = reshape(copies, *replace_axis(x.shape, axis, count * x.shape[axis]))
    return x


@decomposition("pad")
def pad(
    x: Array, value: Array, *, padding_config: Sequence[tuple[Dim, Dim, Dim]], out_shape: Shape
) -> Array:
    edges = []
    for axis, (low, high, interior) in enumerate(padding_config):
        length = x.shape[axis]
        if interior != 0 and length != 1:
            # Every element gets a gap after it; the last gap then counts as padding.
            view = reshape(x, math.prod(x.shape[: axis + 1]), 1, math.prod(x.shape[axis + 1 :]))
            spaced = pad_axis(view, value, 1, 0, interior)
            x = reshape(spaced, *replace_axis(x.shape, axis, length * (interior + 1)))
            high = high - (interior if dims.at_least(length, 1) else interior * min_dim(length, 1))
        edges.append((low, high))
    x = pad_edges(x, value, [(max_dim(low, 0), max_dim(high, 0)) for low, high in edges])
    if all(dims.at_least(edge, 0) for pair in edges for edge in pair):
        return x
    return slice_block(x, [max_dim(-low, 0) for low, _ in edges], out_shape)


def pad_and_dilate(
    x: Array, value: ArrayLike, padding: Sequence[tuple[Dim, Dim]], dilation: Sequence[int]
) -> Array:
    """Space the elements `dilation` apart and pad the edges, for a sliding window."""
    config = [(low, high, step - 1) for (low, high), step in zip(padding, dilation)]
    shape = tuple(
        low + (n if step == 1 else max_dim((n - 1) * step + 1, 0)) + high
        for n, (low, high), step in zip(x.shape, padding, dilation)
    )
    value = jnp.asarray(value, x.dtype)
    if dims.is_empty(x.shape):
        return lax.broadcast(value, shape)
    return pad(x, value, padding_config=config, out_shape=shape)


@decomposition("pad_edges")
def pad_by_concatenating(x: Array, value: Array, *, padding: Sequence[tuple[Dim, Dim]]) -> Array:
    for axis, edges in enumerate(padding):
        low, high = (lax.broadcast(value, replace_axis(x.shape, axis, edge)) for edge in edges)
        x = lax.concatenate([low, x, high], axis)
    return x


@decomposition("slice")
def slice_by_gathering(
    x: Array,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
    out_shape: Shape,
) -> Array:
    for axis, (start, stride, length) in enumerate(zip(start_indices, strides, out_shape)):
        if length != x.shape[axis]:
            x = take(x, dim_value(start) + scale_index(arange(length), stride), axis)
    return x
