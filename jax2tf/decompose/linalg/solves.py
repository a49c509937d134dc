"""Triangular, tridiagonal and sparse systems of equations."""

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# A dense matrix of this order takes 1 GiB in float32.
LARGEST_SPARSE_SYSTEM = 16384

Row = list[Array]


@decomposition("triangular_solve")
def triangular_solve(
    a: Array,
    b: Array,
    *,
    left_side: bool,
    lower: bool,
    transpose_a: bool,
    conjugate_a: bool,
    unit_diagonal: bool,
) -> Array:
    """Forward or back substitution, one row per step."""
    if mx.is_empty(b):
        return b
    dtype = b.dtype
    if dtype.itemsize < 4:
        a, b = a.astype(jnp.float32), b.astype(jnp.float32)
    if conjugate_a:
        a = jnp.conj(a)
    # X A = B is the transpose of A' X' = B'.
    if transpose_a == left_side:
        a, lower = a.mT, not lower
    rows, _ = mx.indices(a)
    n = a.shape[-1]

    def substitute(step: Array, x: Array) -> Array:
        j = step if lower else n - 1 - step
        column, solved = mx.slice_at(a, j, -1), mx.slice_at(x, j, -2)
        if not unit_diagonal:
            solved = mx.divide(solved, mx.slice_at(column, j, -2))
        pending = rows > j if lower else rows < j
        return jnp.where(pending, x - column * solved, jnp.where(rows == j, solved, x))

    x = mx.loop(0, n, substitute, b if left_side else b.mT)
    return (x if left_side else x.mT).astype(dtype)


@decomposition("tridiagonal_solve")
def tridiagonal_solve(
    dl: Array, d: Array, du: Array, b: Array, *, perturb_singular: bool = False
) -> Array:
    """Gaussian elimination with partial pivoting, which gives the upper factor a third diagonal."""
    if mx.is_empty(b):
        return b
    du = jnp.where(mx.arange(du.shape[-1]) < du.shape[-1] - 1, du, 0)
    dl, d, du, b = (jnp.moveaxis(x, -2, 0) for x in (dl[..., None], d[..., None], du[..., None], b))

    def eliminate(current: Row, following: Row) -> tuple[Row, Row]:
        current = [current[0], current[1], jnp.zeros_like(current[0]), current[2]]
        exchange = mx.abs1(following[0]) > mx.abs1(current[0])
        kept = [jnp.where(exchange, y, x) for x, y in zip(current, following)]
        other = [jnp.where(exchange, x, y) for x, y in zip(current, following)]
        multiplier = mx.divide(other[0], mx.safe_divisor(kept[0]))
        return [y - multiplier * x for x, y in zip(kept[1:], other[1:])], kept

    # The last row is followed by a row of zeros, which never wins the pivot.
    following = [mx.shifted(x, -1, 0) for x in (dl, d, du, b)]
    _, upper = lax.scan(eliminate, [d[0], du[0], b[0]], following)
    pivots, first, second, rhs = upper
    if perturb_singular:
        pivots = _perturb_small_pivots(pivots, first, second)

    def substitute(known: Row, row: Row) -> tuple[Row, Array]:
        x = mx.divide(row[3] - row[1] * known[0] - row[2] * known[1], row[0])
        return [x, known[0]], x

    zeros = jnp.zeros_like(b[0])
    _, x = lax.scan(substitute, [zeros, zeros], [pivots, first, second, rhs], reverse=True)
    return mx.nan_unless(jnp.all(pivots != 0, (0, -1)), jnp.moveaxis(x, 0, -2))


def _perturb_small_pivots(pivots: Array, first: Array, second: Array) -> Array:
    """Raise the pivots that are lost in the rounding of the factor's largest entry."""
    limits = jnp.finfo(pivots.dtype)
    largest = jnp.max(jnp.maximum(abs(pivots), jnp.maximum(abs(first), abs(second))), 0)
    least = jnp.maximum(limits.eps * largest, limits.tiny)
    return jnp.where(abs(pivots) < least, least * mx.phase(pivots), pivots)


@decomposition("spsolve")
def spsolve(
    data: Array, indices: Array, indptr: Array, b: Array, *, tol: float, reorder: int
) -> Array:
    """A dense LU solve. `tol` and `reorder` tune the GPU's solver, and the CPU's ignores them."""
    (n,) = b.shape
    if isinstance(n, int) and n > LARGEST_SPARSE_SYSTEM:
        raise NotImplementedError(
            f"spsolve is converted to a dense solve, and {n} unknowns are too many for that; "
            "use an iterative solver such as jax.scipy.sparse.linalg.cg or gmres"
        )
    if mx.is_empty(b):
        return b
    row_starts = jnp.zeros(data.shape[0] + 1, jnp.int32).at[indptr[1:]].add(1)
    rows = mx.leading(jnp.cumsum(row_starts), data.shape[0], -1)
    dense = jnp.zeros((n, n), data.dtype).at[rows, indices].add(data, mode="drop")
    factors, _, order = lax.linalg.lu(dense)
    x = b[order][:, None]
    x = lax.linalg.triangular_solve(factors, x, left_side=True, lower=True, unit_diagonal=True)
    x = lax.linalg.triangular_solve(factors, x, left_side=True, lower=False)
    return mx.nan_unless(jnp.all(mx.diagonal(factors) != 0), x[:, 0])
