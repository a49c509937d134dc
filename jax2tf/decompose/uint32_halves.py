"""Arithmetic on uint32 words, each held as its upper and lower 16 bits in two int32 arrays.

No intermediate value exceeds 2^24, so this is exact on WebGL, which holds integers in floats.
"""

from collections.abc import Callable
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from jax2tf.decompose import bits
from jax2tf.decompose.approximation import choose
from jax2tf.decompose.bits import BYTE, HALF, small_divmod, small_mul
from jax2tf.decompose.common import take
from jax2tf.frontend.trees import Function
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

# Keeps an estimated quotient below the true one, however a GPU rounds its division.
_UNDERESTIMATE = np.float32(1 - 2**-19)


class Word(NamedTuple):
    high: Array
    low: Array


decomposition("upper_half")(lambda x: bits.unsigned_halves(x.astype(np.int32))[0])
decomposition("lower_half")(lambda x: bits.unsigned_halves(x.astype(np.int32))[1])
decomposition("join_halves")(lambda high, low: bits.from_halves(high, low).astype(np.uint32))


def _propagate_carry(high: Array, low: Array) -> Word:
    """The word `high * 2^16 + low` modulo 2^32, from halves that may have overflowed."""
    carry, low = small_divmod(low, HALF)
    return Word(small_divmod(high + carry, HALF)[1], low)


def _choose(condition: Array, x: Word, y: Word) -> Word:
    return Word(*(choose(condition, a, b) for a, b in zip(x, y)))


def _add(x: Word, y: Word) -> Word:
    return _propagate_carry(x.high + y.high, x.low + y.low)


def _subtract(x: Word, y: Word) -> Word:
    return _propagate_carry(x.high - y.high + (HALF - 1), x.low - y.low + HALF)


def _product_of_halves(a: Array, b: Array) -> Word:
    upper, lower = (small_mul(a, byte) for byte in small_divmod(b, BYTE))
    high, middle = small_divmod(upper, BYTE)
    return _propagate_carry(high, small_mul(middle, BYTE) + lower)


def _multiply(x: Word, y: Word) -> Word:
    high, low = _product_of_halves(x.low, y.low)
    crossed = _product_of_halves(x.high, y.low).low + _product_of_halves(x.low, y.high).low
    return _propagate_carry(high + crossed, low)


def _less(x: Word, y: Word) -> Array:
    return choose(x.high == y.high, x.low - y.low, x.high - y.high) < 0


def _equal(x: Word, y: Word) -> Array:
    return (x.high == y.high) & (x.low == y.low)


def _as_float(x: Word) -> Array:
    return x.high.astype(np.float32) * HALF + x.low.astype(np.float32)


def _remainder(x: Word, y: Word) -> Word:
    """`x % y` by two float estimates of 18 quotient bits each. As in JAX, `x % 0` is `x`."""
    divisor = jnp.maximum(_as_float(y), 1)
    for _ in range(2):
        estimate = jnp.floor(_as_float(x) / divisor * _UNDERESTIMATE)
        high = jnp.floor(estimate * (1 / HALF))
        quotient = Word(high.astype(np.int32), (estimate - high * HALF).astype(np.int32))
        x = _subtract(x, _multiply(quotient, y))
    return _choose(_less(x, y), x, _subtract(x, y))


def _sum_less_common_bits(times: int) -> Callable[[Word, Word], Word]:
    """`a + b - times * (a & b)`, which is `or` for 1 and `xor` for 2."""

    def of_halves(a: Array, b: Array) -> Array:
        return small_mul(bits.and_of_halves(a, b), -times) + a + b

    return lambda x, y: Word(*map(of_halves, x, y))


def _shift_amounts(count: Word) -> tuple[Array, Array, Array]:
    """A shift as whole halves (two at most) and `n` bits: the halves, `2^n` and `2^(16 - n)`."""
    halves, rest = small_divmod(choose((count.high > 0) | (count.low > 32), 32, count.low), 16)
    powers = 2 ** np.arange(17, dtype=np.int32)
    return halves, take(powers, rest), take(powers, 16 - rest)


def _shift_by_halves(halves: Array, staying: Array, leading: Array) -> tuple[Array, Array]:
    """Shift by whole halves, so that `leading` moves into the place of `staying`."""
    far = choose(halves == 0, staying, choose(halves == 1, leading, 0))
    return far, choose(halves == 0, leading, 0)


def _shift_left(x: Word, count: Word) -> Word:
    halves, factor, kept = _shift_amounts(count)
    spilled, low = small_divmod(x.low, kept)
    high = small_mul(small_divmod(x.high, kept)[1], factor) + spilled
    return Word(*_shift_by_halves(halves, high, small_mul(low, factor)))


def _shift_right(x: Word, count: Word) -> Word:
    halves, divisor, kept = _shift_amounts(count)
    high, spilled = small_divmod(x.high, divisor)
    low = small_divmod(x.low, divisor)[0] + small_mul(spilled, kept)
    return Word(*_shift_by_halves(halves, low, high)[::-1])


def _convert(x: Word, *, new_dtype: np.dtype) -> Array | None:
    if new_dtype == np.float32:
        return _as_float(x)
    return x.low.astype(new_dtype) if new_dtype.kind in "iu" and new_dtype.itemsize < 4 else None


def _bitcast(x: Word, *, new_dtype: np.dtype) -> Array | None:
    return bits.float_from_halves(*x) if new_dtype == np.float32 else None


# By primitive. Each takes words and the primitive's parameters, and may return None to decline.
ARITHMETIC: dict[str, Function] = {
    "add": _add,
    "sub": _subtract,
    "mul": _multiply,
    "rem": _remainder,
    # As int32 ops, which have short forms for the masks that unpack weights.
    "and": lambda x, y: Word(x.high & y.high, x.low & y.low),
    "or": _sum_less_common_bits(1),
    "xor": _sum_less_common_bits(2),
    "not": lambda x: Word(HALF - 1 - x.high, HALF - 1 - x.low),
    "shift_left": _shift_left,
    "shift_right_logical": _shift_right,
    "eq": _equal,
    "ne": lambda x, y: ~_equal(x, y),
    "lt": _less,
    "gt": lambda x, y: _less(y, x),
    "le": lambda x, y: ~_less(y, x),
    "ge": lambda x, y: ~_less(x, y),
    "max": lambda x, y: _choose(_less(x, y), y, x),
    "min": lambda x, y: _choose(_less(x, y), x, y),
    "convert_element_type": _convert,
    "bitcast_convert_type": _bitcast,
}
