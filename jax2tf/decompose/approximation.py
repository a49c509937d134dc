"""Building blocks of the floating-point decompositions.

Users' own graph tools may reassociate sums with constants, so nothing here or in its users may rely
on the rounding of an expression such as `(1 + x) - 1`.
"""

import functools
from collections.abc import Callable, Sequence

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array, lax

from jax2tf.frontend.trees import Function, Tree

_NODES = 512


def choose(condition: Array, if_true: Tree, if_false: Tree) -> Array:
    """`jnp.where`, with a Python number taking the other branch's dtype before it is traced."""
    dtype = (if_true if isinstance(if_true, Array) else if_false).dtype
    return jnp.where(condition, jnp.asarray(if_true, dtype), jnp.asarray(if_false, dtype))


def is_negative(x: Array) -> Array:
    """Whether the sign bit is set, that of a zero included. It needs no bitcast."""
    return (x < 0) | (1 / x < 0)


def flip_sign(value: Array, x: Array) -> Array:
    """`value`, negated where the sign bit of `x` is set."""
    return choose(is_negative(x), -value, value)


@functools.cache
def jax_value_at(function: Function, *operands: str) -> float:
    """The installed JAX's value of `function` at an edge case on which versions differ.

    The operands are text, so that the cache keeps "0" and "-0" apart.
    """
    with jax.ensure_compile_time_eval():
        return float(function(*map(np.float32, operands)))


def horner(x: Array, coefficients: Sequence[Tree]) -> Array:
    """Evaluate a polynomial by Horner's rule. The constant coefficient comes first."""
    total: Array = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def power_series(x: Array, coefficient: Callable[[int], float], radius: float) -> Array:
    """Sum a power series, with as many terms as the dtype of `x` needs for `|x| <= radius`."""
    negligible = float(jnp.finfo(x.dtype).eps) / 4
    count = 2
    while abs(coefficient(count)) * radius**count > negligible:
        count += 1
    return horner(x, [coefficient(power) for power in range(count)])


def chebyshev_fit(
    function: Callable[[np.ndarray], np.ndarray], x: Array, low: float, high: float
) -> Array:
    """Approximate a smooth NumPy function on `[low, high]`, to the precision of `x`'s dtype."""
    coefficients = _chebyshev_coefficients(function, low, high, float(jnp.finfo(x.dtype).eps))
    return horner((x - (low + high) / 2) * (2 / (high - low)), coefficients)


@functools.cache
def _chebyshev_coefficients(
    function: Callable[[np.ndarray], np.ndarray], low: float, high: float, eps: float
) -> list[float]:
    """The monomial coefficients of its Chebyshev interpolant, cut where terms fall below `eps`."""
    nodes = np.cos(np.pi * (np.arange(_NODES) + 0.5) / _NODES)
    values = function((low + high) / 2 + nodes * (high - low) / 2)
    series = scipy.fft.dct(values) / _NODES
    series[0] /= 2
    noise = 2 * np.abs(series[_NODES // 2 :]).max()
    negligible = np.abs(series) < max(eps / 2 * np.abs(values).mean(), noise)
    count = np.flatnonzero(negligible[:-1] & negligible[1:])[0]
    return np.polynomial.chebyshev.cheb2poly(series[:count]).tolist()


def quarter_turns(x: Array) -> tuple[Array, Array]:
    """Write `pi * |x|` as `quarter * pi / 2 + angle` modulo a turn, with `|angle| <= pi / 4`."""
    size = lax.abs(x)
    within_turn = size - 2 * lax.floor(size * 0.5)
    nearest = lax.floor(2 * within_turn + 0.5)
    return choose(nearest == 4, 0, nearest), (within_turn - nearest * 0.5) * np.pi
