"""Rules for matmuls, activations, norms and attention. `images.py` has the other layers."""

import functools
import math

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import EntryPoint, Tensor, constant
from jax2tf.backends.onnx import layer_kernels
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.rules import images
from jax2tf.backends.onnx.rules.elementwise import direct
from jax2tf.ir.table import Table

RULES = Table(images.RULES)
rule = RULES.add

added_to = layer_kernels.added_to


def finish(entry_point: EntryPoint, opset: int) -> None:
    """Edit the emitted operators in place, after quantisation."""


for _op, _opcode in {"relu": "Relu", "logistic": "Sigmoid", "softmax": "Softmax"}.items():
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


@rule("relu6")
def relu6(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.op("Clip", x, constant(0, x.dtype), constant(6, x.dtype))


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
