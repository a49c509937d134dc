"""Ops that work along an axis."""

from collections.abc import Callable, Sequence

import tensorflow as tf

from jax2tf.dims import Dim
from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor


def _reduction(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(ctx: Context, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        return op(input=x, axis=ctx.vector(axes))

    return reduce


for _name, _op in {
    "reduce_sum": "Sum",
    "reduce_prod": "Prod",
    "reduce_and": "All",
    "reduce_or": "Any",
    "largest": "Max",
    "smallest": "Min",
    "mean": "Mean",
}.items():
    rule(_name, needs=_op)(_reduction(getattr(tf.raw_ops, _op)))


@rule("arg_extreme", needs="ArgMax")
def arg_extreme(ctx: Context, x: Tensor, *, axis: int, largest: bool) -> Tensor:
    return (tf.argmax if largest else tf.argmin)(x, axis, output_type=tf.int32)


@rule("cumsum", needs="Cumsum")
def cumsum(ctx: Context, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return tf.cumsum(x, axis, reverse=reverse)


@rule("cumprod", needs="Cumprod")
def cumprod(ctx: Context, x: Tensor, *, axis: int, reverse: bool) -> Tensor:
    return tf.math.cumprod(x, axis, reverse=reverse)


@rule("top", needs="TopKV2")
def top(ctx: Context, x: Tensor) -> list[Tensor]:
    return list(tf.math.top_k(x, ctx.dim(ctx.result.shape[-1])))


@rule("fft_last", needs="FFT")
def fft_last(ctx: Context, x: Tensor, *, inverse: bool) -> Tensor:
    return tf.signal.ifft(x) if inverse else tf.signal.fft(x)


@rule("rfft", needs="RFFT")
def rfft(ctx: Context, x: Tensor, *, length: Dim) -> Tensor:
    return tf.raw_ops.RFFT(input=x, fft_length=ctx.vector([length]), Tcomplex=ctx.dtype(ctx.result))


@rule("irfft", needs="IRFFT")
def irfft(ctx: Context, x: Tensor, *, length: Dim) -> Tensor:
    return tf.raw_ops.IRFFT(input=x, fft_length=ctx.vector([length]), Treal=ctx.dtype(ctx.result))
