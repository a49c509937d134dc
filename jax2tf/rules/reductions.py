"""Ops that work along an axis."""

import functools
import math
from collections.abc import Callable, Sequence

import numpy as np
import tensorflow as tf

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.ir.graph import Node
from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor
from jax2tf.targets import Target


def _reduction(op: Callable[..., Tensor]) -> Callable[..., Tensor]:
    def reduce(ctx: Context, x: Tensor, *, axes: Sequence[int]) -> Tensor:
        return op(input=x, axis=ctx.vector(axes))

    return reduce


def _may_reduce_nothing(node: Node, target: Target) -> bool:
    sizes = tuple(node.inputs[0].shape[axis] for axis in node.params["axes"])
    return "Sum:padded" in target.ops and dims.may_be_empty(sizes)


def _identity(op: str, dtype: np.dtype) -> np.ndarray:
    if op in ("Max", "Min"):
        return dtypes.extreme(dtype, highest=op == "Min")
    return np.array(op in ("Prod", "All"), dtype)


def _padded_reduction(op: str, ctx: Context, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    """Over an empty axis, TF.js returns whatever its memory held. So no axis is left empty."""
    source = ctx.node.inputs[0]
    shape, identity = list(source.shape), _identity(op, source.dtype)
    for axis in axes:
        if not dims.at_least(shape[axis], 1):
            edge = ctx.vector((*shape[:axis], 1, *shape[axis + 1 :]))
            x = tf.concat([x, tf.raw_ops.Fill(dims=edge, value=identity)], axis)
            shape[axis] += 1
    if op != "Mean":
        return getattr(tf.raw_ops, op)(input=x, axis=ctx.vector(axes))
    count = ctx.dim(math.prod(source.shape[axis] for axis in axes))
    return tf.raw_ops.Sum(input=x, axis=ctx.vector(axes)) / tf.cast(count, x.dtype)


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
    rule(_name, needs=_op, when=_may_reduce_nothing)(functools.partial(_padded_reduction, _op))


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
