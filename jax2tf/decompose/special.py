"""Error and Bessel functions, as Chebyshev fits to SciPy's values at the operand's precision."""

import math

import jax
import jax.numpy as jnp
import numpy as np
import scipy.special
from jax import Array, lax

from jax2tf.decompose.approximation import chebyshev_fit, choose
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _erf_over_argument(square: np.ndarray) -> np.ndarray:
    return scipy.special.erf(np.sqrt(square)) / np.sqrt(square)


def _scaled_erfc(nearness: np.ndarray) -> np.ndarray:
    return scipy.special.erfcx(3 / nearness - 3) / nearness


def _erfc_of_positive(x: Array) -> Array:
    """`exp(-x * x)` times a Chebyshev fit of the scaled function `erfcx`."""
    vanishes = math.sqrt(-math.log(jnp.finfo(x.dtype).smallest_subnormal)) + 0.1
    x = choose(x > vanishes, vanishes, x)
    nearness = 3 / (3 + x)
    scaled = nearness * chebyshev_fit(_scaled_erfc, nearness, 3 / (3 + vanishes), 1.0)
    # exp would magnify the rounding of x * x; the square of `head` is exact.
    head = lax.floor(x * 256) * (1 / 256)
    return lax.exp(-head * head) * (scaled * lax.exp((head - x) * (head + x)))


@decomposition("erfc")
def erfc(x: Array) -> Array:
    tail = _erfc_of_positive(lax.abs(x))
    return choose(x < 0, 2 - tail, choose(x == 0, 1, tail))


@decomposition("erf")
def erf(x: Array) -> Array:
    near_zero = x * chebyshev_fit(_erf_over_argument, x * x, 0.0, 1.0)
    far = 1 - _erfc_of_positive(lax.abs(x))
    return choose(lax.abs(x) < 1, near_zero, choose(x < 0, -far, far))


def _erf_inv_over_argument(depth: np.ndarray) -> np.ndarray:
    x = np.sqrt(-np.expm1(-depth))
    tail = scipy.special.erfcinv(np.exp(-depth) / (1 + x))
    return np.where(x < 0.5, scipy.special.erfinv(x), tail) / x


def _erf_inv_over_argument_in_tail(root_of_depth: np.ndarray) -> np.ndarray:
    return _erf_inv_over_argument(root_of_depth**2)


@decomposition("erf_inv")
def erf_inv(x: Array) -> Array:
    """A Chebyshev fit in `-log(1 - x * x)`, after Giles, "Approximating the erfinv function"."""
    # Near 1 the two forms round differently, and normal samples must be those of the JAX in use.
    accurate = getattr(jax.config, "jax_accurate_erf_inv", False)
    depth = -lax.log((1 - x) * (1 + x)) if accurate else -lax.log1p(-x * x)
    root = lax.sqrt(depth)
    ratio = chebyshev_fit(_erf_inv_over_argument_in_tail, root, 2.25, 4.0)
    if x.dtype == np.float64:
        ratio = choose(
            root > 4, chebyshev_fit(_erf_inv_over_argument_in_tail, root, 4.0, 6.01), ratio
        )
    ratio = choose(root > 2.25, ratio, chebyshev_fit(_erf_inv_over_argument, depth, 0.0, 2.25**2))
    return x * choose(lax.abs(x) == 1, math.inf, ratio)


def _weighted_i1e(x: np.ndarray) -> np.ndarray:
    return scipy.special.i1e(x) * (1 + x) / x


def _distant_i0e(reciprocal: np.ndarray) -> np.ndarray:
    return scipy.special.i0e(1 / reciprocal) / np.sqrt(reciprocal)


def _distant_i1e(reciprocal: np.ndarray) -> np.ndarray:
    return scipy.special.i1e(1 / reciprocal) / np.sqrt(reciprocal)


@decomposition("bessel_i0e")
def bessel_i0e(x: Array) -> Array:
    size = lax.abs(x)
    far = chebyshev_fit(_distant_i0e, 1 / size, 0.0, 1 / 8) / lax.sqrt(size)
    return choose(size <= 8, chebyshev_fit(scipy.special.i0e, size, 0.0, 8.0), far)


@decomposition("bessel_i1e")
def bessel_i1e(x: Array) -> Array:
    size = lax.abs(x)
    near = x / (1 + size) * chebyshev_fit(_weighted_i1e, size, 0.0, 8.0)
    far = chebyshev_fit(_distant_i1e, 1 / size, 0.0, 1 / 8) / lax.sqrt(size)
    return choose(size <= 8, near, choose(x < 0, -far, far))
