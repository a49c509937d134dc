"""Factorisations by Householder reflectors `I - tau v v*`, stored as LAPACK stores them."""

import jax.numpy as jnp
from jax import Array
from jax.core import min_dim

from jax2tf.decompose.approximation import flip_sign
from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def reflector(column: Array, head: Array | int) -> tuple[Array, Array, Array]:
    """`v`, `tau` and `beta` of the reflector whose adjoint clears `column` below row `head`.

    `beta` is what that leaves in row `head`. It is real, with the sign opposite to the entry's.
    """
    rows, _ = mx.indices(column)
    column = jnp.where(rows >= head, column, 0)
    alpha = mx.slice_at(column, jnp.asarray(head, jnp.int32), -2)
    beta = -flip_sign(mx.norm(column, -2), alpha.real)
    clear = jnp.all((rows == head) | (column == 0), -2, keepdims=True)
    if mx.is_complex(column):
        clear &= alpha.imag == 0
    divisor = mx.safe_divisor(beta)
    tau = 1 - mx.divide(alpha, divisor)
    tail = jnp.where(clear | (rows < head), 0, -mx.divide(column, divisor) / tau)
    return jnp.where(rows == head, 1, tail), jnp.where(clear, 0, tau), jnp.where(clear, alpha, beta)


def reflect_rows(a: Array, v: Array, tau: Array) -> Array:
    return a - (tau * v) * mx.matmul(mx.adjoint(v), a)


def reflect_columns(a: Array, v: Array, tau: Array) -> Array:
    return a - mx.matmul(a, v) * (tau * mx.adjoint(v))


def _clear_column(a: Array, j: Array, head: Array) -> tuple[Array, Array, Array]:
    """Reflect the columns after `j`, and store the reflector in the entries that it clears."""
    rows, columns = mx.indices(a)
    v, tau, beta = reflector(mx.slice_at(a, j, -1), head)
    changed = jnp.where(
        columns == j, jnp.where(rows == head, beta, v), reflect_rows(a, v, jnp.conj(tau))
    )
    return jnp.where((rows >= head) & (columns >= j), changed, a), v, tau


def _stored_reflector(a: Array, taus: Array, j: Array, offset: int = 0) -> tuple[Array, Array]:
    rows, _ = mx.indices(a)
    head = j + offset
    v = jnp.where(rows > head, mx.slice_at(a, j, -1), (rows == head).astype(a.dtype))
    return v, mx.slice_at(taus, j, -1)[..., None]


def _zero_taus(a: Array) -> Array:
    return jnp.zeros((*a.shape[:-2], min_dim(*a.shape[-2:])), a.dtype)


def expand_reflectors(a: Array, taus: Array, width: mx.Dim, offset: int = 0) -> Array:
    """The first `width` columns of the product of reflectors that start `offset` rows down."""
    q = mx.identity(a.shape[:-2], a.shape[-2], width, a.dtype)
    if mx.is_empty(taus):
        return q
    count = taus.shape[-1]

    def apply(step: Array, q: Array) -> Array:
        return reflect_rows(q, *_stored_reflector(a, taus, count - 1 - step, offset))

    return mx.loop(0, count, apply, q)


@decomposition("geqrf")
def geqrf(a: Array) -> list[Array]:
    taus = _zero_taus(a)
    if mx.is_empty(a):
        return [a, taus]

    def step(j: Array, state: list[Array]) -> list[Array]:
        a, _, tau = _clear_column(state[0], j, j)
        return [a, jnp.where(mx.arange(taus.shape[-1]) == j, tau[..., 0], state[1])]

    return mx.loop(0, taus.shape[-1], step, [a, taus])


@decomposition("geqp3")
def geqp3(a: Array, jpvt: Array, *, use_magma: bool | None = None) -> list[Array]:
    """QR with column pivoting. Columns with a nonzero `jpvt` go first; the order counts from 1."""
    taus = _zero_taus(a)
    order = jnp.broadcast_to(mx.arange(a.shape[-1]) + 1, jpvt.shape).astype(jpvt.dtype)
    if mx.is_empty(a):
        return [a, order, taus]
    rows, columns = mx.indices(a)

    def step(j: Array, state: list[Array]) -> list[Array]:
        a, order, taus = state
        lengths = mx.norm(jnp.where(rows >= j, a, 0), -2)
        priority = jnp.where((order < 0) | jnp.isnan(lengths), jnp.inf, lengths)
        best = mx.argmax(jnp.where(columns >= j, priority, -1), -1)
        a, order = (mx.swap(x, columns == j, columns == best, -1) for x in (a, order))
        a, _, tau = _clear_column(a, j, j)
        return [a, order, jnp.where(mx.arange(taus.shape[-1]) == j, tau[..., 0], taus)]

    # The sign carries the request to go first along with the column.
    marked = jnp.where(jpvt != 0, -order, order)[..., None, :]
    a, order, taus = mx.loop(0, taus.shape[-1], step, [a, marked, taus])
    return [a, abs(order[..., 0, :]), taus]


@decomposition("householder_product")
def householder_product(a: Array, taus: Array) -> Array:
    return expand_reflectors(a, taus, a.shape[-1])


@decomposition("ormqr")
def ormqr(a: Array, taus: Array, c: Array, *, left: bool, transpose: bool) -> Array:
    """Multiply `c` by the Q of a QR factorisation, or by its adjoint."""
    if mx.is_empty(taus) or mx.is_empty(c):
        return c
    count = taus.shape[-1]
    taus = jnp.conj(taus) if transpose else taus
    reflect = reflect_rows if left else reflect_columns

    def apply(step: Array, c: Array) -> Array:
        j = step if left == transpose else count - 1 - step
        return reflect(c, *_stored_reflector(a, taus, j))

    return mx.loop(0, count, apply, c)


def pivoted_reflectors(a: Array) -> tuple[Array, Array, Array]:
    """`geqp3` with no column fixed, and the order counted from 0."""
    packed, order, taus = geqp3(a, jnp.zeros((*a.shape[:-2], a.shape[-1]), jnp.int32))
    return packed, order - 1, taus


def upper_factor(packed: Array, height: mx.Dim) -> Array:
    r = mx.leading(packed, height, -2)
    rows, columns = mx.indices(r)
    return jnp.where(rows <= columns, r, 0)


@decomposition("qr")
def qr(
    a: Array, *, pivoting: bool, full_matrices: bool, use_magma: bool | None = None
) -> list[Array]:
    inner = a.shape[-2] if full_matrices else min_dim(*a.shape[-2:])
    if not pivoting:
        packed, taus = geqrf(a)
        return [expand_reflectors(packed, taus, inner), upper_factor(packed, inner)]
    packed, order, taus = pivoted_reflectors(a)
    if mx.is_empty(a):
        order = jnp.zeros_like(order)  # What JAX returns, though it is no permutation.
    return [expand_reflectors(packed, taus, inner), upper_factor(packed, inner), order]


def hessenberg_reflectors(a: Array) -> list[Array]:
    """The Hessenberg reduction, with a last tau of zero so that no size can be empty."""
    _, columns = mx.indices(a)

    def step(j: Array, state: list[Array]) -> list[Array]:
        a, v, tau = _clear_column(state[0], j, j + 1)
        a = jnp.where(columns > j, reflect_columns(a, v, tau), a)
        return [a, jnp.where(columns[0] == j, tau[..., 0], state[1])]

    return mx.loop(0, a.shape[-1] - 1, step, [a, _zero_taus(a)])


@decomposition("hessenberg")
def hessenberg(a: Array) -> list[Array]:
    packed, taus = hessenberg_reflectors(a)
    return [packed, mx.leading(taus, a.shape[-1] - 1, -1)]


@decomposition("tridiagonal")
def tridiagonal(a: Array, *, lower: bool) -> list[Array]:
    if not lower:
        packed, *vectors = tridiagonal(jnp.flip(a, (-2, -1)), lower=True)
        return [jnp.flip(packed, (-2, -1)), *(jnp.flip(x, -1) for x in vectors)]
    rows, columns = mx.indices(a)
    packed, taus = hessenberg(mx.hermitian_from_lower(a))
    packed = jnp.where(rows > columns, packed, jnp.where(rows == columns, packed.real, a))
    below = mx.leading(mx.diagonal(packed.mT, 1), a.shape[-1] - 1, -1)
    return [packed, mx.diagonal(packed).real, below.real, taus]
