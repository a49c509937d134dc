"""Elementwise ops."""

import numpy as np
import tensorflow as tf
from jax import lax

from jax2tf import dtypes
from jax2tf.backends.tensorflow import op_names
from jax2tf.backends.tensorflow.context import OpFunction, RuleContext, Tensor
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Condition, Target

RULES = Table()
rule = RULES.add


def _unary(op: OpFunction) -> OpFunction:
    return lambda ctx, x: op(x=x)


def _binary(op: OpFunction) -> OpFunction:
    return lambda ctx, x, y: op(x=x, y=y)


def _on_kind(kind: str) -> Condition:
    return lambda node, _: node.inputs[0].dtype.kind == kind


for _table, _adapt in ((op_names.UNARY, _unary), (op_names.BINARY, _binary)):
    for _op, _name in _table.items():
        rule(_op)(_adapt(getattr(tf.raw_ops, _name)))

rule("not", when=_on_kind("b"))(_unary(tf.raw_ops.LogicalNot))
rule("and", when=_on_kind("b"))(_binary(tf.raw_ops.LogicalAnd))
rule("or", when=_on_kind("b"))(_binary(tf.raw_ops.LogicalOr))
rule("xor", when=_on_kind("b"))(_binary(tf.math.logical_xor))
rule("abs", when=_on_kind("c"))(_unary(tf.abs))
rule("atan2")(lambda ctx, y, x: tf.atan2(y, x))
rule("real")(lambda ctx, x: tf.math.real(x))
rule("imag")(lambda ctx, x: tf.math.imag(x))
rule("complex")(lambda ctx, real, imag: tf.complex(real, imag))
rule("relu")(lambda ctx, x: tf.nn.relu(x))
rule("relu6")(lambda ctx, x: tf.nn.relu6(x))


def _squares_an_unusual_integer(node: Node, target: Target) -> bool:
    x, y = node.inputs
    return x is y and dtypes.is_integer(x.dtype) and x.dtype not in dtypes.SIGNED


@rule("mul", when=_squares_an_unusual_integer)
def square_as_signed(ctx: RuleContext, x: Tensor, y: Tensor) -> Tensor:
    """Square in int32 or int64: `(a - b) ** 2` becomes SquaredDifference, which has only those."""
    signed = tf.cast(x, tf.int64 if x.dtype.size > 4 else tf.int32)
    return tf.cast(signed * signed, x.dtype)


@rule("conj")
def conj(ctx: RuleContext, x: Tensor, *, input_dtype: np.dtype | None = None) -> Tensor:
    return tf.math.conj(x)


@rule("round")
def round_to_even(ctx: RuleContext, x: Tensor, *, rounding_method: lax.RoundingMethod) -> Tensor:
    return tf.round(x)


@rule("erf")
def erf(ctx: RuleContext, x: Tensor) -> Tensor:
    """Clamp float64 to 6, where erf rounds to 1: that kernel gives NaN once x * x overflows."""
    if x.dtype == tf.float64:
        x = tf.where(tf.abs(x) > 6.0, 6.0 * tf.sign(x), x)
    return tf.raw_ops.Erf(x=x)


@rule("gelu")
def gelu(ctx: RuleContext, x: Tensor, *, approximate: bool) -> Tensor:
    """Write GELU out, in the forms that TensorFlow's own fusers look for."""
    if approximate:
        cube = x * x * x
        return 0.5 * x * (1.0 + tf.tanh(np.sqrt(2 / np.pi) * (x + 0.044715 * cube)))
    return 0.5 * x * (1.0 + erf(ctx, x * np.sqrt(0.5)))


@rule("select")
def select(ctx: RuleContext, which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    return tf.raw_ops.SelectV2(condition=which, t=yes, e=no)


@rule("cast")
def cast(ctx: RuleContext, x: Tensor) -> Tensor:
    dtype = ctx.dtype(ctx.result)
    return x if x.dtype == dtype else tf.raw_ops.Cast(x=x, DstT=dtype)


@rule("bitcast_convert_type")
def bitcast(ctx: RuleContext, x: Tensor, *, new_dtype: np.dtype) -> Tensor:
    return tf.bitcast(x, ctx.dtype(ctx.result))
