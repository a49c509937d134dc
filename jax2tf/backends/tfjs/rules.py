"""Where TF.js needs other TensorFlow ops than TensorFlow does."""

from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from jax2tf import dims, dtypes
from jax2tf.backends.tensorflow import op_names
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.backends.tensorflow.rules import COMMON, indexing, layers, shapes
from jax2tf.dims import Dim
from jax2tf.ir import ops
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add


def _broadcasts_by_adding(ctx: RuleContext, value: Value) -> bool:
    """Whether to broadcast a value by adding zeros to it.

    On wasm, only float arithmetic broadcasts quickly; all else takes 200 times as long.
    And BroadcastTo and Select leave a size of 1 as it is where it should become 0.
    """
    return ctx.target.physical(value.dtype) != dtypes.INT32 or dims.may_be_empty(ctx.result.shape)


def _broadcast(ctx: RuleContext, x: Tensor, value: Value) -> Tensor:
    if (value.const is not None and not value.shape) or not _broadcasts_by_adding(ctx, value):
        return shapes.broadcast(ctx, x)
    shape = ctx.vector(ctx.result.shape)
    if x.dtype.is_integer:
        return x + tf.raw_ops.Fill(dims=shape, value=0)
    # Adding minus zero changes no number, not even zero.
    return tf.cast(tf.cast(x, tf.float32) + tf.raw_ops.Fill(dims=shape, value=-0.0), x.dtype)


@rule("broadcast")
def broadcast(ctx: RuleContext, x: Tensor) -> Tensor:
    return _broadcast(ctx, x, ctx.node.inputs[0])


def broadcast_operands_first(ctx: RuleContext, *operands: Tensor) -> Tensor:
    """The usual rule, on operands in the result's shape if it would broadcast them slowly."""

    def is_slow(value: Value) -> bool:
        if value.shape == ctx.result.shape:
            return False
        return _broadcasts_by_adding(ctx, value) if value.shape else ctx.node.op == "select"

    pairs = zip(operands, ctx.node.inputs, strict=True)
    whole = [_broadcast(ctx, x, value) if is_slow(value) else x for x, value in pairs]
    return next(COMMON.matching(ctx.node, ctx.target))(ctx, *whole)


for _op in (
    *ops.COMPARISONS,
    *["select", "maximum", "minimum", "and", "or", "small_mul", "floor_div", "floor_mod"],
):
    rule(_op)(broadcast_operands_first)


@rule("pow")
def javascript_power(ctx: RuleContext, x: Tensor, y: Tensor) -> Tensor:
    """Give 1 for 1 ** NaN and (-1) ** Infinity, as JAX does. JavaScript gives NaN."""
    if range_of(ctx.node.inputs[1]).is_finite:
        return tf.pow(x, y)
    is_one = tf.equal(x, 1.0) | (tf.equal(x, -1.0) & tf.equal(tf.abs(y), np.inf))
    return tf.where(is_one, 1.0, tf.pow(x, y))


@rule("take", when=lambda node, _: dims.may_be_empty(node.inputs[0].shape))
def take_from_empty(ctx: RuleContext, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    """Reshape the result: from an empty array, the wasm kernel always returns four axes."""
    return shapes.reshape(ctx, indexing.take(ctx, x, indices, axis=axis))


@rule("take_rows")
def take_rows(ctx: RuleContext, x: Tensor, indices: Tensor) -> Tensor:
    known = ctx.node.inputs[1].const
    paths = tf.expand_dims(indices, -1) if known is None else known[..., None].astype(np.int32)
    return tf.raw_ops.GatherNd(params=x, indices=paths)


@rule("set_rows")
def set_rows_of_copy(ctx: RuleContext, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """Copy by multiplying: the cpu kernel writes into its operand, which an Identity shares."""
    return indexing.set_rows(ctx, x * 1, rows, updates)


@rule("depthwise_conv2d")
def depthwise_conv2d(
    ctx: RuleContext,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Tensor:
    """Use the kernel directly, since unlike TensorFlow's it dilates."""
    settings = {"strides": layers.spatial(strides), "dilations": layers.spatial(dilations)}
    return tf.raw_ops.DepthwiseConv2dNative(input=x, filter=weights, padding=padding, **settings)


def _pads_with_zeros(node: Node, target: Target) -> bool:
    value = node.inputs[1].const
    return value is not None and not any(value.tobytes())


@rule("pad_edges", when=_pads_with_zeros)
def pad_with_zeros(
    ctx: RuleContext, x: Tensor, _: Tensor, *, padding: Sequence[tuple[Dim, Dim]]
) -> Tensor:
    return tf.raw_ops.Pad(input=x, paddings=shapes.pad_amounts(ctx, padding))


def _may_reduce_nothing(node: Node, target: Target) -> bool:
    return dims.may_be_empty(tuple(node.inputs[0].shape[axis] for axis in node.params["axes"]))


def padded_reduction(ctx: RuleContext, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """Append the identity to axes that may be empty, over which TF.js would return garbage."""
    source, op = ctx.node.inputs[0], ctx.node.op
    shape, identity = list(source.shape), ops.identity_of(op, source.dtype)
    for axis in axes:
        if not dims.at_least(shape[axis], 1):
            edge = ctx.vector((*shape[:axis], 1, *shape[axis + 1 :]))
            x = tf.concat([x, tf.raw_ops.Fill(dims=edge, value=identity)], axis)
            shape[axis] += 1
    return getattr(tf.raw_ops, op_names.REDUCTIONS[op])(input=x, axis=ctx.vector(axes))


# A mean is only recovered over axes of fixed size.
for _op in op_names.REDUCTIONS.keys() - {"mean"}:
    rule(_op, when=_may_reduce_nothing)(padded_reduction)
