"""Rules for the ops that work along an axis."""

import functools
from collections.abc import Sequence

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def reduction(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ctx.reduce(opcode, x, axes)


rule("reduce_sum")(functools.partial(reduction, "ReduceSum"))
rule("reduce_prod")(functools.partial(reduction, "ReduceProd"))
rule("mean")(functools.partial(reduction, "ReduceMean"))
rule("largest")(functools.partial(reduction, "ReduceMax"))
rule("smallest")(functools.partial(reduction, "ReduceMin"))


def logical_reduction(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """The extreme of 0 and 1. Of no elements it is the dtype's limit, hence the comparison."""
    extreme = ctx.reduce(opcode, ctx.cast(x, dtypes.INT32), axes)
    return ctx.op("Greater", extreme, constant(0, dtypes.INT32))


rule("reduce_and")(functools.partial(logical_reduction, "ReduceMin"))
rule("reduce_or")(functools.partial(logical_reduction, "ReduceMax"))


@rule("arg_extreme")
def arg_extreme(ctx: OnnxEmitter, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    opcode, shape = "ArgMax" if largest else "ArgMin", ctx.result.shape
    index = ctx.step(opcode, x, shape=shape, dtype=dtypes.INT64, axis=axis, keepdims=0)
    return ctx.cast(index, dtypes.INT32)


@rule("cumsum")
def cumsum(ctx: OnnxEmitter, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return ctx.op("CumSum", x, ctx.scalar(axis), reverse=reverse)


@rule("top")
def top(ctx: OnnxEmitter, x: Tensor) -> list[Tensor]:
    values, _ = ctx.result_tensors()
    indices = Tensor(values.shape, dtypes.INT64)
    ctx.add("TopK", [x, ctx.vector(values.shape[-1:])], [values, indices])
    return [values, ctx.cast(indices, dtypes.INT32)]
