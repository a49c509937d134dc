"""Work that leaves a scan, and steps that are joined: the same numbers from fewer ops."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from helpers import each_format, lowered, needing, normal
from jax import lax, random

import jax2tf
from jax2tf.backends.tensorflow.targets import plain_tensorflow

X, W = normal(24, 3, 4), normal(4, 4) / 2


def in_last_loop(graph):
    loop = [node for node in graph.nodes if node.op == "while"][-1]
    return [node.op for node in loop.regions[1].walk()]


def noisy(x, reverse=False):
    def step(state, row):
        h, key, count = state
        key, own = random.split(key)
        noise = random.normal(own, h.shape) + random.uniform(random.fold_in(own, count))
        gate = jnp.exp(-jnp.square(row.T[::2].T)).sum(1, keepdims=True)
        wide = jnp.einsum("ab,ac->abc", row, jnp.concatenate(jnp.split(row, 2, 1)[::-1], 1))
        return (jnp.tanh(h @ W) * gate + noise, key, count + 1), (h, wide.max(1) * h, count)

    start = jnp.ones_like(x[0]), random.key(jnp.int32(x[0, 0, 0] > 0)), 7
    (h, key, count), stacked = lax.scan(step, start, x, reverse=reverse)
    return h, random.key_data(key), count, stacked


@pytest.mark.parametrize("reverse", [pytest.param(False, marks=pytest.mark.slow), True])
def test_noise_and_gates_are_computed_before_the_loop(reverse):
    body = in_last_loop(lowered(lambda x: noisy(x, reverse), X))
    assert "tanh" in body and not {"xor", "exp", "largest"} & set(body)


def test_large_steps_stay_in_the_loop():
    def fn(x):
        return lax.scan(lambda h, row: (h * jnp.exp(jnp.sin(jnp.cos(-row * row))), None), x[0], x)[
            0
        ]

    assert "exp" in in_last_loop(lowered(fn, normal(4, 2**15)))


@pytest.mark.parametrize("reverse", [False, True])
def test_steps_are_joined(reverse):
    def fn(x):
        return lax.scan(
            lambda h, row: (y := h * row[0] + row[1], (y, y.sum())),
            x[0],
            (x, x[:, 0, 0]),
            reverse=reverse,
        )

    body = in_last_loop(lowered(fn, X, target=plain_tensorflow()))
    assert (body.count("mul"), body.count("take"), body.count("set_rows")) == (6, 2, 2)


@pytest.mark.parametrize("to", each_format())
def test_steps_are_joined_with_a_dynamic_batch(to, tmp_path):
    def fn(_, x):
        return lax.scan(lambda h, row: (jnp.tanh(h @ W + row), h), x[0], x)

    assert jax2tf.export(fn, None, tmp_path / "m", inputs={"x": "f32[24,b,4]"}, to=to).verified


@pytest.mark.any_jax
@pytest.mark.parametrize(
    "to",
    [
        needing("tflite"),
        pytest.param("savedmodel", marks=pytest.mark.slow),
        pytest.param("tfjs", marks=[pytest.mark.slow, pytest.mark.needs("tfjs")]),
    ],
)
def test_noise_with_a_dynamic_batch(to, tmp_path):
    def fn(_, x):
        return noisy(x)[::2]

    assert jax2tf.export(fn, None, tmp_path / "m", inputs={"x": "f32[24,b,4]"}, to=to).verified


def test_an_activation_gets_a_bias_to_fuse_behind_and_zeros_stay():
    def fn(x):
        y = jax.nn.relu(
            lax.conv_general_dilated(
                x, W[None, None], (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC")
            )
        )
        return y, (y > 0).astype(y.dtype)

    target = dataclasses.replace(plain_tensorflow(), assume_finite=True)
    graph = lowered(fn, X[None] * (X[None, ..., :1] > 0), target=target)
    assert [node.op for node in graph.nodes][:3] == ["conv2d", "bias_add", "relu"]
