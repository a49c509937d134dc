"""Minimum and maximum that keep NaN on runtimes whose own ones drop it."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf.decompose.common import Binary
from jax2tf.frontend.trees import Function, Tree


def _pick(beats: Binary, x: Array, y: Array) -> Array:
    return jnp.where(beats(x, y) | lax.ne(x, x), x, y)


maximum = functools.partial(_pick, lax.gt)
minimum = functools.partial(_pick, lax.lt)


def _reduce(pick: Binary, start: float, x: Array, *, axes: Sequence[int]) -> Array:
    return lax.reduce(x, np.array(start, x.dtype), lambda a, b: pick(a, b), axes)


def _pool(pick: Binary, start: float, x: Array, **window: Tree) -> Array:
    return lax.reduce_window(x, np.array(start, x.dtype), lambda a, b: pick(a, b), **window)


# By primitive, what replaces JAX's own lowering inside a StableHLO module.
FORMS: dict[str, Function] = {
    "max": maximum,
    "min": minimum,
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "reduce_max": lambda x, **params: _reduce(maximum, -np.inf, x, **params),
    "reduce_min": lambda x, **params: _reduce(minimum, np.inf, x, **params),
    "reduce_window_max": lambda x, **params: _pool(maximum, -np.inf, x, **params),
    "reduce_window_min": lambda x, **params: _pool(minimum, np.inf, x, **params),
}
