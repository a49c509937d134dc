"""The layers of neural networks: their kernels, and their rules."""

import dataclasses
import functools
from collections.abc import Sequence

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import EntryPoint, Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.rules.elementwise import direct
from jax2tf.backends.onnx.target import OnnxTarget
from jax2tf.dims import Dim
from jax2tf.ir.table import Table
from jax2tf.ir.target import Feature, kernels

RULES = Table()
rule = RULES.add


def added_to(target: OnnxTarget) -> OnnxTarget:
    """The target with the kernels, features, limits and rewrites of layers."""
    own = kernels(
        ("matmul bias_add relu relu6 softmax", dtypes.FLOATS),
        ("conv2d", {dtypes.FLOAT32}),
    )
    features = {Feature.GROUPED_CONVOLUTION, Feature.EXPLICIT_PADDING, Feature.ANY_STRIDES}
    return dataclasses.replace(
        target, kernels={**target.kernels, **own}, features=target.features | features
    )


def finish(entry_point: EntryPoint, opset: int) -> None:
    """Edit the emitted operators in place, after quantisation."""


for _op, _opcode in {
    "bias_add": "Add",
    "relu": "Relu",
    "softmax": "Softmax",
}.items():
    rule(_op)(functools.partial(direct, _opcode))


@rule("relu6")
def relu6(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.op("Clip", x, constant(0, x.dtype), constant(6, x.dtype))


@rule("matmul")
def matmul(
    ctx: OnnxEmitter, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    def flipped(x: Tensor) -> Tensor:
        rank = len(x.shape)
        return ctx.transpose(x, (*range(rank - 2), rank - 1, rank - 2))

    return ctx.op("MatMul", flipped(a) if transpose_a else a, flipped(b) if transpose_b else b)


@rule("conv2d")
def conv2d(
    ctx: OnnxEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str | Sequence[tuple[Dim, Dim]],
) -> Tensor:
    if isinstance(padding, str):
        edges = {"auto_pad": "SAME_UPPER" if padding == "SAME" else padding}
    else:
        edges = {"pads": tuple(edge for side in zip(*padding) for edge in side)}
    y = ctx.step(
        "Conv",
        ctx.transpose(x, (0, 3, 1, 2)),
        ctx.transpose(weights, (3, 2, 0, 1)),
        shape=tuple(ctx.result.shape[axis] for axis in (0, 3, 1, 2)),
        strides=tuple(strides),
        dilations=tuple(dilations),
        group=x.shape[-1] // weights.shape[2],
        **edges,
    )
    return ctx.transpose(y, (0, 2, 3, 1))
