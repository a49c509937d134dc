"""Reading and writing rows. The indices are in range by the time that they get here."""

import tensorflow as tf

from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


def _column(rows: Tensor) -> Tensor:
    return tf.reshape(rows, [-1, 1])


@rule("take")
def take(ctx: RuleContext, x: Tensor, indices: Tensor, *, axis: int) -> Tensor:
    return tf.raw_ops.GatherV2(params=x, indices=indices, axis=axis)


@rule("set_rows")
def set_rows(ctx: RuleContext, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_update(x, _column(rows), updates)


@rule("add_rows")
def add_rows(ctx: RuleContext, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_add(x, _column(rows), updates)


@rule("extreme_rows")
def extreme_rows(
    ctx: RuleContext, x: Tensor, rows: Tensor, updates: Tensor, *, largest: bool
) -> Tensor:
    scatter = tf.tensor_scatter_nd_max if largest else tf.tensor_scatter_nd_min
    return scatter(x, _column(rows), updates)


@rule("segment_sum")
def segment_sum(ctx: RuleContext, updates: Tensor, rows: Tensor) -> Tensor:
    return tf.scatter_nd(_column(rows), updates, ctx.vector(ctx.result.shape))


@rule("segment_product")
def segment_product(ctx: RuleContext, updates: Tensor, rows: Tensor) -> Tensor:
    return tf.math.unsorted_segment_prod(updates, rows, ctx.dim(ctx.result.shape[0]))
