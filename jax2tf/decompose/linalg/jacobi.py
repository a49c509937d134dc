"""`eigh` and `svd` by Jacobi rotations, of which each round applies up to n / 2 at once.

Signs: in each eigenvector and each right singular vector, the first entry that comes within 1% of
the largest in size is real and positive. The margin keeps rounding from deciding between equals.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax
from jax.core import min_dim

from jax2tf.decompose.linalg import householder
from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# Convergence is quadratic, and takes about ten sweeps.
MOST_SWEEPS = 60


class Rotations(NamedTuple):
    """Row `i` becomes `(1 - versine[i]) * row[i] + sine[i] * row[partner[i]]`."""

    partner: Array
    versine: Array
    sine: Array

    def __call__(self, a: Array) -> Array:
        # A cosine would round to one for small angles, and the rows would slowly grow.
        return a + (self.sine * _rows(a, self.partner) - self.versine * a)


def _rows(a: Array, order: Array) -> Array:
    return jnp.take(a, order, axis=-2, mode="clip")


def _rotations(partner: Array, own: Array, coupling: Array) -> tuple[Rotations, Array]:
    """Diagonalise each pair's Hermitian 2x2 block; also say how far its diagonal entries move.

    `own` is a column of the diagonal entries, and `coupling` of the entries `[i, partner[i]]`.
    """
    place = mx.positions(partner.shape[0])
    other = _rows(own, partner)
    # Averaging makes the two rows of a pair agree on one rotation to the last bit.
    coupling = (coupling + jnp.conj(_rows(coupling, partner))) / 2
    idle = (place == partner)[:, None] | _negligible(coupling, own, other, 0.5)
    coupling = jnp.where(idle, 0, coupling)
    gap = (own - other) / 2
    reach = mx.nonzero(abs(gap) + jnp.hypot(gap, abs(coupling)))
    rises = (gap > 0) | ((gap == 0) & (place < partner)[:, None])
    tangent = mx.divide(coupling, jnp.where(rises, reach, -reach))
    secant = jnp.sqrt(1 + mx.squared(tangent))
    versine = mx.squared(tangent) / (secant * (1 + secant))
    moved = (tangent * jnp.conj(coupling)).real
    return Rotations(partner, versine, mx.divide(tangent, secant)), moved


def _negligible(coupling: Array, own: Array, other: Array, ulps: float) -> Array:
    """Compares with the pair's own diagonal, so that small eigenvalues stay accurate."""
    limits = jnp.finfo(own.dtype)
    # Below this a diagonal entry may have lost its digits to underflow.
    least = limits.tiny / limits.eps**2
    scale = jnp.sqrt(jnp.maximum(abs(own), least)) * jnp.sqrt(jnp.maximum(abs(other), least))
    return abs(coupling) <= ulps * limits.eps * scale


def _is_diagonal(a: Array, ulps: float) -> Array:
    rows, columns = mx.grid(a)
    own = mx.diagonal(a).real[..., None]
    return jnp.all((rows == columns) | _negligible(a, own, own.mT, ulps), (-2, -1))


def _sweep_until(
    converged: Callable[[mx.State], Array],
    rotate: Callable[[Array, mx.State], mx.State],
    n: mx.Dim,
    state: mx.State,
) -> mx.State:
    """Round `r` pairs the rows whose numbers add up to `r` modulo n; n rounds meet every pair."""

    def play_round(r: Array, state: mx.State) -> mx.State:
        partner = r - mx.positions(n)
        return rotate(jnp.where(partner < 0, partner + n, partner), state)

    return lax.while_loop(
        lambda carry: (carry[0] < MOST_SWEEPS) & ~jnp.all(converged(carry[1])),
        lambda carry: (carry[0] + 1, mx.loop(0, n, play_round, carry[1])),
        (jnp.int32(0), state),
    )[1]


def _ascending(values: Array) -> tuple[Array, Array]:
    places = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return lax.sort_key_val(values, places)


def _leading_phases(vectors: Array) -> Array:
    """For each column, the unit factor that gives it the sign of this module's convention."""
    rows, _ = mx.grid(vectors)
    sizes = abs(vectors)
    large = sizes >= 0.99 * jnp.max(sizes, -2, keepdims=True)
    first = mx.first_largest(large.astype(sizes.dtype), -2)
    return jnp.conj(mx.phase(mx.pick(vectors, rows == first, -2)))


def _subset(a: Array, bounds: tuple[int, int] | None, axis: int = -1) -> Array:
    return a if bounds is None else lax.slice_in_dim(a, *bounds, axis=a.ndim + axis)


@decomposition("eigh")
def eigh(
    x: Array,
    *,
    lower: bool,
    sort_eigenvalues: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Array]:
    """Eigenvalues always ascend, as they do on JAX's CPU backend."""
    if mx.is_empty(x):
        values = jnp.zeros(x.shape[:-1], x.real.dtype)
        return [_subset(x, subset_by_index), _subset(values, subset_by_index)]
    n = x.shape[-1]
    rows, columns = mx.grid(x)
    a, finite = mx.finite_part(mx.hermitian_from_lower(x if lower else mx.adjoint(x)))
    scale = mx.magnitude(a)
    a = mx.divide(a, scale)

    # The diagonal is kept apart: updating it by differences rounds far less than rotating it.
    def rotate(partner: Array, state: list[Array]) -> list[Array]:
        own, rest, basis = state
        paired = columns == partner[:, None]
        rotation, moved = _rotations(partner, own, mx.pick(rest, paired, -1))
        rest = rotation(mx.adjoint(rotation(jnp.where(paired, 0, rest))))
        return [own + moved, rest, rotation(basis)]

    def converged(state: list[Array]) -> Array:
        own, rest, _ = state
        return jnp.all(_negligible(rest, own, own.mT, 1), (-2, -1))

    start = [
        mx.diagonal(a).real[..., None],
        jnp.where(rows == columns, 0, a),
        mx.identity(x.shape[:-2], n, n, x.dtype),
    ]
    own, rest, basis = _sweep_until(converged, rotate, n, start)
    values, order = _ascending((own * scale)[..., 0])
    vectors = mx.adjoint(mx.reorder(basis, order[..., None], -2))
    vectors *= _leading_phases(vectors)
    ok = finite & jnp.all(
        abs(rest) <= 4 * jnp.finfo(x.dtype).eps * jnp.max(abs(own), -2, keepdims=True), (-2, -1)
    )
    return [mx.nan_unless(ok, _subset(y, subset_by_index)) for y in (vectors, values)]


def _orthogonalise_rows(r: Array, passengers: list[Array]) -> list[Array]:
    """Rotate the rows of `r` until they are orthogonal, and those of `passengers` with them."""

    def rotate(partner: Array, state: list[Array]) -> list[Array]:
        r = state[0]
        own = jnp.sum(mx.squared(r), -1, keepdims=True)
        coupling = jnp.sum(r * jnp.conj(_rows(r, partner)), -1, keepdims=True)
        rotation, _ = _rotations(partner, own, coupling)
        return [rotation(a) for a in state]

    def converged(state: list[Array]) -> Array:
        # The inner products are themselves rounded, so they never fall much lower than this.
        return _is_diagonal(mx.matmul(state[0], mx.adjoint(state[0])), 8)

    return _sweep_until(converged, rotate, r.shape[-2], [r, *passengers])


@decomposition("svd")
def svd(
    x: Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Array]:
    """With `x P = Q R` and rotations `J` that make `J R = S W*`: `U = Q J*` and `V = P W`.

    The pivoted QR shrinks a tall matrix and saves sweeps. The same steps serve a wide one, so it
    need not be known which of two symbolic sizes is the larger.
    """
    batch, (m, n) = x.shape[:-2], x.shape[-2:]
    k = min_dim(m, n)
    u_width, v_width = (m, n) if full_matrices else (k, k)
    bounds = None if subset_by_index in (None, (0, k)) else subset_by_index
    if mx.is_empty(x):
        values = _subset(jnp.zeros((*batch, k), x.real.dtype), bounds)
        u = _subset(mx.identity(batch, m, u_width, x.dtype), bounds)
        vh = _subset(mx.identity(batch, v_width, n, x.dtype), bounds, -2)
        return [values, u, vh] if compute_uv else [values]

    a, finite = mx.finite_part(x)
    scale = mx.magnitude(a)
    packed, column_order, taus = householder.pivoted_reflectors(mx.divide(a, scale))
    r, *turns = _orthogonalise_rows(
        householder.upper_factor(packed, k),
        [mx.identity(batch, k, k, x.dtype)] if compute_uv else [],
    )
    negated, order = _ascending(-mx.norm(r, -1)[..., 0])
    values = mx.nan_unless(finite, _subset(-negated * scale[..., 0], bounds))
    if not compute_uv:
        return [values]

    r, turn = (mx.reorder(y, order[..., None], -2) for y in (r, turns[0]))
    v = _orthonormal_columns(mx.adjoint(r), v_width)
    v = mx.reorder(v, _ascending(column_order)[1][..., None], -2)
    phases = _leading_phases(v)
    q = householder.expand_reflectors(packed, taus, u_width)
    turn *= mx.adjoint(mx.leading(phases, k, -1))
    u = mx.matmul(mx.leading(q, k, -1), mx.adjoint(turn))
    if full_matrices:
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, m - k, 0)]
        u = jnp.where(mx.positions(m) < k, lax.pad(u, jnp.zeros((), u.dtype), widths), q)
    u, vh = _subset(u, bounds), _subset(mx.adjoint(v * phases), bounds, -2)
    return [values, mx.nan_unless(finite, u), mx.nan_unless(finite, vh)]


def _orthonormal_columns(a: Array, width: mx.Dim) -> Array:
    """Normalise orthogonal columns, and invent the missing ones: zero, or beyond the last."""
    packed, taus = householder.geqrf(a)
    q = householder.expand_reflectors(packed, taus, width)
    flipped = mx.leading(mx.diagonal(packed).real, width, -1) < 0
    return jnp.where(flipped[..., None, :], -q, q)
