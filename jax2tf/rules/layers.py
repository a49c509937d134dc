"""The tuned kernels of neural networks. Images are channels-last."""

from collections.abc import Sequence
from typing import Any

import tensorflow as tf

from jax2tf.ir.graph import Node
from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor
from jax2tf.targets import Target

_EXACT_EPSILON = 2.0**-10


def _spatial(values: Sequence[int]) -> list[int]:
    return [1, *map(int, values), 1]


@rule("matmul", needs="MatMul")
def matmul(ctx: Context, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool) -> Tensor:
    return tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


def _fuses_safely(node: Node, target: Target) -> bool:
    """TensorFlow fuses these into a convolution before them, and then fails if it is grouped."""
    conv = node.inputs[0].made_by("conv2d")
    return not conv or conv.inputs[0].shape[-1] == conv.inputs[1].shape[-2]


@rule("bias_add", needs="BiasAdd", when=_fuses_safely)
def bias_add(ctx: Context, x: Tensor, bias: Tensor) -> Tensor:
    return tf.raw_ops.BiasAdd(value=x, bias=bias)


@rule("batch_norm", needs="FusedBatchNormV3", when=_fuses_safely)
def batch_norm(ctx: Context, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor) -> Tensor:
    """`scale` already holds the variance, so the kernel is given one that sums to exactly 1."""
    variance = tf.fill(ctx.vector(ctx.result.shape[-1:]), 1 - _EXACT_EPSILON)
    statistics = {"mean": mean, "variance": variance, "epsilon": _EXACT_EPSILON}
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, is_training=False, **statistics
    ).y


@rule("softmax", needs="Softmax")
def softmax(ctx: Context, x: Tensor) -> Tensor:
    return tf.raw_ops.Softmax(logits=x)


@rule("conv2d", needs="Conv2D")
def conv2d(
    ctx: Context, x: Tensor, weights: Tensor, *, strides: Any, dilations: Any, padding: Any
) -> Tensor:
    if not isinstance(padding, str):
        padding = [[0, 0], *([int(low), int(high)] for low, high in padding), [0, 0]]
    return tf.nn.conv2d(x, weights, _spatial(strides), padding, dilations=_spatial(dilations))


@rule("depthwise_conv2d", needs="DepthwiseConv2dNative")
def depthwise_conv2d(
    ctx: Context, x: Tensor, weights: Tensor, *, strides: Any, dilations: Any, padding: str
) -> Tensor:
    if "DepthwiseConv2dNative:dilated" in ctx.target.ops:
        settings = {"strides": _spatial(strides), "dilations": _spatial(dilations)}
        return tf.raw_ops.DepthwiseConv2dNative(
            input=x, filter=weights, padding=padding, **settings
        )
    # This wrapper handles dilation, which TensorFlow's CPU kernel silently ignores.
    return tf.nn.depthwise_conv2d(x, weights, _spatial(strides), padding, dilations=list(dilations))


@rule("conv3d", needs="Conv3D")
def conv3d(
    ctx: Context, x: Tensor, weights: Tensor, *, strides: Any, dilations: Any, padding: str
) -> Tensor:
    return tf.nn.conv3d(x, weights, _spatial(strides), padding, dilations=_spatial(dilations))


@rule("conv2d_transpose", needs="Conv2DBackpropInput")
def conv2d_transpose(
    ctx: Context, x: Tensor, weights: Tensor, *, strides: Any, padding: str
) -> Tensor:
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=ctx.vector(ctx.result.shape),
        filter=weights,
        out_backprop=x,
        strides=_spatial(strides),
        padding=padding,
    )


@rule("max_pool", needs="MaxPool")
def max_pool(ctx: Context, x: Tensor, *, sizes: Any, strides: Any, padding: str) -> Tensor:
    return tf.nn.max_pool2d(x, _spatial(sizes), _spatial(strides), padding)


@rule("avg_pool", needs="AvgPool")
def avg_pool(ctx: Context, x: Tensor, *, sizes: Any, strides: Any, padding: str) -> Tensor:
    return tf.nn.avg_pool2d(x, _spatial(sizes), _spatial(strides), padding)
