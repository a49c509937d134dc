"""Bit operations from int32 arithmetic, for runtimes that have none.

Only what is exact on TF.js's cpu and wasm backends alike is used:

- Sums and differences wrap; comparisons, selections and look-ups are exact.
- `small_mul` wraps provided that the true product is a double, as cpu computes it in doubles.
- `floor_div` is exact below 2^24 and an estimate above, as wasm computes it in float32.
- Neg and Abs go through float32, so a negation is written `0 - x`.

WebGL holds integers in floats, so small operands should not give large intermediate values.
"""

import functools
import math
from collections.abc import Callable

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf.decompose.approximation import choose, is_negative
from jax2tf.decompose.common import elementwise, lacks, on_dtype, take
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_MIN = np.int32(-(2**31))
_NIBBLE, BYTE, HALF, _MANTISSA = 2**4, 2**8, 2**16, 2**23
_INFINITY_BITS, _NAN_BITS = 0x7F800000, 0x7FC00000


_for_int32 = functools.partial(decomposition, when=on_dtype(lambda dtype: dtype == np.int32))


def small_mul(a: Array, b: ArrayLike) -> Array:
    """`a * b` modulo 2^32, where the true product fits in a double."""
    return elementwise("small_mul", a, jnp.asarray(b, np.int32))


def _floor_div(a: Array, b: ArrayLike) -> Array:
    return elementwise("floor_div", a, jnp.asarray(b, np.int32))


def small_divmod(x: Array, divisor: Array | int) -> tuple[Array, Array]:
    """Quotient and remainder: exact below 2^24, and above that an estimate and what it leaves."""
    quotient = _floor_div(x, divisor)
    return quotient, x - small_mul(quotient, divisor)


def _signed_halves(x: Array) -> tuple[Array, Array]:
    """The signed upper and the unsigned lower 16 bits."""
    estimate, remainder = small_divmod(x, HALF)
    correction, low = small_divmod(remainder, HALF)
    return estimate + correction, low


def unsigned_halves(x: Array) -> tuple[Array, Array]:
    """The upper and the lower 16 bits, each from 0 to 65,535."""
    high, low = _signed_halves(x)
    return choose(high < 0, high + HALF, high), low


def from_halves(high: Array, low: Array) -> Array:
    return small_mul(choose(high < HALF // 2, high, high - HALF), HALF) + low


def wrapping_multiply(a: Array, b: Array) -> Array:
    """`a * b` modulo 2^32."""
    high, low = _signed_halves(b + HALF // 2)
    return small_mul(a, low - HALF // 2) + small_mul(small_mul(a, high), HALF)


def exact_divide(a: Array, b: Array) -> Array:
    """`a / b` rounded toward zero, for any `b` but 0, by correcting an estimate twice."""
    # Every int32 has a negative magnitude; not every one has a positive magnitude.
    dividend, negative_divisor = choose(a > 0, 0 - a, a), choose(b > 0, 0 - b, b)
    huge = negative_divisor < -(2**30)
    divisor = choose(huge, 1, 0 - negative_divisor)
    quotient = _floor_div(dividend, divisor)
    quotient = quotient + _floor_div(dividend - small_mul(quotient, divisor), divisor)
    # The second estimate is within one of the floor; the ceiling is wanted.
    rest = dividend - small_mul(quotient, divisor)
    quotient = quotient + (rest > 0).astype(np.int32) + (rest > divisor).astype(np.int32)
    quotient = quotient - (rest <= negative_divisor).astype(np.int32)
    quotient = choose(huge, 0 - (dividend <= negative_divisor).astype(np.int32), quotient)
    return choose((a < 0) ^ (b < 0), quotient, 0 - quotient)


@functools.cache
def _and_table(base: int) -> np.ndarray:
    """`a & b` at `a * base + b`. In bytes, which a file stores as such."""
    digits = np.arange(base, dtype=np.uint8)
    return np.bitwise_and.outer(digits, digits).ravel()


def _and_of_two_digits(a: Array, b: Array, base: int) -> Array:
    """`a & b` for operands from 0 to `base**2 - 1`, by a look-up for each digit."""
    high, low = (
        take(_and_table(base), small_mul(row, base) + column).astype(np.int32)
        for row, column in zip(small_divmod(a, base), small_divmod(b, base))
    )
    return small_mul(high, base) + low


def and_of_halves(a: Array, b: Array) -> Array:
    return _and_of_two_digits(a, b, BYTE)


def _low_bits(x: Array, modulus: Array | int) -> Array:
    """`x` modulo a power of two up to 2^23. The first remainder is small, and the second exact."""
    return small_divmod(small_divmod(x, modulus)[1], modulus)[1]


@_for_int32("and")
def bitwise_and(a: Array, b: Array) -> Array:
    return from_halves(*map(and_of_halves, unsigned_halves(a), unsigned_halves(b)))


def _is_byte(x: Value) -> bool:
    known = range_of(x)
    return known.low >= 0 and known.high < BYTE


def _masks_with_byte(node: Node, target: Target) -> bool:
    return node.output.dtype == np.int32 and any(map(_is_byte, node.inputs))


def keeps_low_bits(node: Node, target: Target) -> bool:
    mask = node.inputs[1].const
    if mask is None or mask.dtype != np.int32:
        return False
    return bool(np.all((mask >= 0) & (mask < _MANTISSA) & (mask & (mask + 1) == 0)))


@decomposition("and", when=_masks_with_byte)
def and_with_byte(a: Array, b: Array) -> Array:
    """`a & b` where either is a byte. Its table has 256 entries, and the general one 65,536."""
    return _and_of_two_digits(_low_bits(a, BYTE), _low_bits(b, BYTE), _NIBBLE)


@decomposition("and", when=keeps_low_bits)
def and_with_low_mask(x: Array, mask: Array) -> Array:
    """`x & (2^n - 1)` is `x` modulo `2^n`, which needs no table."""
    return _low_bits(x, mask + 1)


@_for_int32("or")
def bitwise_or(a: Array, b: Array) -> Array:
    return a + b - (a & b)


@_for_int32("xor")
def bitwise_xor(a: Array, b: Array) -> Array:
    return a + b - small_mul(a & b, 2)


@_for_int32("not")
def bitwise_not(x: Array) -> Array:
    return -1 - x


def _power_of_two(exponent: Callable[[int], int], count: Array) -> Array:
    """`2 ** exponent(count)` modulo 2^32, where a count outside the word is taken as 32."""
    table = np.array([2 ** exponent(n) for n in range(33)], np.int64).astype(np.int32)
    return take(table, choose((count < 0) | (count > 32), 32, count))


@_for_int32("shift_left")
def shift_left(x: Array, count: Array) -> Array:
    return small_mul(x, _power_of_two(lambda n: n, count))


@_for_int32("shift_right_arithmetic")
def shift_right_arithmetic(x: Array, count: Array) -> Array:
    high, low = _signed_halves(x)
    high = _floor_div(high, _power_of_two(lambda n: max(n - 16, 0), count))
    high = small_mul(high, _power_of_two(lambda n: max(16 - n, 0), count))
    return high + _floor_div(low, _power_of_two(lambda n: min(n, 16), count))


@_for_int32("shift_right_logical")
def shift_right_logical(x: Array, count: Array) -> Array:
    sign_fill = choose(x < 0, _power_of_two(lambda n: 32 - n, count), 0)
    return lax.shift_right_arithmetic(x, count) + sign_fill


def _doubling_widths(x: Array) -> list[int]:
    return [2**n for n in range(int(math.log2(jnp.iinfo(x.dtype).bits)))]


@decomposition("population_count")
def population_count(x: Array) -> Array:
    """Count set bits by summing ever wider fields in parallel."""
    for width in _doubling_widths(x):
        fields = range(0, jnp.iinfo(x.dtype).bits, 2 * width)
        mask = np.array(sum((2**width - 1) << start for start in fields), x.dtype)
        x = (x & mask) + (lax.shift_right_logical(x, np.array(width, x.dtype)) & mask)
    return x


@decomposition("clz")
def clz(x: Array) -> Array:
    """Count leading zeros by binary search."""
    length = jnp.zeros((), x.dtype)
    for width in reversed(_doubling_widths(x)):
        upper = lax.shift_right_logical(x, np.array(width, x.dtype))
        length, x = choose(upper != 0, length + width, length), choose(upper != 0, upper, x)
    return jnp.iinfo(x.dtype).bits - (length + x)


def _exponent_scales() -> np.ndarray:
    """For each value of a float32's exponent field, the power of two that scales its mantissa."""
    return np.array([2.0 ** max(field - 127, -126) for field in range(255)] + [np.inf], np.float32)


def float_from_halves(high: Array, low: Array) -> Array:
    """The float32 with these upper and lower 16 bits."""
    sign, high = small_divmod(high, HALF // 2)
    field, upper_fraction = small_divmod(high, _MANTISSA // HALF)
    fraction = small_mul(upper_fraction, HALF) + low
    mantissa = choose(field == 0, fraction, fraction + _MANTISSA).astype(np.float32)
    size = mantissa * (1 / _MANTISSA) * take(_exponent_scales(), field)
    return choose((field == 255) & (fraction != 0), math.nan, choose(sign > 0, -size, size))


def _bits_from_float(x: Array) -> Array:
    """The bits of a float32 as an int32, with the exponent found by a logarithm."""
    size = choose(lax.is_finite(x), lax.abs(x), 0)
    # The nearest power of two is the binade's own or the next, however log rounds.
    nearest = jnp.clip(lax.log(size) / math.log(2) + 127.5, 1.0, 254.0).astype(np.int32)
    field = choose((size < take(_exponent_scales(), nearest)) & (nearest > 1), nearest - 1, nearest)
    mantissa = (size / take(_exponent_scales(), field) * _MANTISSA).astype(np.int32)
    bits = choose(jnp.isinf(x), _INFINITY_BITS, small_mul(field - 1, _MANTISSA) + mantissa)
    return choose(jnp.isnan(x), _NAN_BITS, choose(is_negative(x), bits + _MIN, bits))


@decomposition("bitcast_convert_type", when=lacks("bitcast_convert_type"))
def bitcast_convert_type(x: Array, *, new_dtype: np.dtype) -> Array:
    """Bitcast between float32 and 32-bit integers. A NaN loses its sign and payload."""
    words = (np.int32, np.uint32)
    if x.dtype in words and new_dtype == np.float32:
        return float_from_halves(*unsigned_halves(x.astype(np.int32)))
    if x.dtype == np.float32 and new_dtype in words:
        return _bits_from_float(x).astype(new_dtype)
    return NotImplemented
