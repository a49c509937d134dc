"""Ops that move elements."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from jax2tf import dims
from jax2tf.dims import Dim
from jax2tf.ir import ops
from jax2tf.ir.graph import Node, Value
from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor
from jax2tf.targets import Target


@rule("reshape")
def reshape(ctx: Context, x: Tensor) -> Tensor:
    static = ctx.static_shape(ctx.result.shape)
    if static.count(None) == 1 and 0 not in static:  # No shape has to be computed.
        return tf.raw_ops.Reshape(
            tensor=x, shape=ctx.vector(-1 if n is None else n for n in static)
        )
    return tf.raw_ops.Reshape(tensor=x, shape=ctx.vector(ctx.result.shape))


@rule("transpose", needs="Transpose")
def transpose(ctx: Context, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return tf.raw_ops.Transpose(x=x, perm=ctx.vector(permutation))


def _is_free_view_of_transpose(value: Value) -> bool:
    """Looks through reshapes, and elementwise ops with one live operand."""
    is_free_view = False
    while (node := value.node) and (node.op == "reshape" or node.op in ops.ELEMENTWISE):
        live = [x for x in node.inputs if x.const is None]
        if len(live) != 1:
            return False
        is_free_view |= node.op == "reshape" and not dims.is_static(*value.shape)
        value = live[0]
    if not is_free_view or not node:
        return False
    # TFLite computes a product with weights on the left as the transpose of the other one.
    return node.op == "transpose" or (node.op == "matmul" and node.inputs[1].const is None)


@rule("transpose", needs="Transpose:fenced")
def fenced_transpose(ctx: Context, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    """Sets a transpose apart, with a spare axis, where TFLite's converter would move it wrongly.

    In a loop or a branch, it takes the permutation out of its other users' reach. Across a reshape
    with a free dimension, it crashes.
    """
    in_region = len(ctx.known.maps) > 1
    if not in_region and not _is_free_view_of_transpose(ctx.node.inputs[0]):
        return transpose(ctx, x, permutation=permutation)
    order = (0, *(axis + 1 for axis in permutation))
    return reshape(ctx, transpose(ctx, tf.expand_dims(x, 0), permutation=order))


def _broadcasts_by_adding(ctx: Context, value: Value) -> bool:
    # TF.js's BroadcastTo and Select leave a size of 1 as it is where it should become 0.
    if "BroadcastTo:emptying" in ctx.target.ops and dims.may_be_empty(ctx.result.shape):
        return True
    return ctx.target.supports("BroadcastTo:by_adding", ctx.target.physical(value.dtype))


def _broadcast(ctx: Context, x: Tensor, value: Value) -> Tensor:
    shape = ctx.vector(ctx.result.shape)
    by_adding = _broadcasts_by_adding(ctx, value)
    if not value.shape and (value.const is not None or not by_adding):
        return tf.raw_ops.Fill(dims=shape, value=x)
    if by_adding and x.dtype.is_integer:
        return x + tf.raw_ops.Fill(dims=shape, value=0)
    if by_adding:  # Adding minus zero changes no number, not even zero.
        return tf.cast(tf.cast(x, tf.float32) + tf.raw_ops.Fill(dims=shape, value=-0.0), x.dtype)
    return tf.raw_ops.BroadcastTo(input=x, shape=shape)


@rule("broadcast", needs="BroadcastTo")
def broadcast(ctx: Context, x: Tensor) -> Tensor:
    return _broadcast(ctx, x, ctx.node.inputs[0])


def spread(ctx: Context, *operands: Tensor, scalars: bool = False) -> list[Tensor]:
    """The node's operands, in its result's shape if the kernel would broadcast them slowly."""

    def is_slow(value: Value) -> bool:
        if value.shape == ctx.result.shape or "BroadcastTo:by_adding" not in ctx.target.ops:
            return False
        return _broadcasts_by_adding(ctx, value) if value.shape else scalars

    pairs = zip(operands, ctx.node.inputs, strict=True)
    return [_broadcast(ctx, x, value) if is_slow(value) else x for x, value in pairs]


@rule("concatenate", needs="ConcatV2")
def concatenate(ctx: Context, *parts: Tensor, dimension: int) -> Tensor:
    return tf.concat(parts, dimension)


@rule(
    "split",
    needs="SplitV",
    when=lambda node, _: dims.is_static(*node.params["sizes"]) and min(node.params["sizes"]) > 0,
)
def split(ctx: Context, x: Tensor, *, sizes: Sequence[Dim], axis: int) -> list[Tensor]:
    return tf.split(x, len(sizes) if len(set(sizes)) == 1 else list(map(int, sizes)), int(axis))


@rule("slice", needs="StridedSlice:steps")
@rule("slice", needs="Slice", when=lambda node, _: set(node.params["strides"]) <= {1})
def slice_(
    ctx: Context,
    x: Tensor,
    *,
    start_indices: Sequence[Dim],
    limit_indices: Sequence[Dim],
    strides: Sequence[int],
) -> Tensor:
    before, after = ctx.node.inputs[0].shape, ctx.result.shape
    # An axis that runs to its end needs no size, which spares computing a free one.
    to_end = [limit == size for limit, size in zip(limit_indices, before)]
    if set(strides) <= {1}:
        sizes = [-1 if end and not dims.is_static(n) else n for end, n in zip(to_end, after)]
        return tf.raw_ops.Slice(input=x, begin=ctx.vector(start_indices), size=ctx.vector(sizes))
    limits = ctx.vector(0 if end else limit for end, limit in zip(to_end, limit_indices))
    mask = sum(end << axis for axis, end in enumerate(to_end))
    return tf.strided_slice(
        x, ctx.vector(start_indices), limits, ctx.vector(strides), end_mask=mask
    )


@rule("slice_at", needs="Slice")
def slice_at(ctx: Context, x: Tensor, starts: Tensor) -> Tensor:
    return tf.raw_ops.Slice(input=x, begin=starts, size=ctx.vector(ctx.result.shape))


def _pads_with_small_number(node: Node, target: Target) -> bool:
    value = node.inputs[1].const
    return value is not None and abs(int(value)) <= 2**24


@rule("pad_edges", needs="PadV2:small", when=_pads_with_small_number)
@rule("pad_edges", needs="PadV2")
def pad_edges(ctx: Context, x: Tensor, value: Tensor, *, padding: Any) -> Tensor:
    amounts = tf.convert_to_tensor([[ctx.dim(edge) for edge in pair] for pair in padding], tf.int32)
    known = ctx.node.inputs[1].const
    if "Pad" in ctx.target.ops and known is not None and not any(known.tobytes()):
        return tf.raw_ops.Pad(input=x, paddings=amounts)
    return tf.raw_ops.PadV2(input=x, paddings=amounts, constant_values=value)


@rule("rev", needs="ReverseV2")
def rev(ctx: Context, x: Tensor, *, dimensions: Sequence[int]) -> Tensor:
    for axis in dimensions:  # TFLite reverses several axes at once only if they are adjacent.
        x = tf.reverse(x, [axis])
    return x


@rule("range")
def range_(ctx: Context) -> Tensor:
    return tf.raw_ops.Range(start=0, limit=ctx.dim(ctx.result.shape[0]), delta=1)


@rule("dim_as_value")
def dim_as_value(ctx: Context, *, dim: Dim) -> Tensor:
    return tf.cast(ctx.dim(dim), ctx.dtype(ctx.result))
