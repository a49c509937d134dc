"""Elementary functions of complex numbers, from their real and imaginary parts.

The inverse functions follow Kahan, "Branch cuts for complex elementary functions" (1987).
"""

import functools
import math

import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf.decompose.approximation import choose, flip_sign
from jax2tf.decompose.common import is_complex, on_dtype
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = functools.partial(DECOMPOSITIONS.add, when=on_dtype(is_complex))

_LN2 = math.log(2)


def _complex(real: Array, imag: Array) -> Array:
    return lax.complex(*jnp.broadcast_arrays(real, imag))


def _times_i(z: Array) -> Array:
    return _complex(-z.imag, z.real)


def _over_i(z: Array) -> Array:
    return _complex(z.imag, -z.real)


def _scaled(z: Array, factor: ArrayLike) -> Array:
    return _complex(z.real * factor, z.imag * factor)


def _ordered_magnitudes(x: Array, y: Array) -> tuple[Array, Array, Array]:
    """The larger and the smaller of `|x|` and `|y|`, and their ratio, which is at most 1."""
    x, y = lax.abs(x), lax.abs(y)
    swap = (y > x) | (y == math.inf)
    long, short = choose(swap, y, x), choose(swap, x, y)
    return long, short, choose((short == 0) | (long == math.inf), 0, short / long)


def _hypot(x: Array, y: Array) -> Array:
    long, _, ratio = _ordered_magnitudes(x, y)
    return long * lax.sqrt(1 + ratio * ratio)


def _log_hypot(x: Array, y: Array) -> Array:
    """`log(hypot(x, y))`, without overflow, and without cancellation near the unit circle."""
    long, short, ratio = _ordered_magnitudes(x, y)
    near_one = 0.5 * lax.log1p((long - 1) * (long + 1) + short * short)
    elsewhere = choose(jnp.isnan(short), short, lax.log(long) + 0.5 * lax.log1p(ratio * ratio))
    return choose(lax.abs(long - 1) < 0.5, near_one, elsewhere)


@decomposition("abs")
def absolute(z: Array) -> Array:
    return _hypot(z.real, z.imag)


@decomposition("sign")
def sign(z: Array) -> Array:
    size = absolute(z)
    size = choose(size == 0, 1, size)
    return _complex(z.real / size, z.imag / size)


@decomposition("exp")
def exp(z: Array) -> Array:
    x, y = z.real, z.imag
    size, root = lax.exp(x), lax.exp(0.5 * x)

    def stretched(direction: Array) -> Array:
        return choose(size == math.inf, root * direction * root, size * direction)

    return _complex(stretched(lax.cos(y)), choose(y == 0, y, stretched(lax.sin(y))))


@decomposition("exp2")
def exp2(z: Array) -> Array:
    return exp(_scaled(z, _LN2))


@decomposition("expm1")
def expm1(z: Array) -> Array:
    x, y = z.real, z.imag
    whole = exp(z)
    near_zero = lax.expm1(x) * lax.cos(y) - 2 * lax.sin(0.5 * y) ** 2
    return _complex(choose(lax.abs(x) < 1, near_zero, whole.real - 1), whole.imag)


@decomposition("logistic")
def logistic(z: Array) -> Array:
    return 1 / (1 + exp(-z))


@decomposition("log")
def log(z: Array) -> Array:
    return _complex(_log_hypot(z.real, z.imag), lax.atan2(z.imag, z.real))


@decomposition("log2")
def log2(z: Array) -> Array:
    return _scaled(log(z), 1 / _LN2)


@decomposition("log1p")
def log1p(z: Array) -> Array:
    x, y = z.real, z.imag
    near_zero = 0.5 * lax.log1p(x * (2 + x) + y * y)
    small = (lax.abs(x) < 0.5) & (lax.abs(y) < 1)
    return _complex(choose(small, near_zero, _log_hypot(1 + x, y)), lax.atan2(y, 1 + x))


def _sqrt_parts(x: Array, y: Array, below_cut: Array) -> tuple[Array, Array]:
    """The real and imaginary parts of `sqrt(x + iy)`. `below_cut` gives the sign of the second."""
    long, _, ratio = _ordered_magnitudes(x, y)
    along = choose(lax.abs(x) == long, 1, ratio)
    major = lax.sqrt(long) * lax.sqrt(0.5 * (along + lax.sqrt(1 + ratio * ratio)))
    minor = choose(lax.abs(y) == math.inf, math.inf, choose(y == 0, 0, 0.5 * lax.abs(y) / major))
    imag = choose(x < 0, major, minor)
    return choose(x < 0, minor, major), choose(below_cut, -imag, imag)


@decomposition("sqrt")
def sqrt(z: Array) -> Array:
    undefined = jnp.isnan(z.real) | jnp.isnan(z.imag)
    parts = _sqrt_parts(z.real, z.imag, z.imag < 0)
    return _complex(*(choose(undefined, math.nan, part) for part in parts))


@decomposition("rsqrt")
def rsqrt(z: Array) -> Array:
    angle = -0.5 * lax.atan2(z.imag, z.real)
    size = lax.rsqrt(absolute(z))
    real = choose(size == math.inf, size, size * lax.cos(angle))
    return _complex(real, choose(size == math.inf, math.nan, size * lax.sin(angle)))


@decomposition("pow")
def power(base: Array, exponent: Array) -> Array:
    exponent = exponent.astype(base.dtype)
    p, q = exponent.real, exponent.imag
    size, angle = absolute(base), lax.atan2(base.imag, base.real)
    scale, turn = lax.pow(size, p) * lax.exp(-q * angle), p * angle + q * lax.log(size)
    real, imag = scale * lax.cos(turn), scale * lax.sin(turn)
    is_one = ((p == 0) & (q == 0)) | ((base.real == 1) & (base.imag == 0))
    is_zero = (size == 0) & (p > 0) & (q == 0)
    return _complex(choose(is_one, 1, choose(is_zero, 0, real)), choose(is_one | is_zero, 0, imag))


@decomposition("sinh")
def sinh(z: Array) -> Array:
    x, y = z.real, z.imag
    return _complex(lax.sinh(x) * lax.cos(y), choose(y == 0, y, lax.cosh(x) * lax.sin(y)))


@decomposition("cosh")
def cosh(z: Array) -> Array:
    x, y = z.real, z.imag
    return _complex(lax.cosh(x) * lax.cos(y), choose(y == 0, y, lax.sinh(x) * lax.sin(y)))


@decomposition("tanh")
def tanh(z: Array) -> Array:
    x, y = z.real, choose(jnp.isinf(z.real), 0, z.imag)
    # Divided through by cosh(x)^2, so that nothing overflows.
    slope, cosine, sech = lax.tanh(x), lax.cos(y), 1 / lax.cosh(x)
    divisor = slope * slope + (cosine * sech) ** 2
    return _complex(slope / divisor, choose(y == 0, y, lax.sin(y) * cosine * sech**2 / divisor))


@decomposition("sin")
def sin(z: Array) -> Array:
    return _over_i(sinh(_times_i(z)))


@decomposition("cos")
def cos(z: Array) -> Array:
    return cosh(_times_i(z))


@decomposition("tan")
def tan(z: Array) -> Array:
    return _over_i(tanh(_times_i(z)))


def _arcsine_parts(z: Array) -> tuple[Array, Array]:
    """`run` and `asin(z).imag`, where `asin(z).real` is `atan2(z.real, run)`."""
    x, y = z.real, lax.abs(z.imag)
    (p, q), (r, s) = _sqrt_parts(1 - x, y, y < 0), _sqrt_parts(1 + x, y, y < 0)
    far = _ordered_magnitudes(x, y)[0] > 2.0**28
    height = choose(far, _log_hypot(x, y) + _LN2, lax.asinh(p * s + q * r))
    return choose(far, y, p * r + q * s), choose(z.imag < 0, -height, height)


@decomposition("asin")
def asin(z: Array) -> Array:
    run, height = _arcsine_parts(z)
    return _complex(lax.atan2(z.real, run), height)


@decomposition("acos")
def acos(z: Array) -> Array:
    run, height = _arcsine_parts(z)
    return _complex(lax.atan2(run, z.real), -height)


@decomposition("asinh")
def asinh(z: Array) -> Array:
    return _over_i(asin(_times_i(z)))


@decomposition("acosh")
def acosh(z: Array) -> Array:
    angle = acos(z)
    return _complex(lax.abs(angle.imag), choose(z.imag < 0, -angle.real, angle.real))


@decomposition("atanh")
def atanh(z: Array) -> Array:
    x, y = lax.abs(z.real), lax.abs(z.imag)
    distance = _hypot(1 - x, y)
    far = distance > 2.0**28
    real = 0.25 * lax.log1p(4 * (x / distance) / distance)
    real = choose(distance < 0.5, 0.5 * (_log_hypot(1 + x, y) - lax.log(distance)), real)
    real = choose(distance == math.inf, 0, real)
    imag = choose(far, math.pi / 2, 0.5 * lax.atan2(2 * y, (1 - x) * (1 + x) - y * y))
    return _complex(choose(z.real < 0, -real, real), flip_sign(imag, z.imag))


@decomposition("atan")
def atan(z: Array) -> Array:
    return _over_i(atanh(_times_i(z)))


@decomposition("atan2")
def atan2(y: Array, x: Array) -> Array:
    return _over_i(log((x + _times_i(y)) / sqrt(x * x + y * y)))
