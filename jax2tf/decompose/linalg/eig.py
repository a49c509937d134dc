"""Eigenvalues and eigenvectors of general matrices, from the Schur form."""

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.decompose.linalg import balancing, schur
from jax2tf.decompose.linalg import matrices as mx
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("eig")
def eig(
    x: Array,
    *,
    compute_left_eigenvectors: bool,
    compute_right_eigenvectors: bool,
    implementation: object = None,
    enable_eigvec_derivs: bool = False,
) -> list[Array]:
    """Balance, reduce to Schur form, and back-substitute for the vectors, as in LAPACK.

    Vectors have length one and a real largest entry. Conjugate pairs are adjacent and exact.
    """
    count = compute_left_eigenvectors + compute_right_eigenvectors
    if mx.is_empty(x):
        dtype = jnp.promote_types(x.dtype, jnp.complex64)
        return [jnp.zeros(x.shape[:-1], dtype)] + [jnp.zeros(x.shape, dtype)] * count
    a, finite = mx.zero_if_not_finite(x)
    permuted = balancing.isolate_eigenvalues(a)
    a, scales = balancing.equalise_norms(permuted)
    size = mx.power_of_two_scale(a)
    t, z, converged = schur.triangularise(mx.divide(a, size), with_vectors=count > 0)

    values = mx.diagonal(t)
    left_signs = jnp.ones(x.shape[:-1], size.dtype)
    if not mx.is_complex(x):
        _, b, c, _ = schur.blocks(t)
        left_signs = jnp.where((c != 0) & (b < 0), -1, left_signs)  # LAPACK's, for a pair.
        values, t, z = _to_complex_form(t, z)
    unnormalised = []
    if compute_left_eigenvectors:
        # Reversing the rows and columns of the adjoint makes it upper triangular again.
        left = _triangular_eigenvectors(jnp.flip(mx.adjoint(t), (-2, -1)))
        left = jnp.flip(left, (-2, -1)) * left_signs[..., None, :]
        unnormalised.append(mx.divide(mx.matmul(z, left), scales))
    if compute_right_eigenvectors:
        unnormalised.append(mx.matmul(z, _triangular_eigenvectors(t)) * scales)

    results = [values * size[..., 0]]
    for vectors in map(permuted.restore_rows, unnormalised):
        results.append(_normalise(vectors, None if mx.is_complex(x) else values.imag))
    return [mx.nan_unless(finite & converged, result) for result in results]


def _to_complex_form(t: Array, z: Array) -> tuple[Array, Array, Array]:
    """Split the 2x2 blocks of a real Schur form. The positive imaginary part comes first."""
    rows, columns = mx.indices(t)
    a, b, c, _ = schur.blocks(t)
    first = c != 0
    root_b, root_c = jnp.sqrt(abs(b)), jnp.sqrt(abs(c))
    imaginary = jnp.where(first, root_b * root_c, 0)
    values = lax.complex(a, imaginary - mx.shifted(imaginary, 1))

    # The block's first eigenvector is (cos, i sin), with the sign that LAPACK starts from.
    length = mx.safe_divisor(jnp.hypot(root_b, root_c))
    length = jnp.where((b < 0) & (root_b < root_c), -length, length)
    sin = lax.complex(jnp.zeros_like(b), jnp.where(b < 0, -root_c, root_c) / length)
    g = schur.block_rotation(first, (root_b / length).astype(sin.dtype), sin, sin)
    t = mx.matmul(mx.adjoint(g), mx.matmul(t.astype(g.dtype), g))
    t = jnp.where(rows < columns, t, jnp.where(rows == columns, values[..., None], 0))
    return values, t, mx.matmul(z.astype(g.dtype), g)


def _triangular_eigenvectors(t: Array) -> Array:
    """Back substitution for all the eigenvectors at once, one row per step."""
    n = t.shape[-1]
    rows, columns = mx.indices(t)
    limits = jnp.finfo(t.dtype)
    values = mx.diagonal(t)[..., None, :]
    # Equal eigenvalues are held this far apart, which gives a defective one parallel vectors.
    least_gap = jnp.maximum(limits.eps * abs(values), limits.tiny / limits.eps)

    def substitute(step: Array, vectors: Array) -> Array:
        i = n - 1 - step
        gap = values - mx.slice_at(values, i, -1)
        gap = jnp.where(abs(gap) < least_gap, least_gap, gap)
        row = mx.divide(mx.matmul(mx.slice_at(t, i, -2), vectors), gap)
        row = jnp.where(columns > i, row, 0)
        vectors = jnp.where((rows == i) & (columns > i), row, vectors)
        return vectors * (1 / jnp.maximum(abs(row), 1))

    return mx.loop(1, n, substitute, mx.identity(t.shape[:-2], n, n, t.dtype))


def _normalise(vectors: Array, imaginary_parts: Array | None) -> Array:
    """Scale each column to length one, and turn it so that its largest entry is real.

    `imaginary_parts` are those of a real matrix's eigenvalues, and None for a complex matrix.
    """
    rows, _ = mx.indices(vectors)
    vectors = mx.divide(vectors, mx.norm(vectors, -2))
    is_largest = rows == mx.argmax(abs(vectors), -2)
    rotation = jnp.conj(mx.phase(mx.masked_sum(vectors, is_largest, -2)))
    if imaginary_parts is not None:
        # LAPACK turns the vectors of a real matrix to the nearer half of the real axis.
        rotation = jnp.where(rotation.real < 0, -rotation, rotation)
    vectors *= rotation
    vectors = jnp.where(is_largest, vectors.real, vectors)
    if imaginary_parts is None:
        return vectors
    parts = imaginary_parts[..., None, :]
    mirrored = jnp.conj(mx.shifted(vectors, 1))
    return jnp.where(parts == 0, vectors.real, jnp.where(parts < 0, mirrored, vectors))
