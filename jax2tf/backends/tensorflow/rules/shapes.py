"""Ops that move elements."""

from collections.abc import Sequence

import tensorflow as tf

from jax2tf.backends.common.slices import limits_and_end_mask, slice_sizes
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.dims import Dim
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("reshape")
def reshape(ctx: RuleContext, x: Tensor) -> Tensor:
    static = ctx.static_shape(ctx.result.shape)
    can_infer = static.count(None) == 1 and 0 not in static  # Then no shape has to be computed.
    shape = [-1 if n is None else n for n in static] if can_infer else ctx.result.shape
    return tf.raw_ops.Reshape(tensor=x, shape=ctx.vector(shape))


@rule("transpose")
def transpose(ctx: RuleContext, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return tf.raw_ops.Transpose(x=x, perm=ctx.vector(permutation))


@rule("broadcast")
def broadcast(ctx: RuleContext, x: Tensor) -> Tensor:
    shape = ctx.vector(ctx.result.shape)
    if x.shape.rank == 0:
        return tf.raw_ops.Fill(dims=shape, value=x)
    return tf.raw_ops.BroadcastTo(input=x, shape=shape)


@rule("concatenate")
def concatenate(ctx: RuleContext, *parts: Tensor, dimension: int) -> Tensor:
    return tf.concat(parts, dimension)


@rule("split")
def split(ctx: RuleContext, x: Tensor, *, sizes: Sequence[Dim], axis: int) -> list[Tensor]:
    parts = len(sizes) if len(set(sizes)) == 1 else list(map(int, sizes))
    return list(tf.split(x, parts, int(axis)))


@rule("slice")
def slice_(
    ctx: RuleContext,
    x: Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
) -> Tensor:
    starts = ctx.vector(start_indices)
    if set(strides) <= {1}:
        return tf.raw_ops.Slice(input=x, begin=starts, size=ctx.vector(slice_sizes(ctx.node)))
    limits, mask = limits_and_end_mask(ctx.node)
    return tf.strided_slice(x, starts, ctx.vector(limits), ctx.vector(strides), end_mask=mask)


@rule("slice_at")
def slice_at(ctx: RuleContext, x: Tensor, starts: Tensor) -> Tensor:
    return tf.raw_ops.Slice(input=x, begin=starts, size=ctx.vector(ctx.result.shape))


def pad_amounts(ctx: RuleContext, padding: Sequence[tuple[Dim, Dim]]) -> Tensor:
    return tf.convert_to_tensor([[ctx.dim(edge) for edge in pair] for pair in padding], tf.int32)


@rule("pad_edges")
def pad_edges(
    ctx: RuleContext, x: Tensor, value: Tensor, *, padding: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    """Always PadV2: oneDNN fuses Pad into a convolution, and loses batch and channel padding."""
    return tf.raw_ops.PadV2(input=x, paddings=pad_amounts(ctx, padding), constant_values=value)


@rule("rev")
def rev(ctx: RuleContext, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    for axis in dimensions:  # Other converters take only one axis at a time.
        x = tf.reverse(x, [axis])
    return x


@rule("range")
def range_(ctx: RuleContext) -> Tensor:
    return tf.raw_ops.Range(start=0, limit=ctx.dim(ctx.result.shape[0]), delta=1)


@rule("dim_as_value")
def dim_as_value(ctx: RuleContext, *, dim: Dim) -> Tensor:
    return tf.cast(ctx.dim(dim), ctx.dtype(ctx.result))
