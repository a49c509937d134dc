"""Elementary functions of real numbers, from arithmetic, exp, log, sin, cos, sqrt and pow."""

import math

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.decompose.approximation import (
    choose,
    flip_sign,
    horner,
    is_negative,
    power_series,
    quarter_turns,
)
from jax2tf.decompose.common import has
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_LN2 = math.log(2)
# Pi / 2 in parts so short that their products with up to 2^12 turns are exact in float32.
# The last has all the remaining digits, which float64 needs.
_QUARTER_TURN = (1.5703125, 4.837512969970703e-4, 7.549533620476723e-8, 2.563344151594519e-12)
_LARGEST_REDUCED = 6400.0
_TAN_EIGHTH_PI = math.sqrt(2) - 1
# Beyond this, 1 is lost beside x * x in every dtype, and x * x does not overflow before it.
_LARGE = 2.0**28


@decomposition("log1p")
def log1p(x: Array) -> Array:
    # log(1 + x) = 2 atanh(x / (2 + x))
    shrink = 2 / (2 + x)
    ratio = 0.5 * x * shrink
    near_zero = x * (shrink * power_series(ratio * ratio, lambda n: 1 / (2 * n + 1), 1 / 25))
    return choose((x > -1 / 3) & (x < 1 / 2), near_zero, lax.log(1 + x))


@decomposition("expm1")
def expm1(x: Array) -> Array:
    near_zero = x * power_series(x, lambda n: 1 / math.factorial(n + 1), 0.5)
    return choose(lax.abs(x) < 0.5, near_zero, lax.exp(x) - 1)


@decomposition("exp2")
def exp2(x: Array) -> Array:
    return lax.pow(jnp.asarray(2, x.dtype), x)


@decomposition("log2")
def log2(x: Array) -> Array:
    # Taking out the nearest power of two makes the logarithm of such a power a whole number.
    limit = -jnp.finfo(x.dtype).minexp
    whole = jnp.clip(lax.floor(lax.log(x) / _LN2 + 0.5), -limit, limit)
    return whole + lax.log(x * exp2(-whole)) / _LN2


@decomposition("exp2m1")
def exp2m1(x: Array) -> Array:
    return choose(lax.abs(x) < 1, lax.expm1(x * _LN2), exp2(x) - 1)


@decomposition("log2p1")
def log2p1(x: Array) -> Array:
    return choose(lax.abs(x) < 0.5, lax.log1p(x) / _LN2, log2(1 + x))


@decomposition("cbrt")
def cbrt(x: Array) -> Array:
    size = lax.abs(x)
    # A third is not exact in binary; one Newton step takes that error out.
    root = size ** (1 / 3)
    root = root + (size / (root * root) - root) / 3
    return choose((size == 0) | (size == math.inf), x, choose(x < 0, -root, root))


def _tangent_of_half(x: Array) -> Array:
    # A GPU can reach the pole.
    t = lax.tan(0.5 * x)
    return choose(lax.abs(t) > _LARGE, _LARGE, t)


@decomposition("sin", when=has("tan"))
def sin(x: Array) -> Array:
    """The tangent half-angle formula, for a runtime whose tangent is better than its sine."""
    t = _tangent_of_half(x)
    return 2 * t / (1 + t * t)


@decomposition("cos", when=has("tan"))
def cos(x: Array) -> Array:
    t = _tangent_of_half(x)
    return one_minus_square(t) / (1 + t * t)


@decomposition("tan")
def tan(x: Array) -> Array:
    """`sin / cos` after Cody and Waite's reduction, as LiteRT's cosine is poor near its zeros."""
    turns = choose(lax.abs(x) < _LARGEST_REDUCED, lax.floor(x * (2 / math.pi) + 0.5), 0)
    for part in _QUARTER_TURN:
        x = x - turns * part
    sine, cosine = lax.sin(x), lax.cos(x)
    return choose(lax.floor(turns * 0.5) == turns * 0.5, sine / cosine, -cosine / sine)


@decomposition("atan")
def atan(x: Array) -> Array:
    """The Taylor series, after reducing the argument to `tan(pi / 8)` or less."""
    size = lax.abs(x)
    small, large = size < _TAN_EIGHTH_PI, size > 1 / _TAN_EIGHTH_PI
    reduced = choose(small, x, choose(large, -1 / size, (size - 1) / (size + 1)))
    angle = reduced * power_series(
        reduced * reduced, lambda n: (-1) ** n / (2 * n + 1), _TAN_EIGHTH_PI**2
    )
    turned = choose(large, angle + math.pi / 2, angle + math.pi / 4)
    return choose(small, angle, choose(x < 0, -turned, turned))


@decomposition("atan2")
def atan2(y: Array, x: Array) -> Array:
    rise, run = lax.abs(y), lax.abs(x)
    # Equal sides include 0 / 0 and inf / inf.
    slope = choose(rise == run, (rise != 0).astype(x.dtype), rise / run)
    angle = lax.atan(slope)
    return flip_sign(choose(is_negative(x), math.pi - angle, angle), y)


@decomposition("asin")
def asin(x: Array) -> Array:
    return lax.atan(x / lax.sqrt(one_minus_square(x)))


@decomposition("acos")
def acos(x: Array) -> Array:
    return 2 * lax.atan(lax.sqrt((1 - x) / (1 + x)))


def _half_exp(x: Array) -> Array:
    """`exp(x) / 2`, which is finite a little further than `exp(x)`."""
    root = lax.exp(0.5 * x)
    return (0.5 * root) * root


@decomposition("sinh")
def sinh(x: Array) -> Array:
    near_zero = x * power_series(x * x, lambda n: 1 / math.factorial(2 * n + 1), 1)
    half = _half_exp(lax.abs(x))
    far = half - 0.25 / half
    return choose(lax.abs(x) < 1, near_zero, choose(x < 0, -far, far))


@decomposition("cosh")
def cosh(x: Array) -> Array:
    half = _half_exp(lax.abs(x))
    return half + 0.25 / half


@decomposition("asinh")
def asinh(x: Array) -> Array:
    size, square = lax.abs(x), x * x
    moderate = lax.log1p(size + square / (1 + lax.sqrt(1 + square)))
    return flip_sign(choose(size > _LARGE, lax.log(size) + _LN2, moderate), x)


@decomposition("acosh")
def acosh(x: Array) -> Array:
    moderate = lax.log1p(lax.sqrt(x - 1) * (lax.sqrt(x - 1) + lax.sqrt(x + 1)))
    return choose(x > _LARGE, lax.log(x) + _LN2, moderate)


@decomposition("atanh")
def atanh(x: Array) -> Array:
    size = lax.abs(x)
    return flip_sign(0.5 * lax.log1p(2 * size / (1 - size)), x)


def _sine_in_quarter(quarter: Array, angle: Array) -> Array:
    value = choose((quarter == 1) | (quarter == 3), lax.cos(angle), lax.sin(angle))
    return choose((quarter >= 2) & (value != 0), -value, value)


@decomposition("sinpi")
def sinpi(x: Array) -> Array:
    return flip_sign(_sine_in_quarter(*quarter_turns(x)), x)


@decomposition("cospi")
def cospi(x: Array) -> Array:
    quarter, angle = quarter_turns(x)
    return _sine_in_quarter(choose(quarter == 3, 0, quarter + 1), angle)


@decomposition("tanpi")
def tanpi(x: Array) -> Array:
    return sinpi(x) / cospi(x)


@decomposition("asinpi")
def asinpi(x: Array) -> Array:
    return lax.asin(x) / math.pi


@decomposition("acospi")
def acospi(x: Array) -> Array:
    return lax.acos(x) / math.pi


@decomposition("atanpi")
def atanpi(x: Array) -> Array:
    return lax.atan(x) / math.pi


@decomposition("atan2pi")
def atan2pi(y: Array, x: Array) -> Array:
    return lax.atan2(y, x) / math.pi


@decomposition("one_minus_square")
def one_minus_square(x: Array) -> Array:
    return (1 - x) * (1 + x)


@decomposition("polynomial")
def polynomial(x: Array, *coefficients: Array, unroll: int | None = None) -> Array:
    return horner(x, coefficients)
