"""The rules in which TFLite Micro differs from LiteRT."""

import functools
from collections.abc import Callable, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.micro.emitter import INT8, MicroEmitter
from jax2tf.backends.tflite.rules import RULES as LITERT_RULES
from jax2tf.backends.tflite.rules import elementwise, layers
from jax2tf.decompose.common import EXACT_IN_FLOAT32
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table(LITERT_RULES)
rule = RULES.add

for _op in ("exp", "log", "sqrt", "rsqrt", "sin", "cos"):
    rule(_op)(functools.partial(elementwise.direct, _op.upper()))


@rule("range")
def range_(ctx: MicroEmitter) -> Tensor:
    return constant(np.arange(ctx.result.shape[0]), np.int32)


@rule("broadcast")
def broadcast(ctx: MicroEmitter, x: Tensor) -> Tensor:
    """Also of a scalar, since FILL has no bool."""
    return ctx.op("BROADCAST_TO", x, ctx.vector(ctx.result.shape))


@rule("reduce_or")
def reduce_or(ctx: MicroEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    negated = ctx.step("LOGICAL_NOT", x, shape=x.shape)
    none = ctx.step("REDUCE_ALL", negated, ctx.vector(axes), shape=ctx.result.shape)
    return ctx.op("LOGICAL_NOT", none)


@rule("matmul")
def matmul(
    ctx: MicroEmitter, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    """Transpose `b` beforehand. BATCH_MATMUL would keep its own copy in the arena for good."""
    rank = len(b.shape)
    b = b if transpose_b else ctx.transpose(b, (*range(rank - 2), rank - 1, rank - 2))
    return layers.matmul(ctx, a, b, transpose_a=transpose_a, transpose_b=True)


# ---- Moving int32 values, which these kernels do not take ----


def _on_int32(node: Node, target: Target) -> bool:
    return target.physical(node.output.dtype) == dtypes.INT32


@rule("select", when=_on_int32)
def select_integers(ctx: MicroEmitter, which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """`no + which * (yes - no)`, which is exact since sums wrap around."""
    change = ctx.binary("MUL", ctx.cast(which, dtypes.INT32), ctx.binary("SUB", yes, no))
    return ctx.op("ADD", no, change)


def _moved_as_floats(ctx: MicroEmitter, x: Tensor, move: Callable[[Tensor], Tensor]) -> Tensor:
    """Move integers in float32: whole if that holds them, and else as two halves."""

    def moved(part: Tensor) -> Tensor:
        return ctx.cast(move(ctx.cast(part, dtypes.FLOAT32)), dtypes.INT32)

    if range_of(ctx.node.inputs[0]).magnitude <= EXACT_IN_FLOAT32:
        return moved(x)
    base = constant(2**16, np.int32)
    if x.data is None:
        high = ctx.binary("DIV", x, base)
        low = ctx.binary("SUB", x, ctx.binary("MUL", high, base))
    else:
        high, low = map(constant, np.divmod(x.data.astype(np.int32), 2**16))
    return ctx.op("ADD", ctx.binary("MUL", moved(high), base), moved(low))


@rule("transpose", when=_on_int32)
def transpose_integers(ctx: MicroEmitter, x: Tensor, *, permutation: Sequence[int]) -> Tensor:
    return _moved_as_floats(ctx, x, lambda part: ctx.transpose(part, permutation))


@rule("take", when=_on_int32)
def take_integers(ctx: MicroEmitter, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    def gather(table: Tensor) -> Tensor:
        return ctx.step("GATHER", table, indices, shape=ctx.result.shape, axis=axis)

    known = range_of(ctx.node.inputs[0])
    if x.data is None or known.high - known.low > 255 or known.magnitude > EXACT_IN_FLOAT32:
        return _moved_as_floats(ctx, x, gather)
    middle = int(known.low) + 128  # A table of bytes stays one.
    found = gather(constant(x.data.astype(np.int32) - middle, INT8))
    return ctx.op("ADD", ctx.cast(found, dtypes.INT32), constant(middle, np.int32))
