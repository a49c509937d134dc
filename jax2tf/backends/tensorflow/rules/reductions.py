"""Ops that work along an axis."""

from collections.abc import Sequence

import tensorflow as tf

from jax2tf.backends.tensorflow import op_names
from jax2tf.backends.tensorflow.context import OpFunction, RuleContext, Tensor
from jax2tf.dims import Dim
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def _reduction(op: OpFunction) -> OpFunction:
    def reduce(ctx: RuleContext, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        return op(input=x, axis=ctx.vector(axes))

    return reduce


for _op, _name in op_names.REDUCTIONS.items():
    rule(_op)(_reduction(getattr(tf.raw_ops, _name)))


@rule("arg_extreme")
def arg_extreme(ctx: RuleContext, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    return (tf.argmax if largest else tf.argmin)(x, axis, output_type=tf.int32)


@rule("cumsum")
def cumsum(ctx: RuleContext, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return tf.cumsum(x, axis, reverse=reverse)


@rule("cumprod")
def cumprod(ctx: RuleContext, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return tf.math.cumprod(x, axis, reverse=reverse)


@rule("top")
def top(ctx: RuleContext, x: Tensor) -> list[Tensor]:
    return list(tf.math.top_k(x, ctx.dim(ctx.result.shape[-1])))


@rule("fft_last")
def fft_last(ctx: RuleContext, x: Tensor, *, inverse: bool) -> Tensor:
    return tf.signal.ifft(x) if inverse else tf.signal.fft(x)


@rule("rfft")
def rfft(ctx: RuleContext, x: Tensor, *, length: Dim) -> Tensor:
    return tf.raw_ops.RFFT(input=x, fft_length=ctx.vector([length]), Tcomplex=ctx.dtype(ctx.result))


@rule("irfft")
def irfft(ctx: RuleContext, x: Tensor, *, length: Dim) -> Tensor:
    return tf.raw_ops.IRFFT(input=x, fft_length=ctx.vector([length]), Treal=ctx.dtype(ctx.result))
