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


def _rotations(partner: Array, diagonal: Array, off_diagonal: Array) -> tuple[Rotations, Array]:
    """The rotations that diagonalise each pair's 2x2 block, and how far its diagonal moves.

    `diagonal` is a column of the entries `[i, i]`, and `off_diagonal` of `[i, partner[i]]`.
    """
    place = mx.arange(partner.shape[0])
    other = _rows(diagonal, partner)
    # Averaging makes the two rows of a pair agree on one rotation to the last bit.
    off_diagonal = (off_diagonal + jnp.conj(_rows(off_diagonal, partner))) / 2
    idle = (place == partner)[:, None] | _negligible(off_diagonal, diagonal, other, 0.5)
    off_diagonal = jnp.where(idle, 0, off_diagonal)
    gap = (diagonal - other) / 2
    reach = mx.safe_divisor(abs(gap) + jnp.hypot(gap, abs(off_diagonal)))
    rises = (gap > 0) | ((gap == 0) & (place < partner)[:, None])
    tangent = mx.divide(off_diagonal, jnp.where(rises, reach, -reach))
    secant = jnp.sqrt(1 + mx.abs2(tangent))
    versine = mx.abs2(tangent) / (secant * (1 + secant))
    moved = (tangent * jnp.conj(off_diagonal)).real
    return Rotations(partner, versine, mx.divide(tangent, secant)), moved


def _negligible(off_diagonal: Array, diagonal: Array, other: Array, ulps: float) -> Array:
    """Whether an entry is tiny beside its own pair's diagonal, which keeps small eigenvalues."""
    limits = jnp.finfo(diagonal.dtype)
    # Below this a diagonal entry may have lost its digits to underflow.
    least = limits.tiny / limits.eps**2
    scale = jnp.sqrt(jnp.maximum(abs(diagonal), least)) * jnp.sqrt(jnp.maximum(abs(other), least))
    return abs(off_diagonal) <= ulps * limits.eps * scale


def _is_diagonal(a: Array, ulps: float) -> Array:
    rows, columns = mx.indices(a)
    diagonal = mx.diagonal(a).real[..., None]
    return jnp.all((rows == columns) | _negligible(a, diagonal, diagonal.mT, ulps), (-2, -1))


def _sweep_until(
    converged: Callable[[mx.State], Array],
    rotate: Callable[[Array, mx.State], mx.State],
    n: mx.Dim,
    state: mx.State,
) -> mx.State:
    """Sweep until convergence. Round `r` pairs the rows whose numbers sum to `r` modulo n."""

    def one_round(r: Array, state: mx.State) -> mx.State:
        partner = r - mx.arange(n)
        return rotate(jnp.where(partner < 0, partner + n, partner), state)

    return lax.while_loop(
        lambda carry: (carry[0] < MOST_SWEEPS) & ~jnp.all(converged(carry[1])),
        lambda carry: (carry[0] + 1, mx.loop(0, n, one_round, carry[1])),
        (jnp.int32(0), state),
    )[1]


def _ascending(values: Array) -> tuple[Array, Array]:
    places = lax.broadcasted_iota(jnp.int32, values.shape, values.ndim - 1)
    return lax.sort_key_val(values, places)


def _leading_phases(vectors: Array) -> Array:
    """For each column, the unit factor that gives it the sign of this module's convention."""
    rows, _ = mx.indices(vectors)
    sizes = abs(vectors)
    large = sizes >= 0.99 * jnp.max(sizes, -2, keepdims=True)
    first = mx.argmax(large.astype(sizes.dtype), -2)
    return jnp.conj(mx.phase(mx.masked_sum(vectors, rows == first, -2)))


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
    """The two-sided Jacobi method. Eigenvalues always ascend, as they do on JAX's CPU backend."""
    if mx.is_empty(x):
        values = jnp.zeros(x.shape[:-1], x.real.dtype)
        return [_subset(x, subset_by_index), _subset(values, subset_by_index)]
    n = x.shape[-1]
    rows, columns = mx.indices(x)
    a, finite = mx.zero_if_not_finite(mx.hermitian_from_lower(x if lower else mx.adjoint(x)))
    scale = mx.power_of_two_scale(a)
    a = mx.divide(a, scale)

    # The diagonal is kept apart: updating it by differences rounds far less than rotating it.
    def rotate(partner: Array, state: list[Array]) -> list[Array]:
        diagonal, rest, basis = state
        paired = columns == partner[:, None]
        rotation, moved = _rotations(partner, diagonal, mx.masked_sum(rest, paired, -1))
        rest = rotation(mx.adjoint(rotation(jnp.where(paired, 0, rest))))
        return [diagonal + moved, rest, rotation(basis)]

    def converged(state: list[Array]) -> Array:
        diagonal, rest, _ = state
        return jnp.all(_negligible(rest, diagonal, diagonal.mT, 1), (-2, -1))

    start = [
        mx.diagonal(a).real[..., None],
        jnp.where(rows == columns, 0, a),
        mx.identity(x.shape[:-2], n, n, x.dtype),
    ]
    diagonal, rest, basis = _sweep_until(converged, rotate, n, start)
    values, order = _ascending((diagonal * scale)[..., 0])
    vectors = mx.adjoint(mx.take_along(basis, order[..., None], -2))
    vectors *= _leading_phases(vectors)
    ok = finite & jnp.all(
        abs(rest) <= 4 * jnp.finfo(x.dtype).eps * jnp.max(abs(diagonal), -2, keepdims=True),
        (-2, -1),
    )
    return [mx.nan_unless(ok, _subset(y, subset_by_index)) for y in (vectors, values)]


def _orthogonalise_rows(r: Array, others: list[Array]) -> list[Array]:
    """Rotate the rows of `r` until they are orthogonal, and those of `others` with them."""

    def rotate(partner: Array, state: list[Array]) -> list[Array]:
        r = state[0]
        diagonal = jnp.sum(mx.abs2(r), -1, keepdims=True)
        off_diagonal = jnp.sum(r * jnp.conj(_rows(r, partner)), -1, keepdims=True)
        rotation, _ = _rotations(partner, diagonal, off_diagonal)
        return [rotation(a) for a in state]

    def converged(state: list[Array]) -> Array:
        # The inner products are themselves rounded, so they never fall much lower than this.
        return _is_diagonal(mx.matmul(state[0], mx.adjoint(state[0])), 8)

    return _sweep_until(converged, rotate, r.shape[-2], [r, *others])


@decomposition("svd")
def svd(
    x: Array,
    *,
    full_matrices: bool,
    compute_uv: bool,
    subset_by_index: tuple[int, int] | None,
    algorithm: object = None,
) -> list[Array]:
    """The one-sided Jacobi method, on the R of a pivoted QR factorisation.

    With `x P = Q R` and rotations `J` that make `J R = S W*`: `U = Q J*` and `V = P W`. The QR
    shrinks a tall matrix and saves sweeps. The same steps serve a wide one, so it need not be known
    which of two dynamic dimensions is the larger.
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

    a, finite = mx.zero_if_not_finite(x)
    scale = mx.power_of_two_scale(a)
    packed, column_order, taus = householder.pivoted_reflectors(mx.divide(a, scale))
    r, *rotations = _orthogonalise_rows(
        householder.upper_factor(packed, k),
        [mx.identity(batch, k, k, x.dtype)] if compute_uv else [],
    )
    negated, order = _ascending(-mx.norm(r, -1)[..., 0])
    values = mx.nan_unless(finite, _subset(-negated * scale[..., 0], bounds))
    if not compute_uv:
        return [values]

    r, rotation = (mx.take_along(y, order[..., None], -2) for y in (r, rotations[0]))
    v = _orthonormal_columns(mx.adjoint(r), v_width)
    v = mx.take_along(v, _ascending(column_order)[1][..., None], -2)
    phases = _leading_phases(v)
    q = householder.expand_reflectors(packed, taus, u_width)
    rotation *= mx.adjoint(mx.leading(phases, k, -1))
    u = mx.matmul(mx.leading(q, k, -1), mx.adjoint(rotation))
    if full_matrices:
        widths = [(0, 0, 0)] * (x.ndim - 1) + [(0, m - k, 0)]
        u = jnp.where(mx.arange(m) < k, lax.pad(u, jnp.zeros((), u.dtype), widths), q)
    u, vh = _subset(u, bounds), _subset(mx.adjoint(v * phases), bounds, -2)
    return [values, mx.nan_unless(finite, u), mx.nan_unless(finite, vh)]


def _orthonormal_columns(a: Array, width: mx.Dim) -> Array:
    """Normalise orthogonal columns, and complete them to `width` orthonormal ones."""
    packed, taus = householder.geqrf(a)
    q = householder.expand_reflectors(packed, taus, width)
    flipped = mx.leading(mx.diagonal(packed).real, width, -1) < 0
    return jnp.where(flipped[..., None, :], -q, q)
