"""Rules for matmuls, activations, norms, attention and recurrent layers."""

import functools
import math
from collections.abc import Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Attribute, Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.rules import images
from jax2tf.backends.onnx.rules.elementwise import direct
from jax2tf.ir.pattern import scalar
from jax2tf.ir.table import Table

RULES = Table(images.RULES)
rule = RULES.add

_DIRECT = "relu:Relu elu:Elu softmax:Softmax log_softmax:LogSoftmax softplus:Softplus"
for _op, _opcode in (entry.split(":") for entry in _DIRECT.split()):
    rule(_op)(functools.partial(direct, _opcode))


def _matrix_transpose(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    rank = len(x.shape)
    return ctx.transpose(x, (*range(rank - 2), rank - 1, rank - 2))


@rule("matmul")
def matmul(
    ctx: OnnxEmitter, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    if (transpose_a or transpose_b) and len(a.shape) == 2 and a.dtype in dtypes.FLOATS:
        return ctx.op("Gemm", a, b, transA=int(transpose_a), transB=int(transpose_b))
    a = _matrix_transpose(ctx, a) if transpose_a else a
    return ctx.op("MatMul", a, _matrix_transpose(ctx, b) if transpose_b else b)


@rule("bias_add")
def bias_add(ctx: OnnxEmitter, x: Tensor, bias: Tensor) -> Tensor:
    """A constant bias becomes the third operand of its layer, and makes a MatMul a Gemm."""
    layer, value = ctx.producers.get(x), ctx.node.inputs[0]
    is_alone = layer and layer.node is value.node and value.uses == 1 and len(layer.inputs) == 2
    if layer and is_alone and bias.data is not None:
        is_dense = layer.opcode in ("MatMul", "Gemm") and len(x.shape) == 2
        if is_dense or layer.opcode in ("Conv", "ConvTranspose"):
            layer.opcode = "Gemm" if is_dense else layer.opcode
            layer.inputs.append(ctx.reshape(bias, (bias.data.size,)))
            x.value = ctx.result
            return x
    return ctx.op("Add", x, bias)


@rule("clip")
def clip(ctx: OnnxEmitter, x: Tensor, *, low: float, high: float) -> Tensor:
    return ctx.op("Clip", x, constant(low, x.dtype), constant(high, x.dtype))


@rule("relu6")
def relu6(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return clip(ctx, x, low=0, high=6)


@rule("leaky_relu")
def leaky_relu(ctx: OnnxEmitter, x: Tensor, *, slope: float) -> Tensor:
    return ctx.op("LeakyRelu", x, alpha=slope)


@rule("hard_sigmoid")
def hard_sigmoid(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.op("HardSigmoid", x, alpha=1 / 6, beta=0.5)


@rule("gelu")
def gelu(ctx: OnnxEmitter, x: Tensor, *, approximate: bool) -> Tensor:
    if ctx.target.opset >= 20:
        return ctx.op("Gelu", x, approximate="tanh" if approximate else "none")
    # The spelling that runtimes fuse.
    step = functools.partial(ctx.step, shape=x.shape)
    erf = step("Erf", step("Div", x, constant(math.sqrt(2), x.dtype)))
    half = step("Mul", x, constant(0.5, x.dtype))
    return ctx.op("Mul", half, step("Add", erf, constant(1, x.dtype)))


@rule("layer_norm")
def layer_norm(
    ctx: OnnxEmitter, x: Tensor, scale: Tensor, bias: Tensor, *, epsilon: float, fast_variance: bool
) -> Tensor:
    return ctx.op("LayerNormalization", x, scale, bias, axis=-1, epsilon=epsilon)


@rule("rms_norm")
def rms_norm(ctx: OnnxEmitter, x: Tensor, scale: Tensor, *, epsilon: float) -> Tensor:
    return ctx.op("RMSNormalization", x, scale, axis=-1, epsilon=epsilon)


@rule("attention")
def attention(
    ctx: OnnxEmitter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor,
    *,
    scale: float,
    masked_value: float,
) -> Tensor:
    """Only without a mask and a bias. Heads are an axis of their own, as TensorRT needs them."""
    return ctx.op("Attention", q, k, v, scale=scale)


def _recurrent(
    ctx: OnnxEmitter, opcode: str, operands: Sequence[Tensor], *, reverse: bool, **how: Attribute
) -> list[Tensor]:
    """ONNX has an axis for the directions in all but the sequence, and a state of 0 by default."""

    def directed(x: Tensor) -> Tensor:
        return ctx.reshape(x, (1, *x.shape))

    x, weights, state_weights, biases, *state = operands
    matrices = [directed(ctx.transpose(each, (1, 0))) for each in (weights, state_weights)]
    inputs: list[Tensor | None] = [x, *matrices, directed(biases)]
    if any(scalar(value) != 0 for value in ctx.node.inputs[-len(state) :]):
        inputs += [None, *map(directed, state)]
    steps, batch, width = ctx.result.shape
    shapes = [(steps, 1, batch, width), *[(1, batch, width)] * len(state)]
    how |= {"hidden_size": width, "direction": "reverse" if reverse else "forward"}
    results = ctx.add(opcode, inputs, [Tensor(shape, x.dtype) for shape in shapes], **how)
    return [ctx.reshape(y, value.shape) for y, value in zip(results, ctx.node.outputs)]


def _both_biases(for_input: Tensor, for_state: np.ndarray | None) -> Tensor:
    """ONNX has the input's biases and then the state's, of which only a GRU's last is needed."""
    assert for_input.data is not None
    both = np.pad(for_input.data, (0, for_input.data.size))
    if for_state is not None:
        both[-for_state.size :] = for_state
    return constant(both)


@rule("lstm")
def lstm(ctx: OnnxEmitter, *operands: Tensor, reverse: bool) -> list[Tensor]:
    *matmuls, bias, h, c = operands
    return _recurrent(ctx, "LSTM", [*matmuls, _both_biases(bias, None), h, c], reverse=reverse)


@rule("gru")
def gru(ctx: OnnxEmitter, *operands: Tensor, reverse: bool) -> list[Tensor]:
    *matmuls, bias, reset_bias, h = operands
    inputs = [*matmuls, _both_biases(bias, reset_bias.data), h]
    return _recurrent(ctx, "GRU", inputs, reverse=reverse, linear_before_reset=1)
