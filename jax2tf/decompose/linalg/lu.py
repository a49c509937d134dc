"""Gaussian elimination with partial pivoting."""

import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("lu")
def lu(x: Array) -> list[Array]:
    *batch, m, n = x.shape
    steps = min_dim(m, n)
    pivots = jnp.zeros((*batch, steps), jnp.int32)
    order = jnp.broadcast_to(mx.arange(m), (*batch, m))
    if mx.is_empty(x):
        return [x, pivots, order]
    rows, columns = mx.indices(x)

    def eliminate(j: Array, state: tuple[Array, Array, Array]) -> tuple[Array, Array, Array]:
        a, pivots, order = state
        sizes = mx.abs1(mx.slice_at(a, j, -1))
        # Runtimes disagree about the argmax of NaN, and a finished row must never be chosen.
        sizes = jnp.where(jnp.isnan(sizes), jnp.inf, sizes)
        best = mx.argmax(jnp.where(rows >= j, sizes, -1), -2)
        a = mx.swap(a, rows == j, rows == best, -2)
        order = mx.swap(order, rows == j, rows == best, -2)
        row = mx.slice_at(a, j, -2)
        multipliers = mx.divide(mx.slice_at(a, j, -1), mx.safe_divisor(mx.slice_at(row, j, -1)))
        below = jnp.where(columns == j, multipliers, a - multipliers * row)
        a = jnp.where((rows > j) & (columns >= j), below, a)
        return a, jnp.where(mx.arange(steps) == j, best[..., 0], pivots), order

    factors, pivots, order = mx.loop(0, steps, eliminate, (x, pivots, order[..., None]))
    return [factors, pivots, order[..., 0]]


@decomposition("lu_pivots_to_permutation")
def lu_pivots_to_permutation(pivots: Array, *, permutation_size: mx.Dim) -> Array:
    places = mx.arange(permutation_size)
    order = jnp.broadcast_to(places, (*pivots.shape[:-1], permutation_size))
    if mx.is_empty(pivots):
        return order

    def exchange(j: Array, order: Array) -> Array:
        other = mx.slice_at(pivots, j, -1)
        other = jnp.where(other < 0, other + permutation_size, other)
        # JAX indexes with the pivots: a read out of range is clamped, and a write is dropped.
        fetched = mx.masked_sum(order, places == jnp.clip(other, 0, permutation_size - 1), -1)
        moved = mx.slice_at(order, j, -1)
        return jnp.where(places == other, moved, jnp.where(places == j, fetched, order))

    return mx.loop(0, pivots.shape[-1], exchange, order)
