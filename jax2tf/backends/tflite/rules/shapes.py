"""Rules for the ops that move elements."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims
from jax2tf.backends.common.slices import limits_and_end_mask, slice_sizes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.dims import Dim
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add
# A longer one is computed as the model loads, so that it does not swell the file.
_LONGEST_STORED_RANGE = 2**14


@rule("reshape")
def reshape(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    return ctx.reshape(x, ctx.result.shape)


@rule("transpose")
def transpose(ctx: LiteRtEmitter, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return ctx.transpose(x, permutation)


@rule("broadcast")
def broadcast(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    shape = ctx.vector(ctx.result.shape)
    return ctx.op("BROADCAST_TO", x, shape) if x.shape else ctx.op("FILL", shape, x)


@rule("concatenate")
def concatenate(ctx: LiteRtEmitter, *parts: Tensor, dimension: int) -> Tensor:
    return ctx.op("CONCATENATION", *parts, axis=dimension)


@rule("split")
def split(ctx: LiteRtEmitter, x: Tensor, *, sizes: Sequence[int], axis: int) -> list[Tensor]:
    parts, place = ctx.result_tensors(), ctx.scalar(axis)
    if len(set(sizes)) == 1:
        return ctx.add("SPLIT", [place, x], parts, numSplits=len(parts))
    return ctx.add("SPLIT_V", [x, ctx.vector(sizes), place], parts, numSplits=len(parts))


@rule("slice")
def slice_(
    ctx: LiteRtEmitter,
    x: Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
) -> Tensor:
    starts = ctx.vector(start_indices)
    if set(strides) <= {1}:
        return ctx.op("SLICE", x, starts, ctx.vector(slice_sizes(ctx.node)))
    limits, mask = limits_and_end_mask(ctx.node)
    return ctx.op("STRIDED_SLICE", x, starts, ctx.vector(limits), ctx.vector(strides), endMask=mask)


@rule("slice_at")
def slice_at(ctx: LiteRtEmitter, x: Tensor, starts: Tensor) -> Tensor:
    return ctx.op("SLICE", x, starts, ctx.vector(ctx.result.shape))


@rule("update_slice")
def update_slice(ctx: LiteRtEmitter, x: Tensor, starts: Tensor, update: Tensor) -> Tensor:
    return ctx.op("DYNAMIC_UPDATE_SLICE", x, update, starts)


@rule("pad_edges")
def pad_edges(
    ctx: LiteRtEmitter, x: Tensor, value: Tensor, *, padding: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    amounts = ctx.reshape(ctx.vector(edge for pair in padding for edge in pair), (len(padding), 2))
    # XNNPACK fuses PAD into a convolution, which then fails on an empty array.
    if value.data is not None and not any(value.data.tobytes()) and not dims.may_be_empty(x.shape):
        return ctx.op("PAD", x, amounts)
    return ctx.op("PADV2", x, amounts, value)


@rule("rev")
def rev(ctx: LiteRtEmitter, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    for axis in dimensions:  # The kernel takes several axes only if they are adjacent.
        x = ctx.step("REVERSE_V2", x, ctx.vector([axis]), shape=x.shape)
    return x


@rule("take")
def take(ctx: LiteRtEmitter, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ctx.op("GATHER", x, indices, axis=axis)


@rule("segment_sum")
def segment_sum(ctx: LiteRtEmitter, updates: Tensor, rows: Tensor) -> Tensor:
    column = ctx.reshape(rows, (*rows.shape, 1))
    return ctx.op("SCATTER_ND", column, updates, ctx.vector(ctx.result.shape))


@rule("range")
def range_(ctx: LiteRtEmitter) -> Tensor:
    (length,) = ctx.result.shape
    if dims.static_size(ctx.result.shape) <= _LONGEST_STORED_RANGE:
        return constant(np.arange(length), np.int32)
    return ctx.op("RANGE", *map(ctx.scalar, (0, length, 1)))


@rule("dim_as_value")
def dim_as_value(ctx: LiteRtEmitter, *, dim: Dim) -> Tensor:
    return ctx.cast(ctx.scalar(dim), ctx.target.physical(ctx.result.dtype))
