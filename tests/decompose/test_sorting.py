"""The order of neighbouring floats, on the runtimes that sort by a top-k of keys."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import written
from jax import lax

pytestmark = pytest.mark.any_jax
LIMITS = np.finfo(np.float32)


def neighbours():
    """Runs of consecutive floats around every power of two and at both ends, shuffled."""
    powers = np.arange(1, 256) << 23
    bits = np.concatenate([(powers[:, None] + np.arange(-4, 5)).ravel(), np.arange(4, 9), [0]])
    sizes = bits[bits <= 255 << 23].astype(np.int32).view(np.float32)
    values = np.concatenate([sizes, -sizes, [np.inf, -np.inf, LIMITS.max, 0, -0.0]])
    return np.random.default_rng(0).permutation(values.astype(np.float32))


def orders(_, x):
    with_nan = jnp.concatenate([jnp.float32([np.nan]), x])
    ranked = lax.top_k(with_nan, x.size)[1]
    return jnp.argsort(with_nan), jnp.argsort(with_nan, descending=True), ranked


@pytest.mark.needs("tfjs")
@pytest.mark.parametrize("assume_finite", [True, False])
def test_neighbouring_floats_do_not_tie_on_tfjs(tmp_path, node, assume_finite):
    x, path = neighbours(), tmp_path / "model"
    fn = orders if assume_finite else lambda _, x: orders(_, x)[:2]  # It would refuse the top-k.
    _, entry, _ = written(fn, {"x": x}, path, "tfjs", assume_finite=assume_finite)
    for backend in node.backends:
        outputs = node.run(path, {"x": x}, backend)
        for name, want in zip(entry.outputs, jax.jit(fn)(None, x), strict=True):
            np.testing.assert_array_equal(outputs[name], want, f"{name} on {backend}")


@pytest.mark.needs("tflite")
def test_neighbouring_floats_do_not_tie_on_litert(tmp_path, litert):
    x, path = neighbours(), tmp_path / "model"
    _, entry, _ = written(orders, {"x": x}, path, "tflite")
    outputs = litert.run(path, entry.name, {"x": x})
    for name, want in zip(entry.outputs, jax.jit(orders)(None, x), strict=True):
        np.testing.assert_array_equal(outputs[name], want, name)
