"""Rules for elementwise ops, and for those along an axis."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.ir.graph import Node
from jax2tf.ir.pattern import scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add

# Ops that are one builtin each, as op:OPCODE.
_DIRECT = """
    neg:NEG abs:ABS square:SQUARE floor:FLOOR ceil:CEIL finite_exp:EXP finite_log:LOG
    finite_sqrt:SQRT finite_rsqrt:RSQRT tanh:TANH logistic:LOGISTIC small_sin:SIN small_cos:COS
    hard_swish:HARD_SWISH not:LOGICAL_NOT and:LOGICAL_AND or:LOGICAL_OR xor:BITWISE_XOR
    right_shift:RIGHT_SHIFT add:ADD sub:SUB mul:MUL small_mul:MUL div:DIV trunc_div:DIV
    floor_div:FLOOR_DIV floor_mod:FLOOR_MOD pow:POW maximum:MAXIMUM minimum:MINIMUM eq:EQUAL
    ne:NOT_EQUAL lt:LESS le:LESS_EQUAL gt:GREATER ge:GREATER_EQUAL select:SELECT_V2"""
_REDUCTIONS = """
    reduce_sum:SUM reduce_prod:REDUCE_PROD reduce_and:REDUCE_ALL reduce_or:REDUCE_ANY
    largest:REDUCE_MAX smallest:REDUCE_MIN mean:MEAN"""


def direct(opcode: str, ctx: LiteRtEmitter, *operands: Tensor) -> Tensor:
    return ctx.op(opcode, *operands)


def reduction(opcode: str, ctx: LiteRtEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ctx.op(opcode, x, ctx.vector(axes))


for _table, _function in ((_DIRECT, direct), (_REDUCTIONS, reduction)):
    for _op, _opcode in (entry.split(":") for entry in _table.split()):
        rule(_op)(functools.partial(_function, _opcode))

rule("xor", when=lambda node, _: node.output.dtype == dtypes.BOOL)(
    functools.partial(direct, "NOT_EQUAL")
)


@rule("neg", when=lambda node, _: dtypes.is_float(node.output.dtype))
def negate(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    """Multiply by -1. XNNPACK's NEG leaves zero positive, which changes 1 / x and atan2."""
    return ctx.op("MUL", x, constant(-1, x.dtype))


def _power_may_overflow(node: Node, target: Target) -> bool:
    is_single = dims.for_one_example(math.prod(node.inputs[1].shape)) == 1
    exponent = scalar(node.inputs[1])
    may_be_whole = exponent is None or (exponent >= 1 and exponent % 1 == 0)
    return is_single and may_be_whole and not range_of(node.output).is_bounded


@rule("pow", when=_power_may_overflow)
def power_or_infinity(ctx: LiteRtEmitter, x: Tensor, y: Tensor) -> Tensor:
    """POW, with overflow restored: for one whole exponent it saturates at the largest float."""
    shape, largest = ctx.result.shape, constant(np.finfo(np.float32).max, np.float32)
    power = ctx.step("POW", x, y, shape=shape)
    size = ctx.step("ABS", power, shape=shape)
    saturated = ctx.step("EQUAL", size, largest, shape=shape, dtype=dtypes.BOOL)
    return ctx.op("SELECT_V2", saturated, ctx.step("ADD", power, power, shape=shape), power)


@rule("round")
def round_to_even(ctx: LiteRtEmitter, x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    return ctx.op("ROUND", x)


@rule("gelu")
def gelu(ctx: LiteRtEmitter, x: Tensor, *, approximate: bool) -> Tensor:
    return ctx.op("GELU", x, approximate=approximate)


@rule("cast")
def cast(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    return ctx.cast(x, ctx.target.physical(ctx.result.dtype))


@rule("bitcast_convert_type")
def bitcast(ctx: LiteRtEmitter, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    return ctx.op("BITCAST", x)


@rule("arg_extreme")
def arg_extreme(ctx: LiteRtEmitter, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    opcode = "ARG_MAX" if largest else "ARG_MIN"
    return ctx.op(opcode, x, ctx.scalar(axis), outputType=dtypes.INT32)


@rule("cumsum")
def cumsum(ctx: LiteRtEmitter, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return ctx.op("CUMSUM", x, ctx.scalar(axis), reverse=reverse)


@rule("top")
def top(ctx: LiteRtEmitter, x: Tensor) -> list[Tensor]:
    return ctx.add("TOPK_V2", [x, ctx.scalar(ctx.result.shape[-1])], ctx.result_tensors())
