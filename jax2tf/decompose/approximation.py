"""Building blocks of the floating-point decompositions.

Users' own graph tools may reassociate sums with constants, so nothing here or in its users may rely
on the rounding of an expression such as `(1 + x) - 1`.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy.fft
from jax import Array, lax

_NODES = 512


def choose(condition: Array, if_true: Any, if_false: Any) -> Array:
    """`jnp.where`, with a Python number taking the other branch's dtype before it is traced."""
    dtype = (if_true if isinstance(if_true, Array) else if_false).dtype
    return jnp.where(condition, jnp.asarray(if_true, dtype), jnp.asarray(if_false, dtype))


def is_negative(x: Array) -> Array:
    """The sign bit, that of a zero included, without a bitcast."""
    return (x < 0) | (1 / x < 0)


def times_sign(value: Array, x: Array) -> Array:
    return choose(is_negative(x), -value, value)


@functools.cache
def answer_of_jax(function: Callable[..., Array], *operands: str) -> float:
    """The value at an edge on which versions of JAX differ. Text keeps "0" and "-0" apart."""
    with jax.ensure_compile_time_eval():
        return float(function(*map(np.float32, operands)))


def horner(x: Array, coefficients: Sequence[Any]) -> Array:
    """The polynomial with these coefficients, the constant one first."""
    total = coefficients[-1]
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


def power_series(x: Array, coefficient: Callable[[int], float], radius: float) -> Array:
    """A series with as many terms as the dtype of `x` can tell apart for `|x| <= radius`."""
    negligible = float(jnp.finfo(x.dtype).eps) / 4
    count = 2
    while abs(coefficient(count)) * radius**count > negligible:
        count += 1
    return horner(x, [coefficient(power) for power in range(count)])


def fitted(
    function: Callable[[np.ndarray], np.ndarray], x: Array, low: float, high: float
) -> Array:
    """A smooth NumPy function on `[low, high]`, as a polynomial as precise as the dtype of `x`."""
    coefficients = _chebyshev_fit(function, low, high, float(jnp.finfo(x.dtype).eps))
    return horner((x - (low + high) / 2) * (2 / (high - low)), coefficients)


@functools.cache
def _chebyshev_fit(
    function: Callable[[np.ndarray], np.ndarray], low: float, high: float, eps: float
) -> list[float]:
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
