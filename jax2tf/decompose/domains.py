"""Functions for a runtime whose kernels are right on only part of the floats, as XNNPACK's are.

Where the operand's range lies within that part, the kernel is all that is left.
"""

import functools
import math
from collections.abc import Callable
from fractions import Fraction

import numpy as np
from jax import Array, lax

from jax2tf.decompose.common import like, where
from jax2tf.decompose.elementwise import binary, nan_where_nan
from jax2tf.frontend.kernel import kernel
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


def _on(name: str, test: Callable[[Range], bool] = lambda known: True) -> Condition:
    """For a target with that kernel, and an operand whose range passes the test."""
    return lambda node, target: (
        target.supports(name, node.inputs[0].dtype) and test(range_of(node.inputs[0]))
    )


def _kernel(name: str, x: Array) -> Array:
    return kernel(name, x, shape=x.shape)


def _is_ordinary(known: Range) -> bool:
    return known.high < _HUGE


@decomposition("exp", when=_on("finite_exp"))
def exp(x: Array) -> Array:
    """The kernel turns NaN into 0."""
    return lax.square(_kernel("finite_exp", 0.5 * x)) - nan_where_nan(x)


@decomposition("exp", when=_on("finite_exp", lambda known: known.high < _LARGEST_EXPONENT))
def exp_without_overflow(x: Array) -> Array:
    return _kernel("finite_exp", x) - nan_where_nan(x)


def _quartered_if_huge(x: Array) -> tuple[Array, Array]:
    """`x`, or a quarter of it; and 0 or 1 for which. Always quartering would lose tiny values."""
    is_huge = binary("maximum", lax.floor(x * (1 / _HUGE)), like(x, 0))
    is_huge = binary("minimum", is_huge, like(x, 1))
    return x * (1 - 0.75 * is_huge), is_huge


@decomposition("log", when=_on("finite_log"))
def log(x: Array) -> Array:
    smaller, is_huge = _quartered_if_huge(x)
    return where(x < np.inf, _kernel("finite_log", smaller) + math.log(4) * is_huge, x)


@decomposition("sqrt", when=_on("finite_sqrt"))
def sqrt(x: Array) -> Array:
    smaller, is_huge = _quartered_if_huge(x)
    return _kernel("finite_sqrt", smaller) * (1 + is_huge)


@decomposition("sqrt", when=_on("finite_sqrt", lambda known: known.low > 4 / _HUGE))
def sqrt_away_from_zero(x: Array) -> Array:
    return 2 * _kernel("finite_sqrt", 0.25 * x)


@decomposition("rsqrt", when=_on("finite_rsqrt"))
def rsqrt(x: Array) -> Array:
    """The kernel gives NaN for zero and for infinity."""
    return 1 / lax.sqrt(x)


@functools.cache
def _period(exponent: int) -> tuple[float, float]:
    """The short float just below `2^exponent` that is nearest to whole turns, and by how much."""
    unit = Fraction(2) ** (exponent - _PERIOD_BITS)
    periods = (unit * n for n in range(2 ** (_PERIOD_BITS - 1), 2**_PERIOD_BITS))
    excess = {period: period - round(period / _TURN) * _TURN for period in periods}
    best = min(excess, key=lambda period: abs(excess[period]))
    return float(best), float(excess[best])


def _reduced(x: Array, bits: int) -> Array:
    """A small angle that is whole turns away from `x`, which is below `2^bits`."""
    rest, excess = x, lax.full_like(x, 0)
    for exponent in reversed(range(10, bits, _COUNT_BITS - 2)):
        period, by = _period(exponent)
        count = lax.floor(rest * (1 / period) + 0.5)
        rest, excess = rest - count * period, excess + count * by
    return where(lax.abs(x) < _LARGEST_ANGLE, x, rest + excess)


def _within_one(name: str, x: Array) -> Array:
    """The kernels overshoot by a rounding error, which makes an arccosine of the result NaN."""
    y = _kernel(name, x)
    clipped = binary("minimum", binary("maximum", y, like(y, -1)), like(y, 1))
    return clipped + 0 * y  # Clipping drops NaN.


def _periodic(name: str, bits: int, x: Array) -> Array:
    return _within_one(name, _reduced(x, bits))


for _op, _name in (("sin", "small_sin"), ("cos", "small_cos")):
    decomposition(_op, when=_on(_name))(functools.partial(_periodic, _name, 128))
    # As of an int32 position times a frequency.
    decomposition(_op, when=_on(_name, lambda known: known.magnitude < 2**34))(
        functools.partial(_periodic, _name, 34)
    )
    decomposition(_op, when=_on(_name, lambda known: known.magnitude < _LARGEST_ANGLE))(
        functools.partial(_within_one, _name)
    )

for _op, _name, _fits in (
    ("exp", "finite_exp", lambda known: known.high < _LARGEST_EXPONENT and not known.nan),
    ("log", "finite_log", lambda known: _is_ordinary(known) and not known.nan),
    ("sqrt", "finite_sqrt", _is_ordinary),
    ("rsqrt", "finite_rsqrt", lambda known: _is_ordinary(known) and known.low > 0),
):
    decomposition(_op, when=_on(_name, _fits))(functools.partial(_kernel, _name))
