"""Elementwise ops."""

from collections.abc import Callable
from typing import Any

import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf import dtypes
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import scalar
from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor
from jax2tf.rules.shapes import spread
from jax2tf.targets import Target

_UNARY = """
    neg:Neg abs:Abs square:Square floor:Floor ceil:Ceil exp:Exp expm1:Expm1 log:Log log1p:Log1p
    sqrt:Sqrt rsqrt:Rsqrt tanh:Tanh logistic:Sigmoid sin:Sin cos:Cos tan:Tan asin:Asin acos:Acos
    atan:Atan erfc:Erfc is_finite:IsFinite not:LogicalNot not:Invert
    finite_exp:Exp:finite finite_log:Log:finite"""
_BINARY = """
    add:AddV2 sub:Sub mul:Mul div:RealDiv rem:TruncateMod trunc_div:TruncateDiv floor_div:FloorDiv
    floor_mod:FloorMod maximum:Maximum minimum:Minimum eq:Equal ne:NotEqual lt:Less le:LessEqual
    gt:Greater ge:GreaterEqual and:LogicalAnd or:LogicalOr and:BitwiseAnd or:BitwiseOr
    xor:BitwiseXor left_shift:LeftShift right_shift:RightShift"""


def _unary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    return lambda ctx, x: op(x=x)


def _binary(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def apply(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
        if ctx.node.op not in ("add", "sub", "mul", "div"):
            x, y = spread(ctx, x, y)
        return op(x=x, y=y)

    return apply


for _table, _adapt in ((_UNARY, _unary), (_BINARY, _binary)):
    for _entry in _table.split():
        _name, _needs = _entry.split(":", 1)
        rule(_name, needs=_needs)(_adapt(getattr(tf.raw_ops, _needs.split(":")[0])))

rule("small_mul")(_binary(tf.raw_ops.Mul))
rule("atan2", needs="Atan2")(lambda ctx, y, x: tf.atan2(y, x))
rule("real", needs="Real")(lambda ctx, x: tf.math.real(x))
rule("imag", needs="Imag")(lambda ctx, x: tf.math.imag(x))
rule("abs", needs="ComplexAbs")(lambda ctx, x: tf.abs(x))
rule("complex", needs="Complex")(lambda ctx, real, imag: tf.complex(real, imag))
rule("relu", needs="Relu")(lambda ctx, x: tf.nn.relu(x))
rule("relu6", needs="Relu6")(lambda ctx, x: tf.nn.relu6(x))
rule("xor", needs="LogicalAnd")(lambda ctx, x, y: tf.math.logical_xor(x, y))
rule("exp", needs="Exp:finite", when=lambda _, target: target.assume_finite)(_unary(tf.raw_ops.Exp))


def _of_one_dtype(node: Node, target: Target) -> bool:
    return node.inputs[0].dtype == node.inputs[1].dtype


rule("pow", needs="Pow", when=_of_one_dtype)(_binary(tf.raw_ops.Pow))


@rule("pow", needs="Pow:javascript", when=_of_one_dtype)
def javascript_power(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    """In JavaScript, 1 ** NaN and (-1) ** Infinity are NaN. In JAX they are 1."""
    exponent = scalar(ctx.node.inputs[1])
    if ctx.target.assume_finite or (exponent is not None and np.isfinite(exponent)):
        return tf.pow(x, y)
    is_one = tf.equal(x, 1.0) | (tf.equal(x, -1.0) & tf.equal(tf.abs(y), np.inf))
    return tf.where(is_one, 1.0, tf.pow(x, y))


@rule("not", needs="NotEqual:negating", when=lambda _, target: not target.assume_finite)
def negation(ctx: Context, x: Tensor) -> Tensor:
    """TFLite's converter would turn `not (x > y)` into `x <= y`, which differs on NaN."""
    return tf.not_equal(x, True)


def _is_zero(value: Value) -> bool:
    return value.const is not None and not value.const.any()


@rule("mul", needs="Mul:by_subtracting", when=lambda node, _: any(map(_is_zero, node.inputs)))
def times_zero(ctx: Context, x: Tensor, y: Tensor) -> Tensor:
    """TFLite's converter would fold the product, and lose NaN and the size of a free dimension."""
    zeros, other = (x, y) if _is_zero(ctx.node.inputs[0]) else (y, x)
    return zeros + (other - other)


@rule("sqrt", needs="Sqrt:fenced")
def fenced_sqrt(ctx: Context, x: Tensor) -> Tensor:
    """TFLite's converter would turn a division by a bare root into Rsqrt, which is NaN at 0."""
    if ctx.target.assume_finite:
        return tf.abs(tf.sqrt(x))
    return tf.where(tf.equal(x, 0.0), x, tf.sqrt(x))


@rule("conj", needs="Conj")
def conj(ctx: Context, x: Tensor, *, input_dtype: Any = None) -> Tensor:
    return tf.math.conj(x)


@rule(
    "round",
    needs="Round",
    when=lambda node, _: node.params["rounding_method"] == lax.RoundingMethod.TO_NEAREST_EVEN,
)
def round_to_even(ctx: Context, x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    return tf.round(x)


@rule("erf", needs="Erf")
def erf(ctx: Context, x: Tensor) -> Tensor:
    """The float64 kernel gives NaN once x * x overflows. Beyond 6, the answer rounds to 1."""
    if x.dtype == tf.float64:
        x = tf.where(tf.abs(x) > 6.0, 6.0 * tf.sign(x), x)
    return tf.raw_ops.Erf(x=x)


@rule("gelu", needs="Gelu")
def gelu(ctx: Context, x: Tensor, *, approximate: bool) -> Tensor:
    """In the spellings that TensorFlow's and TFLite's own fusers look for."""
    if approximate:
        cube = x * x * x
        return 0.5 * x * (1.0 + tf.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * cube)))
    return 0.5 * x * (1.0 + erf(ctx, x * np.sqrt(0.5)))


@rule("select", needs="SelectV2")
def select(ctx: Context, which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    which, yes, no = spread(ctx, which, yes, no, scalars=True)
    return tf.raw_ops.SelectV2(condition=which, t=yes, e=no)


@rule("cast")
def cast(ctx: Context, x: Tensor) -> Tensor:
    dtype = ctx.dtype(ctx.result)
    return x if x.dtype == dtype else tf.raw_ops.Cast(x=x, DstT=dtype)


@rule(
    "bitcast_convert_type",
    when=lambda node, target: all(
        target.supports("Bitcast", value.dtype) and value.dtype != dtypes.BOOL
        for value in node.inputs + node.outputs
    ),
)
def bitcast(ctx: Context, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    return tf.bitcast(x, ctx.dtype(ctx.result))
