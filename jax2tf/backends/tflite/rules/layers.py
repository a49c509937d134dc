"""Rules for the layers of neural networks. A bias and an activation are fused into the layer."""

import functools
from collections.abc import Sequence

import numpy as np

from jax2tf import dims
from jax2tf.backends.common.subgraph import Attribute, Operator, Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.backends.tflite.opcodes import ACTIVATION, BIAS_INDEX, POOLS
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add

_TAKE_ACTIVATION = {*BIAS_INDEX, *POOLS, "ADD", "SUB", "MUL"}


def _by_axis(template: str, values: Sequence[int]) -> dict[str, Attribute]:
    """An attribute per spatial axis, such as strideH and strideW."""
    return {template.format(axis): int(n) for axis, n in zip("DHW"[-len(values) :], values)}


def _window(strides: Sequence[int], dilations: Sequence[int], padding: str) -> dict[str, Attribute]:
    return {
        **_by_axis("stride{}", strides),
        **_by_axis("dilation{}Factor", dilations),
        "padding": padding,
    }


def _zero_bias(ctx: LiteRtEmitter) -> Tensor:
    """A bias of zeros, since the convolutions require one."""
    channels = ctx.result.shape[-1:]
    if dims.is_static(*channels):
        return constant(np.zeros(channels), np.float32)
    zero = constant(0, np.float32)
    return ctx.step("FILL", ctx.vector(channels), zero, shape=channels, dtype=zero.dtype)


def _matrix_transpose(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    rank = len(x.shape)
    return ctx.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


@rule("matmul")
def matmul(
    ctx: LiteRtEmitter, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    a = _matrix_transpose(ctx, a) if transpose_a else a  # XNNPACK takes only the second flag.
    if b.data is not None and len(b.shape) == 2:
        return ctx.op("FULLY_CONNECTED", a, b if transpose_b else _matrix_transpose(ctx, b), None)
    return ctx.op("BATCH_MATMUL", a, b, adjY=transpose_b)


@rule("conv2d")
def conv2d(
    ctx: LiteRtEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Tensor:
    weights = ctx.transpose(weights, (3, 0, 1, 2))
    return ctx.op("CONV_2D", x, weights, _zero_bias(ctx), **_window(strides, dilations, padding))


@rule("depthwise_conv2d")
def depthwise_conv2d(
    ctx: LiteRtEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Tensor:
    height, width, channels, multiplier = weights.shape
    weights = ctx.reshape(weights, (1, height, width, channels * multiplier))
    attributes = _window(strides, dilations, padding)
    # The kernel reads the multiplier off the shapes; only delegates look at this.
    attributes["depthMultiplier"] = multiplier if dims.is_static(multiplier) else 0
    return ctx.op("DEPTHWISE_CONV_2D", x, weights, _zero_bias(ctx), **attributes)


@rule("conv3d")
def conv3d(
    ctx: LiteRtEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Tensor:
    return ctx.op("CONV_3D", x, weights, _zero_bias(ctx), **_window(strides, dilations, padding))


@rule("conv2d_transpose")
def conv2d_transpose(
    ctx: LiteRtEmitter, x: Tensor, weights: Tensor, *, strides: Sequence[int], padding: str
) -> Tensor:
    operands = (
        ctx.vector(ctx.result.shape),
        ctx.transpose(weights, (2, 0, 1, 3)),
        x,
        _zero_bias(ctx),
    )
    return ctx.op("TRANSPOSE_CONV", *operands, padding=padding, **_by_axis("stride{}", strides))


def pool(
    opcode: str,
    ctx: LiteRtEmitter,
    x: Tensor,
    *,
    sizes: Sequence[int],
    strides: Sequence[int],
    padding: str,
) -> Tensor:
    window = {"filterHeight": int(sizes[0]), "filterWidth": int(sizes[1])}
    return ctx.op(opcode, x, padding=padding, **window, **_by_axis("stride{}", strides))


rule("max_pool")(functools.partial(pool, "MAX_POOL_2D"))
rule("avg_pool")(functools.partial(pool, "AVERAGE_POOL_2D"))


@rule("softmax")
def softmax(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    return ctx.op("SOFTMAX", x, beta=1.0)


def _fusable_producer(ctx: LiteRtEmitter, x: Tensor) -> Operator | None:
    """The operator that gives `x`, if `x` has no other use and no activation yet."""
    operator, value = ctx.producers.get(x), ctx.node.inputs[0]
    is_alone = x.value is value and value.uses == 1
    return operator if operator and is_alone and ACTIVATION not in operator.attributes else None


@rule("bias_add")
def bias_add(ctx: LiteRtEmitter, x: Tensor, bias: Tensor) -> Tensor:
    operator = _fusable_producer(ctx, x)
    if operator and operator.opcode in BIAS_INDEX and bias.data is not None:
        earlier = operator.inputs[place := BIAS_INDEX[operator.opcode]]
        if earlier is None or earlier.value is None:
            operator.inputs[place], x.value = bias, ctx.result
            return x
    return ctx.op("ADD", x, bias)


def activation(opcode: str, ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    operator = _fusable_producer(ctx, x)
    if not operator or operator.opcode not in _TAKE_ACTIVATION:
        return ctx.op(opcode, x)
    operator.attributes[ACTIVATION], x.value = opcode, ctx.result
    return x


rule("relu")(functools.partial(activation, "RELU"))
rule("relu6")(functools.partial(activation, "RELU6"))
