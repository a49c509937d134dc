"""Rules for the ops that move elements. Indices are in range by the time that they get here."""

import functools
from collections.abc import Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import Attribute, Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.decompose.common import replace_axis
from jax2tf.dims import Dim
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add

# Slice clamps its bounds, so this stands for the end of an axis of any size.
_END = np.iinfo(np.int64).max


@rule("reshape")
def reshape(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.reshape(x, ctx.result.shape)


@rule("transpose")
def transpose(ctx: OnnxEmitter, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return ctx.transpose(x, permutation)


@rule("broadcast")
def broadcast(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.expand(x, ctx.result.shape)


@rule("concatenate")
def concatenate(ctx: OnnxEmitter, *parts: Tensor, dimension: int) -> Tensor:
    return ctx.op("Concat", *parts, axis=dimension)


@rule("split")
def split(ctx: OnnxEmitter, x: Tensor, *, sizes: Sequence[int], axis: int) -> list[Tensor]:
    return ctx.add("Split", [x, ctx.vector(sizes)], ctx.result_tensors(), axis=axis)


@rule("slice")
def slice_(
    ctx: OnnxEmitter,
    x: Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
) -> Tensor:
    bounds = [
        (start, _END if limit == size else limit, axis, step)
        for axis, (size, start, limit, step) in enumerate(
            zip(x.shape, start_indices, limit_indices, strides)
        )
        if (start, limit, step) != (0, size, 1)
    ]
    return ctx.op("Slice", x, *map(ctx.vector, zip(*bounds))) if bounds else x


@rule("slice_at")
def slice_at(ctx: OnnxEmitter, x: Tensor, starts: Tensor) -> Tensor:
    starts = ctx.cast(starts, dtypes.INT64)
    ends = ctx.step("Add", starts, ctx.vector(ctx.result.shape), shape=starts.shape)
    return ctx.op("Slice", x, starts, ends)


@rule("update_slice")
def update_slice(ctx: OnnxEmitter, x: Tensor, starts: Tensor, update: Tensor) -> Tensor:
    """ScatterND, which ONNX Runtime does in place where one buffer is its operand and result."""
    rank = max((i + 1 for i, size in enumerate(update.shape) if size != x.shape[i]), default=1)
    indices = ctx.cast(starts, dtypes.INT64)
    indices = ctx.step("Slice", indices, ctx.vector([0]), ctx.vector([rank]), shape=(rank,))
    indices = ctx.reshape(indices, (*[1] * rank, rank))
    for axis, size in enumerate(update.shape[:rank]):
        if size != 1:
            offsets = ctx.cast(ctx.apply("range", shape=(size,), dtype=dtypes.INT32), dtypes.INT64)
            offsets = ctx.reshape(offsets, (size, *[1] * (rank - axis)))
            step = ctx.vector(int(i == axis) for i in range(rank))
            offsets = ctx.step("Mul", offsets, step, shape=(*offsets.shape[:-1], rank))
            shape = replace_axis(indices.shape, axis, size)
            indices = ctx.step("Add", indices, offsets, shape=shape)
    return ctx.op("ScatterND", x, indices, update)


@rule("rev")
def rev(ctx: OnnxEmitter, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    backward, beyond = (ctx.vector([n] * len(dimensions)) for n in (-1, -_END))
    return ctx.op("Slice", x, backward, beyond, ctx.vector(dimensions), backward)


@rule("pad_edges")
def pad_edges(
    ctx: OnnxEmitter, x: Tensor, value: Tensor, *, padding: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    low, high = zip(*padding)
    return ctx.op("Pad", x, ctx.vector(low + high), value)


@rule("take")
def take(ctx: OnnxEmitter, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return ctx.op("Gather", x, indices, axis=axis)


def scatter(ctx: OnnxEmitter, x: Tensor, rows: Tensor, updates: Tensor, **how: Attribute) -> Tensor:
    """ScatterElements, since ScatterND's threads race in ONNX Runtime where a row is repeated."""
    column = ctx.reshape(rows, (*rows.shape, *[1] * (len(x.shape) - 1)))
    return ctx.op("ScatterElements", x, ctx.expand(column, updates.shape), updates, **how)


rule("set_rows")(scatter)
rule("add_rows")(functools.partial(scatter, reduction="add"))


@rule("extreme_rows")
def extreme_rows(
    ctx: OnnxEmitter, x: Tensor, rows: Tensor, updates: Tensor, *, largest: bool
) -> Tensor:
    return scatter(ctx, x, rows, updates, reduction="max" if largest else "min")


def segments(
    reduction: str, identity: int, ctx: OnnxEmitter, updates: Tensor, rows: Tensor
) -> Tensor:
    start = ctx.filled(identity, ctx.result.shape, updates.dtype)
    return scatter(ctx, start, rows, updates, reduction=reduction)


rule("segment_sum")(functools.partial(segments, "add", 0))
rule("segment_product")(functools.partial(segments, "mul", 1))


@rule("range")
def range_(ctx: OnnxEmitter) -> Tensor:
    (length,) = ctx.result.shape
    if dims.is_static(length):
        return constant(np.arange(length), np.int32)
    limit = ctx.cast(ctx.scalar(length), dtypes.INT32)
    return ctx.op("Range", constant(0, np.int32), limit, constant(1, np.int32))


@rule("dim_as_value")
def dim_as_value(ctx: OnnxEmitter, *, dim: Dim) -> Tensor:
    return ctx.cast(ctx.scalar(dim), ctx.target.physical(ctx.result.dtype))
