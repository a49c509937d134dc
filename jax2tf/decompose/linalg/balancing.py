"""Exact similarity transforms that make the eigenvalues of a general matrix easier to find."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.decompose.linalg import matrices as mx

MOST_SCALING_PASSES = 32


class Permuted(NamedTuple):
    """`matrix` is triangular outside rows and columns `low..high`; row i was row `order[i]`."""

    matrix: Array
    order: Array
    low: Array
    high: Array

    def restore_rows(self, vectors: Array) -> Array:
        places = lax.broadcasted_iota(jnp.int32, self.order.shape, self.order.ndim - 2)
        return mx.take_along(vectors, lax.sort_key_val(self.order, places, -2)[1], -2)


def isolate_eigenvalues(a: Array) -> Permuted:
    """Move rows with nothing off the diagonal to the end, and such columns to the front.

    Their eigenvalues are then read off exactly, even where they are defective.
    """
    rows, columns = mx.indices(a)
    n = a.shape[-1]

    def move_one(carry: tuple[Array, Permuted]) -> tuple[Array, Permuted]:
        a, order, low, high = carry[1]
        inside = (low <= rows) & (rows <= high)
        links = (a != 0) & (rows != columns) & inside & inside.mT
        lone_rows = inside & ~jnp.any(links, -1, keepdims=True)
        lone_columns = inside.mT & ~jnp.any(links, -2, keepdims=True)
        row = jnp.max(jnp.where(lone_rows, rows, -1), -2, keepdims=True)
        column = jnp.min(jnp.where(lone_columns, columns, n), -1, keepdims=True)
        down = row >= 0
        up = ~down & (column < n)
        source = jnp.where(down, row, jnp.where(up, column, low))
        target = jnp.where(down, high, low)
        a, order = (mx.swap(x, rows == source, rows == target, -2) for x in (a, order))
        a = mx.swap(a, columns == source, columns == target, -1)
        moved = Permuted(a, order, jnp.where(up, low + 1, low), jnp.where(down, high - 1, high))
        return jnp.any(down | up), moved

    low = jnp.zeros((*a.shape[:-2], 1, 1), jnp.int32)
    start = Permuted(a, low + rows, low, low + (n - 1))
    return lax.while_loop(lambda carry: carry[0], move_one, (jnp.asarray(True), start))[1]


def equalise_norms(permuted: Permuted) -> tuple[Array, Array]:
    """`inv(D) A D` and the diagonal of `D`: powers of two that equalise row and column norms."""
    a, _, low, high = permuted
    rows, columns = mx.indices(a)
    inside = (low <= rows) & (rows <= high)
    widest = jnp.finfo(a.dtype).maxexp // 2

    def scale_one(i: Array, state: list[Array]) -> list[Array]:
        a, scales, changed = state
        column = mx.norm(jnp.where(inside, mx.slice_at(a, i, -1), 0), -2)
        row = mx.norm(jnp.where(inside.mT, mx.slice_at(a, i, -2), 0), -1)
        exponent = jnp.ceil(
            (jnp.log2(mx.safe_divisor(row)) - jnp.log2(mx.safe_divisor(column)) - 1) / 2
        )
        so_far = jnp.round(jnp.log2(mx.slice_at(scales, i, -2)))
        factor = 2.0 ** jnp.clip(exponent, -widest - so_far, widest - so_far)
        helps = (low <= i) & (i <= high) & (row > 0) & (column > 0)
        helps &= column * factor + row / factor < 0.95 * (column + row)
        factors = jnp.where(helps & (rows == i), factor, 1)
        return [a * (factors.mT / factors), scales * factors, changed | jnp.any(helps)]

    def scale_all(carry: list[Array]) -> list[Array]:
        a, scales, _, passes = carry
        state = mx.loop(0, columns.shape[-1], scale_one, [a, scales, jnp.asarray(False)])
        return [*state, passes + 1]

    start = [a, jnp.ones(inside.shape, a.real.dtype), jnp.asarray(True), jnp.int32(0)]
    a, scales, _, _ = lax.while_loop(
        lambda carry: carry[2] & (carry[3] < MOST_SCALING_PASSES), scale_all, start
    )
    return a, scales
