"""On WebGL, in Chromium: JAX's answer, or a call that fails and says why."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, written
from tfjs_page import on_page

pytestmark = [pytest.mark.needs("browser"), pytest.mark.any_jax]

TABLE = normal(5, 2)
SMALL, LARGE = np.int32([3, 4000]), np.int32([3, 2**24 + 1])


def doubled(n):
    return jax.lax.fori_loop(0, 8, lambda _, x: x + x + 1, n) % 7


# By name: a function, an input that WebGL can hold throughout, and one that it cannot.
INTEGERS = {
    "input": (lambda n: n % 10, SMALL, LARGE),
    "product": (lambda n: n * n % 1000, SMALL, np.int32([3, 5001])),
    "sum": (jnp.sum, SMALL, np.int32([2**23 + 1, 2**23])),
    "loop": (doubled, SMALL, np.int32([3, 2**17])),
    "seed": (lambda n: jax.random.uniform(jax.random.key(n[1]), (2,)), SMALL, LARGE),
    # Rounding changes none of these.
    "lookup": (lambda n: jnp.asarray(TABLE)[n] * (n != 0)[:, None] + n[:, None] / 2**24, LARGE),
}


def test_an_integer_that_would_be_rounded_fails_the_call(tmp_path):
    calls, wanted = [], []
    for name, (fn, fine, *too_large) in INTEGERS.items():
        written(lambda _, n, fn=fn: fn(n), {"n": fine}, tmp_path / name, "tfjs")
        calls += [(name, "webgl", {"n": fine})]
        calls += [(name, backend, {"n": n}) for n in too_large for backend in ("wasm", "webgl")]
        wanted += [fn(fine), *(each for n in too_large for each in (fn(n), None))]
    outcomes = on_page(tmp_path, calls, cpu_forward=True)
    for call, want, (got, error, _) in zip(calls, wanted, outcomes, strict=True):
        if want is None:
            assert "WebGL rounds; use the wasm backend" in str(error), call
        else:
            np.testing.assert_allclose(got["output"], want, 1e-6, err_msg=str(call))


def test_quotients_of_zeros_and_infinities(tmp_path):
    def fn(_, x):
        x = x * 1e30 * x
        return x[:, None] / -x

    x = np.float32([0, 1e-15, 2e-15, 1e30])
    written(fn, {"x": x}, tmp_path / "m", "tfjs")
    calls = [("m", backend, {"x": x}) for backend in ("wasm", "webgl")]
    for got, *_ in on_page(tmp_path, calls, cpu_forward=True):
        np.testing.assert_allclose(np.abs(got["output"]), np.abs(fn(None, jnp.asarray(x))), 1e-6)
