"""The tuned kernels of neural networks. Images are channels-last."""

from collections.abc import Sequence

import tensorflow as tf

from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add

_EXACT_EPSILON = 2.0**-10


def spatial(values: Sequence[int]) -> list[int]:
    """Values for the spatial axes, with a 1 for the batch and for the channels."""
    return [1, *map(int, values), 1]


@rule("matmul")
def matmul(
    ctx: RuleContext, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    return tf.matmul(a, b, transpose_a=transpose_a, transpose_b=transpose_b)


@rule("bias_add")
def bias_add(ctx: RuleContext, x: Tensor, bias: Tensor) -> Tensor:
    return tf.raw_ops.BiasAdd(value=x, bias=bias)


@rule("batch_norm")
def batch_norm(ctx: RuleContext, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor) -> Tensor:
    """`scale` already holds the variance, so the kernel is given one that sums to exactly 1."""
    variance = tf.fill(ctx.vector(ctx.result.shape[-1:]), 1 - _EXACT_EPSILON)
    statistics = {"mean": mean, "variance": variance, "epsilon": _EXACT_EPSILON}
    return tf.raw_ops.FusedBatchNormV3(
        x=x, scale=scale, offset=offset, is_training=False, **statistics
    ).y


@rule("softmax")
@rule("loose_softmax")
def softmax(ctx: RuleContext, x: Tensor) -> Tensor:
    return tf.raw_ops.Softmax(logits=x)


@rule("conv2d")
@rule("conv3d")
def convolution(
    ctx: RuleContext,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str | Sequence[Sequence[int]],
) -> Tensor:
    if not isinstance(padding, str):
        padding = [[0, 0], *([int(low), int(high)] for low, high in padding), [0, 0]]
    kernel = tf.nn.conv2d if ctx.node.op == "conv2d" else tf.nn.conv3d
    return kernel(x, weights, spatial(strides), padding, dilations=spatial(dilations))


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
    # This wrapper handles dilation, which TensorFlow's CPU kernel silently ignores.
    return tf.nn.depthwise_conv2d(x, weights, spatial(strides), padding, dilations=list(dilations))


@rule("conv2d_transpose")
def conv2d_transpose(
    ctx: RuleContext, x: Tensor, weights: Tensor, *, strides: Sequence[int], padding: str
) -> Tensor:
    return tf.raw_ops.Conv2DBackpropInput(
        input_sizes=ctx.vector(ctx.result.shape),
        filter=weights,
        out_backprop=x,
        strides=spatial(strides),
        padding=padding,
    )


@rule("max_pool")
@rule("avg_pool")
def pool(
    ctx: RuleContext, x: Tensor, *, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> Tensor:
    kernel = tf.nn.max_pool2d if ctx.node.op == "max_pool" else tf.nn.avg_pool2d
    return kernel(x, spatial(sizes), spatial(strides), padding)
