"""The Cholesky factor, its rank-one update, and the symmetric rank-k product."""

import jax.numpy as jnp
from jax import Array

from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("cholesky")
def cholesky(x: Array) -> Array:
    """The right-looking Cholesky factorisation. It reads and writes the lower triangle only."""
    if mx.is_empty(x):
        return x
    rows, columns = mx.indices(x)

    def eliminate(j: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        a, failed = state
        column = mx.slice_at(a, j, -1)
        pivot = mx.slice_at(column, j, -2).real
        root = jnp.sqrt(pivot)
        column = jnp.where(rows == j, root, mx.divide(column, root))
        a = jnp.where(columns > j, a - column * mx.adjoint(column), a)
        return jnp.where(columns == j, column, a), failed | (pivot[..., 0, 0] <= 0)

    factor, failed = mx.loop(0, x.shape[-1], eliminate, (x, jnp.zeros(x.shape[:-2], bool)))
    return mx.nan_unless(~failed, jnp.where(rows >= columns, factor, x))


@decomposition("cholesky_update")
def cholesky_update(r: Array, w: Array) -> Array:
    """The upper factor of `r' r + w w'`, by a Givens rotation for each row."""
    if mx.is_empty(r):
        return r

    def absorb(k: Array, state: tuple[Array, Array]) -> tuple[Array, Array]:
        r, w = state
        row = mx.slice_at(r, k, -2)
        kept, removed = mx.slice_at(row, k, -1), mx.slice_at(w, k, -1)
        length = jnp.hypot(kept, removed)
        cos = jnp.where(removed == 0, 1, kept / length)
        sin = jnp.where(removed == 0, 0, removed / length)
        return mx.update_at(r, cos * row + sin * w, k, -2), cos * w - sin * row

    return mx.loop(0, r.shape[-1], absorb, (r, w[..., None, :]))[0]


@decomposition("symmetric_product")
def symmetric_product(a: Array, c: Array, *, alpha: float, beta: float) -> Array:
    return alpha * mx.matmul(a, a.mT) + beta * c
