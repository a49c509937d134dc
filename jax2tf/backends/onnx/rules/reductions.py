"""Rules for the ops that work along an axis."""

import functools
import math
from collections.abc import Sequence

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import of_dtype, range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add


def reduction(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ctx.reduce(opcode, x, axes)


rule("reduce_sum")(functools.partial(reduction, "ReduceSum"))
rule("reduce_prod")(functools.partial(reduction, "ReduceProd"))
rule("mean")(functools.partial(reduction, "ReduceMean"))


def _may_wrap(node: Node, target: Target) -> bool:
    total, dtype = range_of(node.output), node.output.dtype
    return dtypes.is_integer(dtype) and (total == of_dtype(dtype) or total.magnitude > 2**53)


@rule("reduce_sum", when=_may_wrap)
def wrapping_sum(ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """The last of the running sums. ONNX Runtime's ReduceSum adds in float64, and saturates."""
    for axis in sorted(axes, reverse=True):
        before, size, after = x.shape[:axis], x.shape[axis], x.shape[axis + 1 :]
        if dims.may_be_empty((size,)):
            pads = ctx.vector(int(i == axis) for i in range(2 * len(x.shape)))
            x = ctx.step("Pad", x, pads, shape=(*before, size + 1, *after))
        running = ctx.step("CumSum", x, ctx.scalar(axis), shape=x.shape)
        x = ctx.step("Gather", running, ctx.scalar(-1), shape=before + after, axis=axis)
    return x


def extreme(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """ReduceMax or ReduceMin, with any NaN that it would drop put back."""
    found = ctx.reduce(opcode, x, axes)
    if not range_of(ctx.node.inputs[0]).nan:
        return found
    is_nan = ctx.step("IsNaN", x, shape=x.shape, dtype=dtypes.BOOL)
    has_nan = ctx.apply("reduce_or", is_nan, shape=found.shape, dtype=dtypes.BOOL, axes=axes)
    return ctx.op("Where", has_nan, constant(math.nan, x.dtype), found)


rule("largest")(functools.partial(extreme, "ReduceMax"))
rule("smallest")(functools.partial(extreme, "ReduceMin"))


def logical_reduction(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """The extreme of 0 and 1. Of no elements it is the dtype's limit, hence the comparison."""
    found = ctx.reduce(opcode, ctx.cast(x, dtypes.INT32), axes)
    return ctx.op("Greater", found, constant(0, dtypes.INT32))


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
