"""Reading and writing rows. The indices are in range by the time that they get here."""

import tensorflow as tf

from jax2tf.registry import rule
from jax2tf.rules.context import Context, Tensor


def _column(rows: Tensor) -> Tensor:
    return tf.reshape(rows, [-1, 1])


@rule("take", needs="GatherV2")
def take(ctx: Context, x: Tensor, indices: Tensor, *, axis: int, batch_dims: int = 0) -> Tensor:
    return tf.raw_ops.GatherV2(params=x, indices=indices, axis=axis, batch_dims=batch_dims)


@rule("take_rows", needs="GatherNd")
def take_rows(ctx: Context, x: Tensor, indices: Tensor) -> Tensor:
    return tf.raw_ops.GatherNd(params=x, indices=tf.expand_dims(indices, -1))


@rule("set_rows", needs="TensorScatterUpdate")
def set_rows(ctx: Context, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_update(x, _column(rows), updates)


@rule("set_rows", needs="TensorScatterUpdate:overwriting")
def set_rows_of_copy(ctx: Context, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    """TF.js's cpu kernel writes into its operand, and there an Identity shares its buffer."""
    return set_rows(ctx, x * 1, rows, updates)


@rule("add_rows", needs="TensorScatterAdd")
def add_rows(ctx: Context, x: Tensor, rows: Tensor, updates: Tensor) -> Tensor:
    return tf.tensor_scatter_nd_add(x, _column(rows), updates)


@rule("extreme_rows", needs="TensorScatterMax")
def extreme_rows(
    ctx: Context, x: Tensor, rows: Tensor, updates: Tensor, *, largest: bool
) -> Tensor:
    scatter = tf.tensor_scatter_nd_max if largest else tf.tensor_scatter_nd_min
    return scatter(x, _column(rows), updates)


@rule("segment_sum", needs="ScatterNd")
def segment_sum(ctx: Context, updates: Tensor, rows: Tensor) -> Tensor:
    return tf.scatter_nd(_column(rows), updates, ctx.vector(ctx.result.shape))


@rule("segment_product", needs="UnsortedSegmentProd")
def segment_product(ctx: Context, updates: Tensor, rows: Tensor) -> Tensor:
    return tf.math.unsorted_segment_prod(updates, rows, ctx.dim(ctx.result.shape[0]))
