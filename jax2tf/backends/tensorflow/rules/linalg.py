"""The linear algebra kernels of TensorFlow that keep JAX's meaning and never raise."""

import tensorflow as tf

from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add


@rule("cholesky")
def cholesky(ctx: RuleContext, x: Tensor) -> Tensor:
    factor = tf.linalg.cholesky(x)
    index = tf.range(tf.shape(x)[-1])
    lower = index[:, None] >= index
    # XLA marks a failure in part of the result only. NaN in the input is no failure to LAPACK.
    has_failed = tf.reduce_any(tf.math.is_nan(factor), [-2, -1], keepdims=True)
    nan_in_input = tf.reduce_any(tf.math.is_nan(x) & lower, [-2, -1], keepdims=True)
    return tf.where(
        has_failed & ~nan_in_input, tf.constant(float("nan"), x.dtype), tf.where(lower, factor, x)
    )


@rule("triangular_solve")
def triangular_solve(
    ctx: RuleContext,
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
        index = tf.range(tf.shape(a)[-1])
        a = tf.where(tf.equal(index[:, None], index), tf.ones((), a.dtype), a)
    # X A = B is the transpose of A' X' = B', and the kernel's transpose also conjugates.
    adjoint = transpose_a == left_side
    if conjugate_a != adjoint:
        a = tf.math.conj(a)
    b = b if left_side else tf.linalg.matrix_transpose(b)
    x = tf.linalg.triangular_solve(a, b, lower=lower, adjoint=adjoint)
    return x if left_side else tf.linalg.matrix_transpose(x)
