"""Functions for a runtime whose kernels are right on only part of their domain, as XNNPACK's are.

Each function has several forms. The less that the operand's range allows, the shorter the form,
down to the kernel alone.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax2tf.decompose.common import clamp_finite, elementwise, where
from jax2tf.decompose.elementwise import nan_where_nan
from jax2tf.ir.graph import Range
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Condition

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# The roots and the logarithm are off in the top two binades, and `exp` overflows above 88.37.
_HUGE, _LARGEST_EXPONENT = 2.0**126, 88.0
# Sine and cosine lose digits beyond this, and have none left at 1e9.
_LARGEST_ANGLE = 2.0**16
# A count of periods times a period is exact in float32, since they have 24 bits together.
_COUNT_BITS, _PERIOD_BITS = 14, 10
_TURN = 2 * Fraction("3.141592653589793238462643383279502884197169399375105820974944592")


def _has_kernel(name: str, test: Callable[[Range], bool] = lambda known: True) -> Condition:
    """The condition that the target has this kernel, and that the operand's range passes `test`."""
    return lambda node, target: (
        target.supports(name, node.inputs[0].dtype) and test(range_of(node.inputs[0]))
    )


@decomposition("exp", when=_has_kernel("finite_exp"))
def exp(x: Array) -> Array:
    """`exp(x / 2)^2`, which overflows where JAX does, with the NaN that the kernel turns into 0."""
    return lax.square(elementwise("finite_exp", 0.5 * x)) - nan_where_nan(x)


@decomposition("exp", when=_has_kernel("finite_exp", lambda known: known.high < _LARGEST_EXPONENT))
def exp_without_overflow(x: Array) -> Array:
    return elementwise("finite_exp", x) - nan_where_nan(x)


def _quartered_if_huge(x: Array) -> tuple[Array, Array]:
    """`x / 4` and 1 where `x` is huge, else `x` and 0. Always quartering would lose tiny values."""
    is_huge = clamp_finite(lax.floor(x * (1 / _HUGE)), 0, 1)
    return x * (1 - 0.75 * is_huge), is_huge


@decomposition("log", when=_has_kernel("finite_log"))
def log(x: Array) -> Array:
    smaller, is_huge = _quartered_if_huge(x)
    return where(x < np.inf, elementwise("finite_log", smaller) + math.log(4) * is_huge, x)


@decomposition("sqrt", when=_has_kernel("finite_sqrt"))
def sqrt(x: Array) -> Array:
    smaller, is_huge = _quartered_if_huge(x)
    return elementwise("finite_sqrt", smaller) * (1 + is_huge)


@decomposition("sqrt", when=_has_kernel("finite_sqrt", lambda known: known.low > 4 / _HUGE))
def sqrt_away_from_zero(x: Array) -> Array:
    return 2 * elementwise("finite_sqrt", 0.25 * x)


@decomposition("rsqrt", when=_has_kernel("finite_rsqrt"))
def rsqrt(x: Array) -> Array:
    """`1 / sqrt(x)`, since the kernel gives NaN for zero and for infinity."""
    return 1 / lax.sqrt(x)


@functools.cache
def _near_whole_turns(exponent: int) -> tuple[float, float]:
    """A short float just below `2^exponent` that is near a multiple of 2 pi, and its excess."""
    unit = Fraction(2) ** (exponent - _PERIOD_BITS)
    periods = (unit * n for n in range(2 ** (_PERIOD_BITS - 1), 2**_PERIOD_BITS))
    excess = {period: period - round(period / _TURN) * _TURN for period in periods}
    best = min(excess, key=lambda period: abs(excess[period]))
    return float(best), float(excess[best])


def _reduce_angle(x: Array, bits: int) -> Array:
    """A small angle equal to `x` modulo 2 pi, for `|x| < 2^bits`, by Cody and Waite's reduction."""
    rest, excess = x, lax.full_like(x, 0)
    for exponent in reversed(range(10, bits, _COUNT_BITS - 2)):
        period, by = _near_whole_turns(exponent)
        count = lax.floor(rest * (1 / period) + 0.5)
        rest, excess = rest - count * period, excess + count * by
    return where(lax.abs(x) < _LARGEST_ANGLE, x, rest + excess)


def _clamped_kernel(name: str, x: Array) -> Array:
    """Sine or cosine within [-1, 1]. The kernels overshoot, which would make an arccosine NaN."""
    y = elementwise(name, x)
    return clamp_finite(y, -1, 1) + 0 * y  # Clamping drops NaN.


def _reduced_kernel(name: str, bits: int, x: Array) -> Array:
    return _clamped_kernel(name, _reduce_angle(x, bits))


for _op, _name in (("sin", "small_sin"), ("cos", "small_cos")):
    decomposition(_op, when=_has_kernel(_name))(functools.partial(_reduced_kernel, _name, 128))
    # Enough for an int32 position times a frequency.
    decomposition(_op, when=_has_kernel(_name, lambda known: known.magnitude < 2**34))(
        functools.partial(_reduced_kernel, _name, 34)
    )
    decomposition(_op, when=_has_kernel(_name, lambda known: known.magnitude < _LARGEST_ANGLE))(
        functools.partial(_clamped_kernel, _name)
    )

for _op, _name, _fits in (
    ("exp", "finite_exp", lambda known: known.high < _LARGEST_EXPONENT and not known.nan),
    ("log", "finite_log", lambda known: known.high < _HUGE and not known.nan),
    ("sqrt", "finite_sqrt", lambda known: known.high < _HUGE),
    ("rsqrt", "finite_rsqrt", lambda known: known.high < _HUGE and known.low > 0),
):
    decomposition(_op, when=_has_kernel(_name, _fits))(functools.partial(elementwise, _name))
