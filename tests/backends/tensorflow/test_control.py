"""Loops and branches in a plain graph."""

import jax.numpy as jnp
import pytest
from helpers import assert_matches_jax, normal
from jax import lax


@pytest.mark.any_jax
@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.float8_e5m2])
def test_float8_is_carried_and_captured(dtype):
    def fn(x):
        y = x.astype(dtype)

        def step(i, c):
            return lax.cond(i % 2 == 0, lambda: c * y, lambda: -c)

        return lax.fori_loop(0, 3, step, y).astype(x.dtype)

    assert_matches_jax(fn, (normal(5),))
