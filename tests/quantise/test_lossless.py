"""Weights that are narrow in JAX stay so, and the arithmetic is held to float32's tolerance."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needing, normal, ops

import jax2tf

pytestmark = pytest.mark.any_jax

FORMATS = ["savedmodel", needing("tflite"), needing("tfjs")]
W, SCALES = normal(512, 512) / 20, np.exp(normal(512)) / 500


def codes(dtype, top):
    return jnp.asarray(np.clip(np.rint(W * top * 6), -top - 1, top), dtype)


class Tied(nn.Module):
    @nn.compact
    def __call__(self, ids):
        table = nn.Embed(512, 512, dtype=jnp.float32)
        x = nn.LayerNorm()(nn.Dense(512)(table(ids)) * 0.3)
        return table.attend(x)


@pytest.mark.parametrize("to", FORMATS)
def test_bfloat16(to, tmp_path):
    params = jax.jit(Tied().init)(jax.random.key(0), np.int32([1]))
    params = jax.tree.map(lambda w: w.astype(jnp.bfloat16), params)
    report = jax2tf.export(Tied().apply, params, tmp_path / "m", inputs={"ids": "i32[b]"}, to=to)
    assert report.tolerance == 1e-3 and report.max_error < 1e-4 and not report.warnings
    assert report.size_bytes < 1.1 * sum(w.nbytes for w in jax.tree.leaves(params))


BY_BLOCK = np.exp(normal(16, 1, 512)) / 50
SCALED = {
    "int8 before": (codes(jnp.int8, 127), lambda q, x: x @ (q * SCALES), 1),
    "int8 after": (codes(jnp.int8, 127), lambda q, x: x @ q.astype(x.dtype) * SCALES, 1),
    "int8 table": (codes(jnp.int8, 127), lambda q, x: q[x.argmax(1)] * SCALES, 1),
    "int4": (codes(jnp.int4, 7), lambda q, x: x @ (q.astype(x.dtype) * SCALES), 0.5),
    "int4 by block": (
        codes(jnp.int4, 7),
        lambda q, x: x @ (q.astype(x.dtype).reshape(16, 32, 512) * BY_BLOCK).reshape(512, 512),
        0.65,
    ),
}


@pytest.mark.parametrize("to", FORMATS)
@pytest.mark.parametrize("name", SCALED)
def test_integers_times_a_scale(name, to, tmp_path):
    weights, fn, bytes_each = SCALED[name]
    report = jax2tf.export(fn, weights, tmp_path / "m", inputs={"x": "f32[b,512]"}, to=to)
    assert report.tolerance == 1e-3 and report.max_error < 1e-4
    assert not report.warnings
    # Only LiteRT has a dtype of four bits.
    most = {"savedmodel": 1.3, "tflite": bytes_each + 0.05, "tfjs": 1.15}
    assert report.size_bytes < W.size * most[to]


@pytest.mark.needs("tflite")
def test_bfloat16_beyond_float16_is_widened_with_a_warning(tmp_path):
    weights = {"huge": jnp.asarray(W * 1e8, jnp.bfloat16)}
    options = {"inputs": {"x": "f32[b,512]"}, "to": "tflite"}
    report = jax2tf.export(lambda p, x: x @ p["huge"], weights, tmp_path / "m", **options)
    assert (
        report.max_error < 1e-4
        and "bfloat16" in report.warnings[0]
        and "huge" in report.warnings[0]
    )


def test_arithmetic_in_bfloat16_does_loosen_the_tolerance(tmp_path):
    weights = jnp.asarray(W[:8, :8], jnp.bfloat16)
    report = jax2tf.export(
        lambda w, x: x.astype(w.dtype) @ w, weights, tmp_path, inputs={"x": "f32[b,8]"}
    )
    assert report.tolerance == 0.1


def test_a_narrow_weight_is_laid_out_before_it_is_widened():
    weights = jnp.asarray(W, jnp.bfloat16)
    counts = ops(lambda x: x + weights.astype(x.dtype).T, W)
    assert counts == {"cast": 1, "add": 1}
