"""The negative of zero is negative on LiteRT, as it is in JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from litert_files import export, run

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]


def test_what_depends_on_the_sign_of_zero(tmp_path):
    """`jax.random.binomial` sums the waits until they pass its count, and hangs on -inf."""

    def fn(_, p):
        return {"wait": -1 / jnp.log1p(-p), "angle": jnp.arctan2(-p, -1.0)}

    report, p = export(fn, None, tmp_path, {"p": "float32[3]"}), np.float32([0, 0.25, 0.5])
    for name, want in jax.jit(fn)(None, p).items():
        np.testing.assert_allclose(run(report, p=p)[name], want, 1e-5)
