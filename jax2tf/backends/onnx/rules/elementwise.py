"""Rules for elementwise ops."""

import functools
import operator

import numpy as np
from jax import lax

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.sensitivity import may_be_minus_zero
from jax2tf.ir import ops
from jax2tf.ir.graph import Node
from jax2tf.ir.pattern import scalar
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add

# Ops that are one operator each, as op:Operator.
_DIRECT = """
    neg:Neg abs:Abs floor:Floor ceil:Ceil exp:Exp log:Log sqrt:Sqrt sin:Sin cos:Cos
    tan:Tan asin:Asin acos:Acos atan:Atan erf:Erf add:Add sub:Sub mul:Mul small_mul:Mul div:Div
    trunc_div:Div floor_mod:Mod pow:Pow maximum:Max minimum:Min eq:Equal lt:Less le:LessOrEqual
    gt:Greater ge:GreaterOrEqual
    not:BitwiseNot and:BitwiseAnd or:BitwiseOr xor:BitwiseXor"""
_LOGICAL = "not:Not and:And or:Or xor:Xor"


def _gives_bool(node: Node, target: Target) -> bool:
    return node.output.dtype == dtypes.BOOL


def direct(opcode: str, ctx: OnnxEmitter, *operands: Tensor) -> Tensor:
    return ctx.op(opcode, *operands)


for _table, _when in ((_DIRECT, None), (_LOGICAL, _gives_bool)):
    for _op, _opcode in (entry.split(":") for entry in _table.split()):
        rule(_op, when=_when)(functools.partial(direct, _opcode))


@rule("square")
def square(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.op("Mul", x, x)


@rule("rsqrt")
def rsqrt(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.op("Reciprocal", ctx.step("Sqrt", x, shape=x.shape))


@rule("rem")
def remainder(ctx: OnnxEmitter, x: Tensor, y: Tensor) -> Tensor:
    return ctx.op("Mod", x, y, fmod=1)


@rule("floor_div")
def floor_div(ctx: OnnxEmitter, x: Tensor, y: Tensor) -> Tensor:
    """Div rounds toward zero, so it is given a multiple of the divisor."""
    shape = ctx.result.shape
    return ctx.op("Div", ctx.step("Sub", x, ctx.step("Mod", x, y, shape=shape), shape=shape), y)


@rule("round")
def round_to_even(ctx: OnnxEmitter, x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    return ctx.op("Round", x)


@rule("ne")
def not_equal(ctx: OnnxEmitter, x: Tensor, y: Tensor) -> Tensor:
    return ctx.op("Not", ctx.step("Equal", x, y, shape=ctx.result.shape, dtype=dtypes.BOOL))


def _compares_bools(node: Node, target: Target) -> bool:
    return node.inputs[0].dtype == dtypes.BOOL


# TensorRT has no Equal on booleans.
rule("ne", when=_compares_bools)(functools.partial(direct, "Xor"))


@rule("eq", when=_compares_bools)
def equal_bools(ctx: OnnxEmitter, x: Tensor, y: Tensor) -> Tensor:
    return ctx.op("Not", ctx.step("Xor", x, y, shape=ctx.result.shape))


@rule("logistic")
def logistic(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    """Sigmoid, or `1 / (1 + exp(-x))` where the digits of a result near 0 matter."""
    if x.dtype == dtypes.FLOAT32 and ctx.result.node not in ctx.sensitive.to_last_digits:
        return ctx.op("Sigmoid", x)
    odds = ctx.step("Exp", ctx.step("Neg", x, shape=x.shape), shape=x.shape)
    return ctx.op("Reciprocal", ctx.step("Add", odds, constant(1, x.dtype), shape=x.shape))


@rule("tanh")
def tanh(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    """Tanh, clipped where a result beyond 1 would matter."""
    if ctx.result.node not in ctx.sensitive.to_last_digits:
        return ctx.op("Tanh", x)
    bounds = (constant(n, x.dtype) for n in (-1, 1))
    return ctx.op("Clip", ctx.step("Tanh", x, shape=x.shape), *bounds)


def _may_select_minus_zero(node: Node) -> bool:
    """False for a safe divisor, such as `where(x == 0, 1, x)` or `where(x > 0, x, 1)`."""
    which, *branches = node.inputs
    test = which.made_by(*ops.COMPARISONS)
    if test and (bound := scalar(test.inputs[1])) is not None:
        unused = int(getattr(operator, test.op)(0, bound))  # The branch that 0 does not take.
        if branches[unused] is test.inputs[0]:
            del branches[unused]
    return any(map(may_be_minus_zero, branches))


@rule("select")
def select(ctx: OnnxEmitter, which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """Where. If the sign of a zero matters, it is taken from the reciprocals, which keep it."""
    node = ctx.result.node
    if node not in ctx.sensitive.to_sign_of_zero or not _may_select_minus_zero(node):
        return ctx.op("Where", which, yes, no)
    step = functools.partial(ctx.step, shape=ctx.result.shape, dtype=yes.dtype)
    picked = step("Where", which, yes, no)
    inverse = step("Where", which, *(step("Reciprocal", x, shape=x.shape) for x in (yes, no)))
    return ctx.op("Mul", step("Abs", picked), step("Sign", step("Add", picked, inverse)))


@rule("select", when=_gives_bool)
def select_bool(ctx: OnnxEmitter, which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """ONNX Runtime has no Where on booleans."""
    yes, no = (ctx.cast(x, dtypes.INT32) for x in (yes, no))
    picked = ctx.step("Where", which, yes, no, shape=ctx.result.shape, dtype=dtypes.INT32)
    return ctx.cast(picked, dtypes.BOOL)


@rule("cast")
def cast(ctx: OnnxEmitter, x: Tensor) -> Tensor:
    return ctx.cast(x, ctx.target.physical(ctx.result.dtype))


@rule("bitcast_convert_type")
def bitcast(ctx: OnnxEmitter, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    return ctx.op("BitCast", x, to=ctx.result.dtype)


def shift(direction: str, ctx: OnnxEmitter, x: Tensor, count: Tensor) -> Tensor:
    """A logical shift. BitShift takes only unsigned integers."""
    operands = (ctx.cast(y, dtypes.unsigned(x.dtype)) for y in (x, count))
    shifted = ctx.step("BitShift", *operands, shape=ctx.result.shape, direction=direction)
    return ctx.cast(shifted, x.dtype)


rule("left_shift")(functools.partial(shift, "LEFT"))
rule("right_shift")(functools.partial(shift, "RIGHT"))


@rule("right_shift", when=lambda node, _: not dtypes.is_unsigned(node.output.dtype))
def arithmetic_shift(ctx: OnnxEmitter, x: Tensor, count: Tensor) -> Tensor:
    """A logical shift, with the bits of a negative number inverted before and after."""
    is_negative = ctx.step("Less", x, constant(0, x.dtype), shape=x.shape, dtype=dtypes.BOOL)

    def inverted(y: Tensor) -> Tensor:
        complement = ctx.step("Sub", constant(-1, y.dtype), y, shape=y.shape)
        return ctx.step("Where", is_negative, complement, y, shape=y.shape, dtype=y.dtype)

    return inverted(shift("RIGHT", ctx, inverted(x), count))
