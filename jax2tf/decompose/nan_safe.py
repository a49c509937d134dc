"""Minimum and maximum that keep NaN on runtimes whose own ones drop it."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def _pick(beats: Callable[[Array, Array], Array], x: Array, y: Array) -> Array:
    return jnp.where(beats(x, y) | lax.ne(x, x), x, y)


maximum = functools.partial(_pick, lax.gt)
minimum = functools.partial(_pick, lax.lt)


def _reduce(pick: Callable[..., Array], start: float, x: Array, *, axes: Sequence[int]) -> Array:
    return lax.reduce(x, np.array(start, x.dtype), lambda a, b: pick(a, b), axes)


def _pool(pick: Callable[..., Array], start: float, x: Array, **window: Any) -> Array:
    return lax.reduce_window(x, np.array(start, x.dtype), lambda a, b: pick(a, b), **window)


# By the primitive that each stands in for, inside a StableHLO module.
FORMS: dict[str, Callable[..., Array]] = {
    "max": lambda x, y: maximum(x, y),
    "min": lambda x, y: minimum(x, y),
    "clamp": lambda low, x, high: minimum(maximum(x, low), high),
    "reduce_max": lambda x, **params: _reduce(maximum, -np.inf, x, **params),
    "reduce_min": lambda x, **params: _reduce(minimum, np.inf, x, **params),
    "reduce_window_max": lambda x, **params: _pool(maximum, -np.inf, x, **params),
    "reduce_window_min": lambda x, **params: _pool(minimum, np.inf, x, **params),
}
