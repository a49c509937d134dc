"""The logarithm of the gamma function, its derivatives, and Hurwitz's zeta function."""

import math

import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jax2tf.decompose.approximation import chebyshev_fit, choose, horner, jax_value_at
from jax2tf.decompose.transcendental import cospi, sinpi
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_EVEN_BERNOULLI_NUMBERS = (
    *(1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510),
    *(43867 / 798, -174611 / 330, 854513 / 138, -236364091 / 2730),
)
_ASYMPTOTIC_FROM = 10
_FITTED_LOGARITHMS = (math.log(0.5), math.log(_ASYMPTOTIC_FROM))
_DIGAMMA_ROOT = 1.4616321449683623


def _bernoulli_terms(x: Array) -> list[tuple[int, float]]:
    """The orders and Bernoulli numbers that an asymptotic series needs in the dtype of `x`."""
    count = 12 if x.dtype == np.float64 else 5
    return list(zip(range(2, 2 * count + 1, 2), _EVEN_BERNOULLI_NUMBERS))


def _lgamma_without_roots(logarithm: np.ndarray) -> np.ndarray:
    x = np.exp(logarithm)
    return scipy.special.gammaln(x) / ((x - 1) * (x - 2))


def _digamma_without_root(logarithm: np.ndarray) -> np.ndarray:
    x = np.exp(logarithm)
    return scipy.special.digamma(x) * x / (x - _DIGAMMA_ROOT)


@decomposition("lgamma")
def lgamma(x: Array) -> Array:
    """A Chebyshev fit below 10, Stirling's series above, and the reflection formula below 1/2."""
    reflect = x < 0.5
    z = choose(reflect, 1 - x, x)
    logarithm = lax.log(z)
    near = (z - 1) * (z - 2) * chebyshev_fit(_lgamma_without_roots, logarithm, *_FITTED_LOGARITHMS)
    series = horner(1 / (z * z), [number / (n * (n - 1)) for n, number in _bernoulli_terms(x)])
    stirling = (z - 0.5) * (logarithm - 1) + (series / z + (math.log(2 * math.pi) - 1) / 2)
    value = choose(z < _ASYMPTOTIC_FROM, near, stirling)
    sine = lax.abs(sinpi(x))
    value = choose(reflect, -lax.log(sine / math.pi) - value, choose(value == 0, 0, value))
    return choose(jnp.isinf(x) | (reflect & (sine == 0)), math.inf, value)


@decomposition("digamma")
def digamma(x: Array) -> Array:
    """A Chebyshev fit below 10, the asymptotic series above, and reflection below 1/2."""
    reflect = x < 0.5
    z = choose(reflect, 1 - x, x)
    logarithm = lax.log(z)
    root = x.dtype.type(_DIGAMMA_ROOT)
    from_root = (z - root) - (_DIGAMMA_ROOT - float(root))
    near = from_root / z * chebyshev_fit(_digamma_without_root, logarithm, *_FITTED_LOGARITHMS)
    series = horner(1 / (z * z), [number / n for n, number in _bernoulli_terms(x)])
    value = choose(z < _ASYMPTOTIC_FROM, near, logarithm - (0.5 + series / z) / z)
    sine = sinpi(x)
    reflected = choose(sine == 0, math.nan, value - math.pi * cospi(x) / sine)
    above, below = jax_value_at(lax.digamma, "0"), jax_value_at(lax.digamma, "-0")
    at_zero = choose(1 / x > 0, above, jnp.asarray(below, x.dtype))
    return choose(x == 0, at_zero, choose(reflect, reflected, value))


def _is_whole(x: Array) -> Array:
    return x == lax.floor(x)


@decomposition("zeta")
def zeta(x: Array, q: Array) -> Array:
    """Sum the first terms, and take the rest from the Euler-Maclaurin formula."""
    head = lax.pow(q, -x)
    for step in range(1, _ASYMPTOTIC_FROM):
        last = lax.pow(q + step, -x)
        head = head + last
    start = q + _ASYMPTOTIC_FROM
    rest, rising = start / (x - 1) + 0.5, x / start
    for n, number in _bernoulli_terms(x):
        rest = rest + number / math.factorial(n) * rising
        rising = rising * ((x + (n - 1)) / start) * ((x + n) / start)
    converged = lax.abs(last) < lax.abs(head) * float(jnp.finfo(x.dtype).eps)
    first_of_rest = lax.pow(start, -x)
    total = choose(converged | (first_of_rest == 0), head, head + first_of_rest * rest)
    total = choose((q == math.inf) & (x > 1), jax_value_at(lax.zeta, "2", "inf"), total)

    total = choose((x < 1) | (x == math.inf) | ((q <= 0) & ~_is_whole(x)), math.nan, total)
    at_pole = choose(_is_whole(x * 0.5) & lax.is_finite(x), math.inf, jnp.full_like(x, math.nan))
    return choose(x == 1, math.inf, choose((q <= 0) & _is_whole(q), at_pole, total))


@decomposition("polygamma")
def polygamma(order: Array, x: Array) -> Array:
    """`(-1)^(n + 1) n! zeta(n + 1, x)`."""
    size = lax.exp(lax.lgamma(order + 1)) * lax.zeta(order + 1, x)
    value = choose(order == 0, lax.digamma(x), choose(_is_whole(order * 0.5), -size, size))
    return choose(_is_whole(order) & (order >= 0), value, math.nan)
