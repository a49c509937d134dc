"""Elementary and special functions against JAX: each decomposition alone, then converted."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax

import jax2tf
from jax2tf.decompose import complex as complex_functions
from jax2tf.decompose import gamma, incomplete, rounding, special, transcendental

EDGES = [0.0, -0.0, 1, -1, 0.5, -0.5, 2, -2, -2.5, 89, 1e-30, -1e-30, 1e30, np.inf, -np.inf, np.nan]
PARAMETERS = [0, 0.01, 0.5, 1, 2, 3, 7.3, 30, -1, -2.5, np.inf, np.nan]
DTYPES = [np.float32, pytest.param(np.float64, marks=pytest.mark.slow)]

ELEMENTARY = """log1p expm1 exp2 log2 exp2m1 log2p1 cbrt tan atan asin acos sinh cosh asinh acosh
    atanh sinpi cospi tanpi asinpi acospi atanpi""".split()  # noqa: SIM905
COMPLEX = """sign exp expm1 logistic log log1p sqrt rsqrt sinh cosh tanh sin cos tan asin acos asinh
    acosh atanh atan""".split()  # noqa: SIM905


def line(dtype):
    rng = np.random.default_rng(0)
    tails = 10 ** rng.uniform(-20, 20, 200) * rng.choice([-1, 1], 200)
    near_one = 1 - 10 ** rng.uniform(-6, 0, 100)
    parts = [EDGES, rng.uniform(-1, 1, 300), rng.normal(0, 8, 300), tails, near_one]
    return [np.concatenate(parts).astype(dtype)]


def grid(dtype, *axes):
    return [axis.ravel().astype(dtype) for axis in np.meshgrid(*axes)]


def pairs(dtype):
    return grid(dtype, PARAMETERS, PARAMETERS)


def pairs_off_the_halves(dtype):
    """At -2.5, terms of 2^31 cancel, and JAX's answer is only its rounding error."""
    return grid(dtype, PARAMETERS, [-2.25 if x == -2.5 else x for x in PARAMETERS])


def triples(dtype):
    return grid(dtype, PARAMETERS, PARAMETERS, [0, 1e-5, 0.3, 0.9, 1, -1, 2, np.nan])


# name: (decomposition, operands, relative and absolute tolerance in units of epsilon).
# An absolute tolerance is for functions that cancel near a root. The wide relative ones are for
# an exponential of a large rounded argument, in JAX's version as in ours.
SPECIAL = {
    "erf": (special.erf, line, 8, 0),
    "erfc": (special.erfc, line, 300, 0),
    "erf_inv": (special.erf_inv, line, 16, 0),
    "bessel_i0e": (special.bessel_i0e, line, 16, 0),
    "bessel_i1e": (special.bessel_i1e, line, 16, 0),
    "lgamma": (gamma.lgamma, line, 32, 64),
    "digamma": (gamma.digamma, line, 64, 64),
    "zeta": (gamma.zeta, pairs, 64, 0),
    "polygamma": (gamma.polygamma, pairs_off_the_halves, 400, 0),
    "igamma": (incomplete.igamma, pairs, 400, 16),
    "igammac": (incomplete.igammac, pairs, 400, 16),
    "igamma_grad_a": (incomplete.igamma_grad_a, pairs, 400, 16),
    "random_gamma_grad": (incomplete.random_gamma_grad, pairs, 400, 16),
    "betainc": (incomplete.regularized_incomplete_beta, triples, 400, 200),
}


def assert_matches(function, oracle, operands, relative, absolute=0):
    with jax.enable_x64(operands[0].dtype == np.float64):
        actual, expected = np.asarray(function(*operands)), np.asarray(oracle(*operands))
    assert actual.dtype == expected.dtype
    info = np.finfo(expected.dtype)
    # JAX flushes subnormal numbers to zero, and may do so part of the way to a result.
    floor = info.tiny / info.eps
    np.testing.assert_allclose(actual, expected, relative * info.eps, absolute * info.eps + floor)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", [name for name in ELEMENTARY if hasattr(lax, name)])
def test_elementary_decomposition(name, dtype):
    # Older JAX takes exp2 from a rounded product, and its float64 log1p is loose around -0.4.
    relative = 256 if name in ("exp2", "log1p", "atanh") else 16
    function = jax.jit(getattr(transcendental, name))
    assert_matches(function, getattr(lax, name), line(dtype), relative)


def test_float64_tangent_keeps_its_digits_near_zeros_and_poles():
    x = np.arange(1, 4000, 37) * (np.pi / 2) + 1e-3
    assert_matches(jax.jit(transcendental.tan), lax.tan, [x], 16)


@pytest.mark.parametrize("function", [lax.erf, functools.partial(jax.nn.gelu, approximate=False)])
def test_float64_erf_of_numbers_whose_square_overflows(function):
    sizes = np.repeat([0.5, 10, 1e155, 1e308, np.inf, np.nan], 8)  # enough for vector kernels
    converted = jax2tf.convert(lambda x: function(x), enable_xla=False)
    # GELU at -10 is 1e-22, which its spelling with erf rounds to zero.
    assert_matches(converted, function, [np.concatenate([sizes, -sizes])], 8, 1)


def test_atan2_in_every_quadrant_and_on_every_axis():
    assert_matches(jax.jit(transcendental.atan2), lax.atan2, grid(np.float32, EDGES, EDGES), 4)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECIAL)
def test_special_decomposition(name, dtype):
    function, operands, *tolerance = SPECIAL[name]
    assert_matches(jax.jit(function), getattr(lax, name), operands(dtype), *tolerance)


@pytest.mark.parametrize("name", COMPLEX)
@pytest.mark.any_jax
def test_complex_decomposition_on_both_sides_of_the_cuts(name):
    axis = [0.0, -0.0, 0.01, -0.01, 0.5, -0.5, 1.5, -1.5, 30, -30]
    z = np.asarray(lax.complex(*grid(np.float32, axis, axis)))
    assert_matches(jax.jit(getattr(complex_functions, name)), getattr(lax, name), [z], 32, 2)


@pytest.mark.parametrize("dtype", [np.float32, np.float16, jnp.bfloat16])
@pytest.mark.any_jax
def test_rounding_is_exact(dtype):
    with np.errstate(over="ignore"):
        sides, (x,) = grid(dtype, EDGES, EDGES), line(dtype)
    actual, expected = [jax.jit(rounding.nextafter)(*sides)], [lax.nextafter(*sides)]
    for exponent, mantissa in [(5, 10), (4, 3), (3, 0)]:
        widths = {"exponent_bits": exponent, "mantissa_bits": mantissa}
        actual.append(jax.jit(functools.partial(rounding.reduce_precision, **widths))(x))
        expected.append(lax.reduce_precision(x, **widths))
    np.testing.assert_array_equal(*(np.concatenate(r).astype(float) for r in (actual, expected)))


def test_fma_keeps_what_a_product_rounds_away():
    a, b = np.random.default_rng(0).normal(size=(2, 100)).astype(np.float32)
    exact = a.astype(np.float64) * b - a * b
    np.testing.assert_array_equal(jax.jit(rounding.fma)(a, b, -(a * b)), exact)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", SPECIAL)
@pytest.mark.any_jax
def test_converted_with_a_dynamic_dimension(name, dtype):
    _, operands, *tolerance = SPECIAL[name]
    function, arrays = getattr(lax, name), operands(dtype)
    converted = jax2tf.convert(
        lambda *arrays: function(*arrays), polymorphic_shapes=["n"] * len(arrays), enable_xla=False
    )
    assert_matches(converted, function, arrays, *tolerance)
