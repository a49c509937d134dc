"""Elementwise ops, and those along an axis."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.context import Context
from jax2tf.backends.tflite.model import Tensor, constant
from jax2tf.ir.graph import Node
from jax2tf.ir.pattern import scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add

_DIRECT = """
    neg:NEG abs:ABS square:SQUARE floor:FLOOR ceil:CEIL finite_exp:EXP finite_log:LOG
    finite_sqrt:SQRT finite_rsqrt:RSQRT tanh:TANH logistic:LOGISTIC small_sin:SIN small_cos:COS
    hard_swish:HARD_SWISH not:LOGICAL_NOT and:LOGICAL_AND or:LOGICAL_OR xor:BITWISE_XOR
    right_shift:RIGHT_SHIFT add:ADD sub:SUB mul:MUL small_mul:MUL div:DIV trunc_div:DIV
    floor_div:FLOOR_DIV
    floor_mod:FLOOR_MOD pow:POW maximum:MAXIMUM minimum:MINIMUM eq:EQUAL ne:NOT_EQUAL lt:LESS
    le:LESS_EQUAL gt:GREATER ge:GREATER_EQUAL select:SELECT_V2"""
_REDUCTIONS = """
    reduce_sum:SUM reduce_prod:REDUCE_PROD reduce_and:REDUCE_ALL reduce_or:REDUCE_ANY
    largest:REDUCE_MAX smallest:REDUCE_MIN mean:MEAN"""


def direct(code: str, ctx: Context, *operands: Tensor) -> Tensor:
    return ctx.op(code, *operands)


def reduction(code: str, ctx: Context, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    return ctx.op(code, x, ctx.vector(axes))


for _table, _function in ((_DIRECT, direct), (_REDUCTIONS, reduction)):
    for _op, _code in (entry.split(":") for entry in _table.split()):
        rule(_op)(functools.partial(_function, _code))

rule("xor", when=lambda node, _: node.output.dtype == dtypes.BOOL)(
    functools.partial(direct, "NOT_EQUAL")
)


@rule("neg", when=lambda node, _: dtypes.is_float(node.output.dtype))
def negate(ctx: Context, x: Tensor) -> Tensor:
    """XNNPACK's NEG leaves zero positive, which turns a quotient's infinity or atan2's angle."""
    return ctx.op("MUL", x, constant(-1, x.dtype))


def _power_may_overflow(node: Node, target: Target) -> bool:
    is_single = dims.for_one_example(math.prod(node.inputs[1].shape)) == 1
    exponent = scalar(node.inputs[1])
    may_be_whole = exponent is None or (exponent >= 1 and exponent % 1 == 0)
    return is_single and may_be_whole and not range_of(node.output).is_bounded


@rule("pow", when=_power_may_overflow)
def power_or_infinity(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    """With one whole exponent the kernel multiplies, and stops at the largest float."""
    shape, largest = ctx.result.shape, constant(np.finfo(np.float32).max, np.float32)
    power = ctx.step("POW", x, y, shape=shape)
    size = ctx.step("ABS", power, shape=shape)
    stopped = ctx.step("EQUAL", size, largest, shape=shape, dtype=dtypes.BOOL)
    return ctx.op("SELECT_V2", stopped, ctx.step("ADD", power, power, shape=shape), power)


@rule("round")
def round_to_even(ctx: Context, x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    return ctx.op("ROUND", x)


@rule("gelu")
def gelu(ctx: Context, x: Tensor, *, approximate: bool) -> Tensor:
    return ctx.op("GELU", x, approximate=approximate)


def converted(ctx: Context, x: Tensor, dtype: np.dtype) -> Tensor:
    if x.dtype == dtype:
        return x
    # A camera's bytes reach float32 in one step.
    earlier = ctx.producers.get(x)
    if earlier and earlier.code == "CAST" and (source := earlier.inputs[0]):
        x = source if np.can_cast(source.dtype, x.dtype) else x
    return ctx.step("CAST", x, shape=x.shape, dtype=dtype, inDataType=x.dtype, outDataType=dtype)


@rule("cast")
def cast(ctx: Context, x: Tensor) -> Tensor:
    return converted(ctx, x, ctx.target.physical(ctx.result.dtype))


@rule("bitcast_convert_type")
def bitcast(ctx: Context, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    return ctx.op("BITCAST", x)


@rule("arg_extreme")
def arg_extreme(ctx: Context, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    code = "ARG_MAX" if largest else "ARG_MIN"
    return ctx.op(code, x, ctx.scalar(axis), outputType=dtypes.INT32)


@rule("cumsum")
def cumsum(ctx: Context, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return ctx.op("CUMSUM", x, ctx.scalar(axis), reverse=reverse)


@rule("top")
def top(ctx: Context, x: Tensor) -> list[Tensor]:
    return ctx.add("TOPK_V2", [x, ctx.scalar(ctx.result.shape[-1])], ctx.result_tensors())
