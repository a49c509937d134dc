"""The Schur form, by shifted QR steps on the Hessenberg form.

Shifts are chosen as LAPACK chooses them for small matrices, so the eigenvalues mostly come in the
same order. Real matrices take double steps and stay real, with 2x2 blocks for conjugate pairs.
"""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.decompose.linalg import balancing, householder
from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# A block that has not split after this many steps gets an exceptional shift, to break a cycle.
_STALLED = 10
MOST_STEPS_WITHOUT_SPLIT = 300


class QrState(NamedTuple):
    """The QR iteration's state. Each matrix works on its block `low..high`, until `high` is 0."""

    h: Array
    z: Array
    low: Array
    high: Array
    steps: Array


def blocks(t: Array) -> tuple[Array, Array, Array, Array]:
    """For each i, the entries of the 2x2 block that starts at `[i, i]`, row by row."""
    on = mx.diagonal(t)
    return on, mx.diagonal(t, 1), mx.shifted(mx.diagonal(t, -1), -1), mx.shifted(on, -1)


def _at(band: Array, row: Array) -> Array:
    return mx.masked_sum(band, mx.arange(band.shape[-1]) == row, -1)


def _deflate(h: Array, z: Array, previous_high: Array, steps: Array) -> QrState:
    """Zero the negligible subdiagonal entries, and find the block to work on next."""
    limits = jnp.finfo(h.dtype)
    rows, columns = mx.indices(h)
    # Entry i belongs to the block that ends in row i.
    a, b, c, d = (mx.shifted(entries, 1) for entries in blocks(h))
    below, nearby = abs(c), abs(a) + abs(d)
    nearby = jnp.where(nearby == 0, mx.shifted(below, 1) + mx.shifted(below, -1), nearby)
    # Ahues and Tisseur's test protects small eigenvalues. A block that stalls settles for less.
    harmless = below * abs(b) <= limits.eps * abs(d) * abs(a - d)
    negligible = (below <= limits.eps * nearby) & (harmless | (steps > _STALLED))
    negligible |= below <= jnp.where(steps > 4 * _STALLED, limits.eps, limits.tiny / limits.eps)
    h = jnp.where((rows == columns + 1) & negligible[..., None], 0, h)

    place = mx.arange(h.shape[-1])
    unfinished = ~negligible
    if not mx.is_complex(h):
        unfinished &= mx.shifted(unfinished, 1)
    high = jnp.max(jnp.where(unfinished, place, 0), -1, keepdims=True)
    low = jnp.max(jnp.where(negligible & (place <= high), place, 0), -1, keepdims=True)
    return QrState(h, z, low, high, jnp.where((high == previous_high) & (high > 0), steps + 1, 1))


def _wilkinson_shift(entries: tuple[Array, ...], high: Array, steps: Array) -> tuple[Array, Array]:
    """The eigenvalue of the block's last 2x2 that lies nearer to its last entry.

    For a real matrix the second result is the imaginary part, and otherwise zero.
    """
    a, b, c, d = (_at(entry, high - 1) for entry in entries)
    size = mx.safe_divisor(abs(a) + abs(b) + abs(c) + abs(d))
    half_gap = mx.divide(a - d, 2 * size)
    product = mx.divide(b, size) * mx.divide(c, size)
    discriminant = half_gap * half_gap + product
    if mx.is_complex(a):
        root, imaginary = jnp.sqrt(discriminant), jnp.zeros_like(size)
    else:
        root = jnp.sqrt(jnp.maximum(discriminant, 0))
        imaginary = size * jnp.sqrt(jnp.maximum(-discriminant, 0))
    root = jnp.where((jnp.conj(half_gap) * root).real < 0, -root, root)
    nearer = d - size * mx.divide(product, mx.safe_divisor(half_gap + root))
    shift = jnp.where(imaginary > 0, (a + d) / 2, nearer)

    stalled = lax.rem(steps, jnp.int32(_STALLED)) == 0
    offset = abs(c) + abs(_at(entries[2], high - 2))
    return jnp.where(stalled, d + 0.75 * offset, shift), jnp.where(
        stalled, 0.66 * offset, imaginary
    )


def _bulge(state: QrState) -> tuple[Array, Array]:
    """The row where a step starts, and from there down the first column of the shifted block.

    That is `H - s`, or for a real matrix `(H - s)(H - conj(s))`. Two small subdiagonal entries in
    a row would swallow the bulge, so the step starts below the last such pair.
    """
    a, b, c, d = entries = blocks(state.h)
    shift, imaginary = _wilkinson_shift(entries, state.high, state.steps)
    if mx.is_complex(a):
        column = [a - shift, c]
    else:
        size = mx.safe_divisor(abs(a - shift) + imaginary + abs(c))
        top = c / size * b + (a - shift) * ((a - shift) / size) + imaginary * (imaginary / size)
        column = [top, c / size * ((a - shift) + (d - shift)), c / size * mx.shifted(c, -1)]

    spilled = mx.shifted(abs(c), 1) * sum(abs(entry) for entry in column[1:])
    nearby = mx.shifted(abs(a), 1) + abs(a) + abs(d)
    place = mx.arange(a.shape[-1])
    may_start = spilled < jnp.finfo(a.dtype).eps * abs(column[0]) * nearby
    may_start &= (place > state.low) & (place + (len(column) - 1) <= state.high)
    start = jnp.max(jnp.where(may_start, place, state.low), -1, keepdims=True)
    return start, jnp.stack([_at(entry, start) for entry in column], -2)


def _qr_step(state: QrState) -> QrState:
    """Make a bulge near the top of each block and chase it off the bottom."""
    low, first = _bulge(state)
    width = first.shape[-2]
    low, high = low[..., None], state.high[..., None]
    _, columns = mx.indices(state.h)
    is_top = mx.arange(width)[:, None] == 0

    def chase(k: Array, carry: list[Array]) -> list[Array]:
        h, z = carry
        strip = mx.slice_at(h, k, -2, width)
        active = (low <= k) & (k < high)
        bulge = jnp.where(k == low, first, mx.masked_sum(strip, columns == k - 1, -1))
        v, tau, beta = householder.reflector(jnp.where(active, bulge, 0), 0)
        strip = householder.reflect_rows(strip, v, jnp.conj(tau))
        cleared = jnp.where(is_top, jnp.where(k == low, strip, beta), 0)
        h = mx.update_at(h, jnp.where(active & (columns == k - 1), cleared, strip), k, -2)
        return [
            mx.update_at(
                x, householder.reflect_columns(mx.slice_at(x, k, -1, width), v, tau), k, -1
            )
            for x in (h, z)
        ]

    stop = jnp.max(high)
    start = jnp.min(jnp.where(high > 0, low, stop))
    h, z = mx.loop(start, stop, chase, [state.h, state.z])
    return _deflate(h, z, state.high, state.steps)


def block_rotation(first: Array, cos: Array, upper: Array, lower: Array) -> Array:
    """The identity, with `[[cos, upper], [lower, cos]]` at each row that `first` marks."""
    place = mx.arange(first.shape[-1])
    rows, columns = place[:, None], place[None, :]
    on = jnp.where(first, cos, jnp.where(mx.shifted(first, 1), mx.shifted(cos, 1), 1))
    g = jnp.where(rows == columns, on[..., None], 0)
    g = jnp.where((columns == rows + 1) & first[..., None], upper[..., None], g)
    return jnp.where((rows == columns + 1) & first[..., None, :], lower[..., None, :], g)


def _rotate_blocks(
    t: Array, z: Array, first: Array, cos: Array, sin: Array, exact: dict[tuple[int, int], Array]
) -> tuple[Array, Array]:
    """Rotate the marked blocks, then overwrite the entries whose values are known exactly."""
    rows, columns = mx.indices(t)
    g = block_rotation(first, cos, -sin, sin)
    t = mx.matmul(g.mT, mx.matmul(t, g))
    for (down, right), value in exact.items():
        marked = mx.shifted(first, down)[..., None]
        here = marked & (columns == rows + (right - down))
        t = jnp.where(here, mx.shifted(value, down)[..., None], t)
    return t, mx.matmul(z, g)


def _discriminant(a: Array, b: Array, c: Array, d: Array) -> tuple[Array, Array]:
    """`((a - d) / 2)**2 + b c` in units of the square of the second result."""
    half_gap = (a - d) / 2
    coupling = jnp.sqrt(abs(b)) * jnp.sqrt(abs(c))
    size = mx.safe_divisor(jnp.maximum(abs(half_gap), coupling))
    return (half_gap / size) ** 2 + jnp.sign(b) * jnp.sign(c) * (coupling / size) ** 2, size


def _standardise_blocks(t: Array, z: Array) -> tuple[Array, Array]:
    """Give 2x2 blocks with complex eigenvalues equal diagonal entries, and split the others."""
    a, b, c, d = blocks(t)
    discriminant, _ = _discriminant(a, b, c, d)
    paired = (c != 0) & (b != 0) & (a != d) & (discriminant < 4 * jnp.finfo(t.dtype).eps)
    length = mx.safe_divisor(jnp.hypot(b + c, a - d))
    cos = jnp.sqrt((1 + abs(b + c) / length) / 2)
    sin = jnp.where(b + c < 0, a - d, d - a) / (2 * length * cos)
    mean = (a + d) / 2
    t, z = _rotate_blocks(t, z, paired, cos, sin, {(0, 0): mean, (1, 1): mean})

    a, b, c, d = blocks(t)
    discriminant, size = _discriminant(a, b, c, d)
    root = size * jnp.sqrt(abs(discriminant))
    rise = jnp.where(b == 0, 0, (a - d) / 2 + jnp.where(a < d, -root, root))
    length = mx.safe_divisor(jnp.hypot(rise, c))
    exact = {
        (0, 0): d + rise,
        (1, 0): jnp.zeros_like(c),
        (1, 1): jnp.where(rise == 0, a, d - b / mx.safe_divisor(rise) * c),
    }
    return _rotate_blocks(t, z, (c != 0) & (discriminant >= 0), rise / length, c / length, exact)


def triangularise(a: Array, *, with_vectors: bool) -> tuple[Array, Array, Array]:
    """The Schur form `a = z t z*` of a finite `a` of size about 1: `t`, `z` and convergence.

    Without vectors `z` has a single row, of no meaning.
    """
    n = a.shape[-1]
    rows, columns = mx.indices(a)
    packed, taus = householder.hessenberg_reflectors(a)
    h = jnp.where(rows <= columns + 1, packed, 0)
    z = householder.expand_reflectors(packed, taus, n, 1) if with_vectors else h[..., :1, :]

    # A border of zeros lets the three-row window of a step overhang the last row.
    def bordered(x: Array) -> Array:
        return jnp.pad(x, [(0, 0)] * (x.ndim - 2) + [(0, 2), (0, 2)])

    def unfinished(state: QrState) -> Array:
        return jnp.any((state.high > 0) & (state.steps < MOST_STEPS_WITHOUT_SPLIT))

    zero = jnp.zeros((*a.shape[:-2], 1), jnp.int32)
    done = lax.while_loop(unfinished, _qr_step, _deflate(bordered(h), bordered(z), zero, zero))
    t = mx.leading(mx.leading(done.h, n, -2), n, -1)
    z = mx.leading(mx.leading(done.z, z.shape[-2], -2), n, -1)
    if not mx.is_complex(a):
        t, z = _standardise_blocks(t, z)
    return t, z, done.high[..., 0] == 0


@decomposition("schur")
def schur(
    x: Array, *, compute_schur_vectors: bool, sort_eig_vals: bool, select_callable: object
) -> list[Array]:
    if sort_eig_vals:
        raise NotImplementedError(
            "schur cannot sort eigenvalues, here or in JAX itself; pass sort_eig_vals=False"
        )
    if mx.is_empty(x):
        return [x, x] if compute_schur_vectors else [x]
    a, finite = mx.zero_if_not_finite(x)
    scale = mx.power_of_two_scale(a)
    permuted = balancing.isolate_eigenvalues(mx.divide(a, scale))
    t, z, converged = triangularise(permuted.matrix, with_vectors=compute_schur_vectors)
    results = [t * scale, permuted.restore_rows(z)] if compute_schur_vectors else [t * scale]
    return [mx.nan_unless(finite & converged, result) for result in results]
