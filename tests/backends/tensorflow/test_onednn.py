"""Forms for oneDNN: the ops, the numbers, and near misses.

The numbers test oneDNN's faults only on a CPU where TensorFlow uses it; the ops, anywhere.
"""

import os
import platform
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_matches_jax, assert_trees_close, normal
from jax import lax

import jax2tf
from jax2tf import dims
from jax2tf.backends.tensorflow import compat

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]
WEIGHTS, BIAS = normal(12, 12, seed=1) / 3, normal(12, seed=2)


def layer(x, bias):
    return jnp.tanh(x @ WEIGHTS + bias)


def recurrent(x, bias):
    return lax.scan(lambda state, _: (layer(state, bias), None), x, length=5)[0]


@pytest.mark.parametrize("fn", [recurrent, lambda x, _: recurrent(x, BIAS)], ids=["live", "fixed"])
def test_a_bias_in_a_loop_is_kept_from_its_matmul(fn, monkeypatch):
    monkeypatch.setattr(compat, "uses_onednn", lambda: True)
    calls = [(normal(rows, 12), BIAS) for rows in (1, 40)]
    counts = assert_matches_jax(fn, *calls, shapes=["b, 12", None])
    assert (counts["MatMul"], counts["BiasAdd"], counts["Sub"]) == (1, 0, 1)


@pytest.mark.parametrize(
    ("fn", "rows", "mode", "is_on"),
    [
        (recurrent, 4, "plain", False),
        (recurrent, 33, "plain", True),
        (recurrent, 4, "xla", True),
        (layer, 4, "plain", True),
    ],
    ids=["without oneDNN", "many rows", "compiled", "no loop"],
)
def test_otherwise_the_bias_stays_with_its_matmul(fn, rows, mode, is_on, monkeypatch):
    monkeypatch.setattr(compat, "uses_onednn", lambda: is_on)
    counts = assert_matches_jax(fn, (normal(rows, 12), BIAS), mode=mode)
    assert (counts["BiasAdd"], counts["Sub"]) == (1, 0)


@pytest.mark.parametrize("is_on", [False, True])
def test_an_export_suits_the_machine_that_makes_it(is_on, tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "uses_onednn", lambda: is_on)
    report = jax2tf.export(
        lambda bias, x: recurrent(x, bias), BIAS, tmp_path / "model", inputs={"x": "f32[b,12]"}
    )
    assert ("BiasAdd" in report.op_counts) != is_on
    assert report.max_error < 1e-5


def test_a_plain_function_under_jit_compile_still_keeps_nan(monkeypatch):
    monkeypatch.setattr(compat, "uses_onednn", lambda: True)
    largest = tf.function(jax2tf.convert(jnp.max, enable_xla=False), jit_compile=True)
    assert jnp.isnan(largest(tf.constant([1.0, float("nan"), 2.0])).numpy())


def test_rows_that_have_no_value_for_one_example_are_not_few():
    batch, steps = jax.export.symbolic_shape("b, t", constraints=["t >= 2"])
    assert dims.for_one_example(4 * batch + steps) == 5
    assert dims.for_one_example(batch // (steps - 1)) == float("inf")


@pytest.mark.skipif(platform.machine() != "x86_64", reason="other builds may have no oneDNN")
@pytest.mark.slow
@pytest.mark.parametrize("setting", [False, True])
def test_tensorflow_says_whether_onednn_is_on(setting):
    result = subprocess.run(
        [
            sys.executable,
            "-c",
            "from jax2tf.backends.tensorflow.compat import uses_onednn; print(uses_onednn())",
        ],
        env={**os.environ, "TF_ENABLE_ONEDNN_OPTS": str(int(setting))},
        capture_output=True,
        text=True,
        check=True,
        timeout=120,
    )
    assert result.stdout.strip() == str(setting)


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: jnp.maximum(x, 3 * x),
        lambda x: jnp.maximum(x / 0.25, x),
        lambda x: jnp.maximum(x, x + x),
        lambda x: jnp.maximum(x, 0.7 * (3 * x)),
        lambda x: jnp.maximum(x, 0 * x),
        lambda x: lax.clamp(3 * x, x, 5.0),
    ],
)
def test_a_maximum_that_is_no_leaky_relu_is_not_taken_for_one(fn):
    x = np.float32([-2, 0.5, 3, np.inf, -np.inf, np.nan])
    assert assert_matches_jax(fn, (x,))["Maximum"] == 0


def test_a_slope_that_the_caller_makes_constant_is_not_taken_for_a_leak():
    rectify = jax2tf.convert(lambda x, slope: jnp.maximum(x, slope * x), enable_xla=False)
    got = tf.function(lambda x: rectify(x, tf.constant(3.0)))(tf.constant([-1.0, 1.0]))
    assert got.numpy().tolist() == [-1, 3]


@pytest.mark.parametrize(
    "fn", [lambda x: jnp.maximum(x, 0.2 * x), lambda x: jnp.maximum(2 * x, jnp.sin(x))]
)
def test_other_maxima_keep_their_kernel(fn):
    assert assert_matches_jax(fn, (BIAS,))["Maximum"] == 1


@pytest.mark.parametrize("padding", ["VALID", "SAME"])
@pytest.mark.parametrize("axis", [0, 1, -1], ids=["batch", "spatial", "channels"])
@pytest.mark.parametrize("layout", [("NHWC", "HWIO", "NHWC"), ("NDHWC", "DHWIO", "NDHWC")])
def test_padding_is_not_lost_in_a_convolution(layout, axis, padding):
    spatial = len(layout[0]) - 2
    edges = [(0, 0)] * (spatial + 2)
    edges[axis] = (1, 2)

    def fn(x):
        x = jnp.pad(x, edges)
        kernel = normal(*[3] * spatial, x.shape[-1], 4) / 8
        return lax.conv_general_dilated(x, kernel, [1] * spatial, padding, dimension_numbers=layout)

    assert assert_matches_jax(fn, (normal(2, *[5] * spatial, 3),))["Pad"] == 0


def test_softmax_spreads_nan_over_its_row():
    x = normal(4, 12)
    x[0, 0], x[1, 5], x[2, 11] = np.nan, np.inf, -np.inf
    counts = assert_matches_jax(jax.nn.softmax, (x,))
    assert (counts["Softmax"], counts["RealDiv"]) == (1, 1)
    assert assert_matches_jax(jax.nn.softmax, (x,), mode="xla")["RealDiv"] == 0


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_after_a_matmul_keeps_infinity(approximate):
    x = normal(3, 12)
    x[0, 0] = np.inf
    assert_matches_jax(lambda x: jax.nn.gelu(x @ WEIGHTS + BIAS, approximate), (x,))


def test_weights_that_onednn_can_pack_lie_in_the_graph_once(tmp_path, monkeypatch):
    monkeypatch.setattr(compat, "uses_onednn", lambda: True)
    weights, x = normal(1024, 1024) / 32, normal(3, 1024)
    report = jax2tf.export(lambda w, x: x @ w, weights, tmp_path, inputs={"x": "f32[b,1024]"})
    assert (
        weights.nbytes
        < (tmp_path / "saved_model.pb").stat().st_size
        < report.size_bytes
        < 1.05 * weights.nbytes
    )
    assert_trees_close(tf.saved_model.load(tmp_path)(x), x @ weights, 1e-4)


def test_a_small_convolutions_weights_are_constants_under_onednn(tmp_path, monkeypatch):
    def fn(w, x):
        return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))

    for onednn in (True, False):
        monkeypatch.setattr(compat, "uses_onednn", lambda onednn=onednn: onednn)
        path, inputs = tmp_path / str(onednn), {"x": "f32[b,4,4,16]"}
        jax2tf.export(fn, normal(3, 3, 16, 16), path, inputs=inputs)
        assert len(tf.saved_model.load(path).constants) == (0 if onednn else 1)
