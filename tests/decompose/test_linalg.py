"""Linear algebra against JAX on CPU, which is LAPACK."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from jax.experimental.sparse.linalg import spsolve
from jax.lax import linalg

import jax2tf
from jax2tf.errors import UnsupportedError

MODES = {
    "plain": {"enable_xla": False, "native_serialization": False},
    "xla": {"enable_xla": True, "native_serialization": False},
    "native": {"native_serialization": True},
}


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


SETTINGS = [
    ("plain", np.float32),
    *(slow("plain", dtype) for dtype in (np.float64, np.complex64, np.complex128)),
    *(slow(mode, dtype) for mode in ("xla", "native") for dtype in (np.float32, np.complex128)),
]
every_setting = pytest.mark.parametrize(("mode", "dtype"), SETTINGS)


@pytest.fixture(autouse=True)
def wide_types():
    with jax.enable_x64(True):
        yield


def random(shape, dtype=np.float32, seed=0):
    real, imaginary = np.random.default_rng(seed).normal(size=(2, *shape))
    return (real + 1j * imaginary if np.dtype(dtype).kind == "c" else real).astype(dtype)


def adjoint(a):
    return a.conj().swapaxes(-1, -2)


def awkward_matrices(n, dtype):
    """One of each kind that trips an eigenvalue or singular value iteration."""
    a = random((n, n), dtype)
    q = np.linalg.qr(a)[0]
    huge = np.finfo(dtype).max ** 0.8
    grades = np.logspace(0, -6, n)
    kinds = [
        a,
        a * huge,
        a / huge,
        np.zeros((n, n)),
        np.eye(n),
        np.ones((n, n)),
        a[:, :2] @ a[:2],
        (q * (1 + np.arange(n) % 2)) @ adjoint(q),
        np.roll(np.eye(n), 1, 0),
        np.eye(n) + np.eye(n, k=-1),
        np.eye(n, k=1) + np.eye(n, k=-1),
        a - adjoint(a),
        a * grades[:, None] / grades,
    ]
    return np.stack(kinds).astype(dtype)


def run(function, *args, mode="plain", shapes=None):
    converted = jax2tf.convert(function, polymorphic_shapes=shapes, **MODES[mode])
    signature = shapes and [tf.TensorSpec([None] * x.ndim, x.dtype) for x in args]
    graph = tf.function(converted, signature, autograph=False, jit_compile=mode != "plain")
    return [x.numpy() for x in jax.tree.leaves(graph(*map(tf.constant, args)))]


def assert_matches_jax(function, *args, mode="plain", shapes=None, ulps=500):
    """The default allows for rounding, amplified by the condition of a small random matrix."""
    expected = jax.tree.leaves(jax.jit(function)(*args))
    for got, want in zip(run(function, *args, mode=mode, shapes=shapes), expected, strict=True):
        assert (got.shape, got.dtype) == (want.shape, want.dtype)
        tolerance = 0 if got.dtype.kind == "i" else ulps * float(jnp.finfo(got.dtype).eps)
        np.testing.assert_allclose(got, want, rtol=tolerance, atol=tolerance)


def assert_small(residual, matrices, ulps=100):
    """Each residual is rounding error beside the largest entry of its own matrix."""
    errors = abs(residual).reshape(len(matrices), -1).max(-1)
    bounds = ulps * np.finfo(matrices.dtype).eps * abs(matrices).max((-2, -1))
    assert (errors <= bounds).all(), (errors, bounds)


def assert_orthonormal(columns):
    identity = np.broadcast_to(np.eye(columns.shape[-1]), (adjoint(columns) @ columns).shape)
    np.testing.assert_allclose(
        adjoint(columns) @ columns, identity, atol=100 * np.finfo(columns.dtype).eps
    )


@pytest.mark.parametrize(
    ("mode", "dtype"), [("plain", np.complex64), ("xla", np.float32), *SETTINGS]
)
@pytest.mark.any_jax
def test_cholesky_reads_the_lower_triangle_and_fails_with_nan(mode, dtype):
    a = random((4, 4), dtype)
    definite = a @ adjoint(a) + np.eye(4)
    junk_above = np.where(np.tri(4), definite, np.nan)
    stack = np.stack([junk_above, -definite, np.diag([1, 1, 1, 0])]).astype(dtype)
    assert_matches_jax(partial(linalg.cholesky, symmetrize_input=False), stack, mode=mode)


def test_cholesky_update_and_symmetric_product():
    def function(a, w):
        update = linalg.cholesky_update(jnp.triu(a), w)
        return update, linalg.symmetric_product(a[:, :2], a, alpha=2.0, beta=0.5)

    assert_matches_jax(function, random((4, 4)), np.float32([0, 1, -2, 0.5]))


@pytest.mark.parametrize(("mode", "dtype"), [("native", np.complex64), *SETTINGS])
@pytest.mark.any_jax
def test_triangular_solve_with_every_flag(mode, dtype):
    names = ["left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"]
    # Every pair of flags takes all four of its values in these rows.
    rows = ["00000", "11110", "11001", "10111", "01011", "00101", "01100", "10010"]

    def function(a, b):
        flags = [{name: bit == "1" for name, bit in zip(names, row)} for row in rows]
        return [linalg.triangular_solve(a, b if f["left_side"] else b.mT, **f) for f in flags]

    a = random((2, 4, 4), dtype) + 4 * np.eye(4, dtype=dtype)
    assert_matches_jax(function, a, random((2, 4, 3), dtype, seed=1), mode=mode)


@pytest.mark.parametrize("mode", MODES)
@pytest.mark.any_jax
def test_a_singular_triangular_system_gives_infinity_not_an_error(mode):
    solve = partial(linalg.triangular_solve, left_side=True, lower=True)
    a = np.float32([[2, np.nan], [1, 0]])
    assert_matches_jax(solve, a, np.ones((2, 1), np.float32), mode=mode)


@every_setting
def test_lu_pivots_as_lapack_does(mode, dtype):
    def function(a):
        factors, pivots, order = linalg.lu(a)
        return factors, pivots, order, linalg.lu_pivots_to_permutation(pivots, 7), linalg.lu(a.mT)

    stack = random((3, 5, 3), dtype)
    stack[1], stack[2, :, 0] = 0, 0
    assert_matches_jax(function, stack, mode=mode)


@every_setting
def test_qr_has_the_signs_of_lapack(mode, dtype):
    def function(a):
        packed, taus = jnp.linalg.qr(a, mode="raw")
        return (
            linalg.qr(a),
            linalg.qr(a.mT, pivoting=True, full_matrices=False),
            linalg.householder_product(packed.mT, taus),
            linalg.ormqr(packed.mT, taus, a, left=True, transpose=True),
            linalg.ormqr(packed.mT, taus, a.mT, left=False, transpose=False),
        )

    stack = random((3, 5, 3), dtype)
    stack[1], stack[2, 0, 0] = np.triu(stack[1]), -0.0
    assert_matches_jax(function, stack, mode=mode)


@every_setting
def test_hessenberg_and_tridiagonal_forms(mode, dtype):
    def function(a):
        return linalg.hessenberg(a), linalg.tridiagonal(a), linalg.tridiagonal(a, lower=False)

    assert_matches_jax(function, random((2, 5, 5), dtype), mode=mode)


@every_setting
def test_tridiagonal_solve_pivots_and_gives_nan_when_singular(mode, dtype):
    dl, d, du = random((3, 3, 6), dtype)
    d[1] = 0
    dl[2], d[2, 0] = 0, 0
    assert_matches_jax(linalg.tridiagonal_solve, dl, d, du, random((3, 6, 2), dtype), mode=mode)


def test_tridiagonal_solve_can_perturb_a_singular_matrix():
    ones = np.ones(2, np.float32)
    solve = partial(linalg.tridiagonal_solve, perturb_singular=True)
    assert_matches_jax(solve, ones, ones, ones, random((2, 1)))


def test_spsolve():
    data = np.float32([2, 1, 3, 1, 4, 1])
    indices, indptr = np.int32([1, 2, 0, 0, 1, 2]), np.int32([0, 2, 3, 6])
    assert_matches_jax(spsolve, data, indices, indptr, random((3,)))


def test_spsolve_refuses_a_system_too_large_to_hold_densely():
    n = 20_000
    places = np.arange(n + 1, dtype=np.int32)
    with pytest.raises(UnsupportedError, match="iterative solver"):
        run(spsolve, np.ones(n), places[:-1], places, np.ones(n))


@every_setting
def test_eigh_of_awkward_matrices(mode, dtype):
    a = awkward_matrices(7, dtype)
    a = a + adjoint(a)
    junk_below = np.where(np.tri(7, k=-1), np.nan, a).astype(dtype)
    v, w = run(partial(linalg.eigh, lower=False, symmetrize_input=False), junk_below, mode=mode)
    assert_small(w - linalg.eigh(a)[1], a)
    assert_small(a @ v - v * w[:, None], a)
    assert_orthonormal(v)


@every_setting
@pytest.mark.parametrize(("m", "n", "full"), [(7, 4, True), slow(4, 7, False), slow(4, 7, True)])
def test_svd_of_awkward_matrices(mode, dtype, m, n, full):
    a = awkward_matrices(7, dtype)[:, :m, :n]
    u, s, vh = run(partial(linalg.svd, full_matrices=full), a, mode=mode)
    expected = linalg.svd(a, full_matrices=full)
    assert [x.shape for x in (u, s, vh)] == [x.shape for x in expected]
    assert_small(s - expected[1], a)
    assert_small((u[..., :4] * s[:, None]) @ vh[:, :4] - a, a)
    assert_orthonormal(u)
    assert_orthonormal(adjoint(vh))


@pytest.mark.slow
def test_subsets_and_signs_of_vectors():
    # JAX on CPU has no subsets, so the reference is a slice of the whole result.
    def function(a):
        return (
            linalg.eigh(a, subset_by_index=(1, 3)),
            linalg.svd(a, full_matrices=False, subset_by_index=(1, 3)),
        )

    a = random((5, 5))
    a += a.T
    v, w, _, s, vh = run(function, a)
    (all_v, all_w), (_, all_s, all_vh) = linalg.eigh(a), linalg.svd(a)
    np.testing.assert_allclose([w, s], [all_w[1:3], all_s[1:3]], atol=1e-5)
    for got, want in [(v, all_v[:, 1:3]), (vh.T, all_vh[1:3].T)]:
        signs = np.sign(want[abs(want).argmax(0), np.arange(2)])
        np.testing.assert_allclose(got, want * signs, atol=1e-5)


@every_setting
def test_eig_of_awkward_matrices(mode, dtype):
    a = awkward_matrices(6, dtype)
    w, left, right = run(linalg.eig, a, mode=mode)
    assert_small(a @ right - right * w[:, None], a)
    assert_small(adjoint(a) @ left - left * w[:, None].conj(), a)
    np.testing.assert_allclose(np.linalg.norm([left, right], axis=-2), 1, atol=1e-5)
    assert (np.take_along_axis(right, abs(right[:1]).argmax(1)[None], 1)[0].imag == 0).all()
    # The same order as LAPACK, and the same accuracy for the graded matrix.
    np.testing.assert_allclose(w[[0, -1]], np.array(linalg.eig(a)[0])[[0, -1]], atol=1e-4)
    # A Jordan block's eigenvalues are exact only if balancing sees that it is triangular.
    np.testing.assert_array_equal(w[9], 1)


@every_setting
def test_schur_of_awkward_matrices(mode, dtype):
    a = awkward_matrices(6, dtype)
    t, z = run(linalg.schur, a, mode=mode)
    assert_small(z @ t @ adjoint(z) - a, a)
    assert_orthonormal(z)
    assert not np.tril(t, -1 if np.iscomplexobj(a) else -2).any()
    for matrix, i in zip(*np.nonzero(np.diagonal(t, -1, 1, 2))):
        (first, above), (below, second) = t[matrix, i : i + 2, i : i + 2]
        assert first == second
        assert np.sign(above) == -np.sign(below)


def spectra(a):
    return jnp.linalg.eigvalsh(a), jnp.linalg.svdvals(a), jnp.sort(abs(jnp.linalg.eigvals(a)))


@pytest.mark.slow
def test_nan_spoils_only_its_own_matrix():
    stack = random((2, 3, 3))
    stack[0, 2, 1] = np.nan
    assert_matches_jax(spectra, stack)


@pytest.mark.parametrize("shape", [(2, 0, 0), slow((0, 3, 3)), slow((1, 1))])
@pytest.mark.any_jax
def test_empty_and_tiny_matrices(shape):
    def function(a):
        return spectra(a), linalg.lu(a), linalg.qr(a), linalg.cholesky(a), jnp.linalg.inv(a)

    assert_matches_jax(function, np.ones(shape, np.float32))


@pytest.mark.parametrize("mode", ["plain", slow("xla"), slow("native")])
@pytest.mark.parametrize("shape", [(2, 3, 5), slow((1, 4, 2))])
@pytest.mark.any_jax
def test_dynamic_rectangular_sizes(mode, shape):
    def function(a):
        u, s, vh = linalg.svd(a, full_matrices=False)
        return linalg.lu(a), linalg.qr(a), s, (u * s[:, None]) @ vh

    assert_matches_jax(function, random(shape), mode=mode, shapes=["b, m, n"])


@pytest.mark.parametrize("mode", [slow("plain"), slow("xla"), slow("native")])
def test_dynamic_square_sizes(mode):
    def function(a):
        return spectra(a), jnp.linalg.inv(a), linalg.cholesky(a @ a.mT)

    a = random((2, 5, 5)) + 3 * np.eye(5, dtype=np.float32)
    assert_matches_jax(function, a, mode=mode, shapes=["b, n, n"])


@pytest.mark.slow
def test_large_matrices():
    a = random((1, 256, 256))
    symmetric = a + adjoint(a)
    v, w, u, s, vh = run(lambda a: (linalg.eigh(a + a.mT), linalg.svd(a)), a)
    assert_small((v * w[:, None]) @ adjoint(v) - symmetric, symmetric)
    assert_small((u * s[:, None]) @ vh - a, a)
