"""Ops that move elements."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims
from jax2tf.backends.tflite.context import Context
from jax2tf.backends.tflite.model import Tensor, constant
from jax2tf.backends.tflite.rules.elementwise import converted
from jax2tf.dims import Dim
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("reshape")
def reshape(ctx: Context, x: Tensor) -> Tensor:
    return ctx.reshape(x, ctx.result.shape)


@rule("transpose")
def transpose(ctx: Context, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return ctx.transpose(x, permutation)


@rule("broadcast")
def broadcast(ctx: Context, x: Tensor) -> Tensor:
    shape = ctx.vector(ctx.result.shape)
    return ctx.op("BROADCAST_TO", x, shape) if x.shape else ctx.op("FILL", shape, x)


@rule("concatenate")
def concatenate(ctx: Context, *parts: Tensor, dimension: int) -> Tensor:
    return ctx.op("CONCATENATION", *parts, axis=dimension)


@rule("split")
def split(ctx: Context, x: Tensor, *, sizes: Sequence[int], axis: int) -> list[Tensor]:
    parts, place = ctx.result_tensors(), ctx.scalar(axis)
    if len(set(sizes)) == 1:
        return ctx.add("SPLIT", [place, x], parts, numSplits=len(parts))
    return ctx.add("SPLIT_V", [x, ctx.vector(sizes), place], parts, numSplits=len(parts))


@rule("slice")
def slice_(
    ctx: Context,
    x: Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
) -> Tensor:
    # A dynamic axis that runs to its end needs no size, which spares computing one.
    to_end = [end == n and not dims.is_static(n) for end, n in zip(limit_indices, x.shape)]
    starts = ctx.vector(start_indices)
    if set(strides) <= {1}:
        sizes = ctx.vector(-1 if end else n for end, n in zip(to_end, ctx.result.shape))
        return ctx.op("SLICE", x, starts, sizes)
    limits = ctx.vector(0 if end else limit for end, limit in zip(to_end, limit_indices))
    mask = sum(end << axis for axis, end in enumerate(to_end))
    return ctx.op("STRIDED_SLICE", x, starts, limits, ctx.vector(strides), endMask=mask)


@rule("slice_at")
def slice_at(ctx: Context, x: Tensor, starts: Tensor) -> Tensor:
    return ctx.op("SLICE", x, starts, ctx.vector(ctx.result.shape))


@rule("update_slice")
def update_slice(ctx: Context, x: Tensor, starts: Tensor, update: Tensor) -> Tensor:
    return ctx.op("DYNAMIC_UPDATE_SLICE", x, update, starts)


@rule("pad_edges")
def pad_edges(
    ctx: Context, x: Tensor, value: Tensor, *, padding: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    amounts = ctx.reshape(ctx.vector(edge for pair in padding for edge in pair), (len(padding), 2))
    # XNNPACK fuses PAD into a convolution, which then fails on an empty array.
    if value.data is not None and not any(value.data.tobytes()) and not dims.may_be_empty(x.shape):
        return ctx.op("PAD", x, amounts)
    return ctx.op("PADV2", x, amounts, value)


@rule("rev")
def rev(ctx: Context, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    for axis in dimensions:  # The kernel takes several axes only if they are adjacent.
        x = ctx.step("REVERSE_V2", x, ctx.vector([axis]), shape=x.shape)
    return x


@rule("take")
def take(ctx: Context, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ctx.op("GATHER", x, indices, axis=axis)


@rule("segment_sum")
def segment_sum(ctx: Context, updates: Tensor, rows: Tensor) -> Tensor:
    column = ctx.reshape(rows, (*rows.shape, 1))
    return ctx.op("SCATTER_ND", column, updates, ctx.vector(ctx.result.shape))


@rule("range")
def range_(ctx: Context) -> Tensor:
    (length,) = ctx.result.shape
    if dims.is_static(length):
        return constant(np.arange(length), np.int32)
    return ctx.op("RANGE", *map(ctx.scalar, (0, length, 1)))


@rule("dim_as_value")
def dim_as_value(ctx: Context, *, dim: Dim) -> Tensor:
    return converted(ctx, ctx.scalar(dim), ctx.target.physical(ctx.result.dtype))
