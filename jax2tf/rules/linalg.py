"""The linear algebra kernels of TensorFlow that keep JAX's meaning and never raise."""

import tensorflow as tf
from tensorflow import Tensor

from jax2tf.ir.graph import Node
from jax2tf.registry import rule
from jax2tf.rules.context import Context
from jax2tf.targets import Target


def _has_one_row(node: Node, target: Target) -> bool:
    return node.output.ndim == 2 and node.output.shape[0] == 1 and node.inputs[1].const is None


@rule("matmul", needs="MatMul:by_column", when=_has_one_row)
def row_times_matrix(
    ctx: Context, a: Tensor, b: Tensor, *, transpose_a: bool, transpose_b: bool
) -> Tensor:
    """TFLite's converter drops the reshapes around a row, and then rejects the bare vector."""
    column = tf.matmul(b, tf.reshape(a, [-1, 1]), transpose_a=not transpose_b)
    return tf.reshape(column, [1, -1])


# On failure the complex kernel returns uninitialised memory instead of NaN.
@rule("cholesky", needs="Cholesky", when=lambda node, _: node.output.dtype.kind == "f")
def cholesky(ctx: Context, x: Tensor) -> Tensor:
    factor = tf.linalg.cholesky(x)
    places = tf.range(tf.shape(x)[-1])
    lower = places[:, None] >= places
    # XLA marks a failure in part of the result only. NaN in the input is no failure to LAPACK.
    spoilt = tf.reduce_any(tf.math.is_nan(factor), [-2, -1], keepdims=True)
    given = tf.reduce_any(tf.math.is_nan(x) & lower, [-2, -1], keepdims=True)
    return tf.where(spoilt & ~given, tf.constant(float("nan"), x.dtype), tf.where(lower, factor, x))


# XLA multiplies by the inverses of blocks, which loses digits and spreads NaN to other rows.
@rule("triangular_solve", needs="MatrixTriangularSolve", when=lambda _, target: not target.compiled)
def triangular_solve(
    ctx: Context,
    a: Tensor,
    b: Tensor,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Tensor:
    if unit_diagonal:
        places = tf.range(tf.shape(a)[-1])
        a = tf.where(tf.equal(places[:, None], places), tf.ones((), a.dtype), a)
    # X A = B is the transpose of A' X' = B', and the kernel's transpose also conjugates.
    adjoint = transpose_a == left_side
    if conjugate_a != adjoint:
        a = tf.math.conj(a)
    b = b if left_side else tf.linalg.matrix_transpose(b)
    x = tf.linalg.triangular_solve(a, b, lower=lower, adjoint=adjoint)
    return x if left_side else tf.linalg.matrix_transpose(x)
