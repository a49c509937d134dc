"""Primitives that are defined by how floating-point numbers round."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf.decompose.approximation import choose
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("fmuladd")
def fmuladd(a: Array, b: Array, c: Array) -> Array:
    return a * b + c


def _split_mantissa(x: Array) -> tuple[Array, Array]:
    """Split a float in two by Veltkamp's method, so that products of the halves are exact."""
    scaled = x * 2.0 ** (jnp.finfo(x.dtype).nmant // 2 + 1) + x
    high = scaled - (scaled - x)
    return high, x - high


@decomposition("fma")
def fma(a: Array, b: Array, c: Array) -> Array:
    """`a * b + c` within one ulp, as a compensated sum of exact partial products.

    No product rounds, so it does not matter which of them a compiler fuses with a sum.
    """
    (a_high, a_low), (b_high, b_low) = _split_mantissa(a), _split_mantissa(b)
    total, errors = c, []
    for term in (a_high * b_high, a_high * b_low + a_low * b_high, a_low * b_low):
        previous, total = total, total + term
        added = total - previous
        errors.append((previous - (total - added)) + (term - added))
    fused = total + (errors[0] + errors[1] + errors[2])
    # The halves lose infinities and the sign of a zero.
    unfused = choose(jnp.isinf(c) & lax.is_finite(a) & lax.is_finite(b), c, a * b + c)
    return choose(lax.is_finite(fused) & (a != 0) & (b != 0), fused, unfused)


def _sign_and_magnitude(x: Array) -> tuple[Array, Array]:
    """The sign bit, in place, and the other bits, as signed integers of the same width."""
    integer = np.dtype(f"int{jnp.finfo(x.dtype).bits}")
    bits = lax.bitcast_convert_type(x, integer)
    sign = choose(bits < 0, np.iinfo(integer).min, jnp.zeros((), integer))
    return sign, bits - sign


@decomposition("nextafter")
def nextafter(x: Array, toward: Array) -> Array:
    sign, size = _sign_and_magnitude(x)
    goal_sign, goal_size = _sign_and_magnitude(toward)
    sign = choose(size == 0, goal_sign, sign)
    same_side = sign == goal_sign
    stepped = choose(same_side & (goal_size > size), size + 1, size - 1)
    bits = sign + choose(same_side & (goal_size == size), size, stepped)
    result = lax.bitcast_convert_type(bits, x.dtype)
    return choose(jnp.isnan(x) | jnp.isnan(toward), np.nan, result)


@decomposition("reduce_precision")
def reduce_precision(x: Array, *, exponent_bits: int, mantissa_bits: int) -> Array:
    info = jnp.finfo(x.dtype)
    dropped = info.nmant - mantissa_bits
    if dropped <= 0 and exponent_bits >= info.nexp:
        return x
    sign, size = _sign_and_magnitude(x)

    def constant(value: int) -> np.ndarray:
        return np.array(value, size.dtype)

    if dropped > 0:
        # Round to nearest, ties to even.
        kept = size >> constant(dropped)
        odd = kept - ((kept >> constant(1)) << constant(1))
        size = (size + odd + constant(2 ** (dropped - 1) - 1)) >> constant(dropped)
        size = size << constant(dropped)
    if exponent_bits < info.nexp:
        bias, reach = 2 ** (info.nexp - 1) - 1, 2 ** (exponent_bits - 1) - 1
        infinity = constant((2**info.nexp - 1) << info.nmant)
        size = choose(size >= constant((bias + reach + 1) << info.nmant), infinity, size)
        size = choose(size < constant((bias - reach + 1) << info.nmant), 0, size)
    return choose(jnp.isnan(x), x, lax.bitcast_convert_type(sign + size, x.dtype))
