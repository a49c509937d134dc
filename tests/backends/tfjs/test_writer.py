"""The TF.js writer and runner, on TensorFlow graphs written by hand."""

import json

import numpy as np
import pytest
import tensorflow as tf
from helpers import normal

import jax2tf
from jax2tf.backends.tfjs import backend as tfjs_backend
from jax2tf.backends.tfjs import weights as tfjs_weights
from jax2tf.backends.tfjs import writer
from jax2tf.errors import ExportError, InputError
from jax2tf.ir.arrays import ArrayKey

pytestmark = [pytest.mark.needs("tfjs"), pytest.mark.any_jax]


def trace(fn, feeds):
    specs = [tf.TensorSpec((None, *x.shape[1:])[: x.ndim], x.dtype, n) for n, x in feeds.items()]
    return tf.function(fn, autograph=False).get_concrete_function(*specs)


@pytest.fixture
def check(node, tmp_path):
    def check(fn, feeds, tolerance=1e-4, **options):
        function = trace(fn, feeds)
        counts = writer.write(function, tmp_path, **options)
        expected = fn(*map(tf.constant, feeds.values()))
        # Twice, because a weight that is freed by mistake is missed only on the next call.
        for backend in sorted(node.backends * 2):
            actual = node.run(tmp_path, feeds, backend)
            assert actual.keys() == expected.keys()
            for name, value in expected.items():
                np.testing.assert_allclose(
                    actual[name], value, tolerance, tolerance, err_msg=backend + name, strict=True
                )
        return counts

    return check


def test_names_and_outputs_that_are_inputs_constants_or_repeats(check, tmp_path):
    def fn(x, mask, unused):
        y = x * 2
        return {"b": y, "10": y, "2": -x, "myImage": x, "a:b/c": mask, "k": tf.constant([1, 2])}

    x = np.float32([np.nan, np.inf, -1])
    check(fn, {"myImage": x, "Mask": x > 0, "unused": np.int32(3)})
    model = json.loads((tmp_path / "model.json").read_text())
    assert model["userDefinedMetadata"]["structuredOutputKeys"][:2] == ["2", "10"]


@pytest.mark.parametrize("biased", [True, False])
@pytest.mark.parametrize("activation", [tf.nn.relu, tf.nn.relu6, tf.nn.elu, tf.sigmoid])
def test_bias_and_activation_are_fused(check, activation, biased):
    def finish(y):
        return activation(tf.nn.bias_add(y, normal(y.shape[-1])) if biased else y)

    def fn(x):
        padding = [[0, 0], [2, 1], [0, 1], [0, 0]]
        dense = tf.matmul(tf.reshape(x, [-1, 60]), normal(60, 7))
        return {
            "conv": finish(tf.nn.conv2d(x, normal(3, 3, 3, 4), 2, padding)),
            "depthwise": finish(tf.nn.depthwise_conv2d(x, normal(3, 3, 3, 2), [1] * 4, "SAME")),
            "dense": finish(tf.reshape(dense, [-1, 2, 7])),
        }

    counts = check(fn, {"x": normal(2, 8, 5, 3)})
    assert counts.keys() - {"Reshape"} == {
        "_FusedConv2D",
        "FusedDepthwiseConv2dNative",
        "_FusedMatMul",
    }


def test_near_misses_are_not_fused(check):
    def fn(x):
        shared = x @ normal(60, 4)
        return {
            "shared": shared,
            "biased": tf.nn.bias_add(shared, normal(4)),
            "transposed": tf.nn.bias_add(tf.matmul(x, normal(5, 60), transpose_b=True), normal(5)),
            "regrouped": tf.nn.bias_add(tf.reshape(x @ normal(60, 6), [-1, 3]), normal(3)),
            "higher_rank": x @ normal(60, 7) + normal(1, 1, 7),
            "per_row": x @ normal(60, 3) + normal(3, 1),
        }

    assert "_FusedMatMul" not in check(fn, {"x": normal(3, 60)})


def test_nested_control_flow(check):
    weight, other = tf.constant(normal(20, 20) / 4), tf.constant(normal(20))
    double = tf.function(lambda x: x * 2)

    def step(i, x, order, a, b, reset):
        values, order = tf.math.top_k(x, 3)
        left, right = tf.split(tf.tanh(x @ weight + reset), 2, axis=1)
        x = tf.cond(i > 1, lambda: x, lambda: double(tf.concat([right, left], 1)))
        _, reset = tf.while_loop(lambda j, _: j < i - 1, lambda j, r: (j + 1, r + 1), (0, other))
        return i + 1, x + tf.reduce_sum(values), order, b, tf.constant(7.0), reset

    def fn(x, n):
        start = (0, x, tf.zeros_like(x[:, :3], tf.int32), 1.0, 2.0, other)
        return dict(zip("ixoabr", tf.while_loop(lambda i, *_: i < n, step, start)))

    for steps in (0, 4):
        counts = check(fn, {"x": normal(2, 20), "n": np.int32(steps)})
    assert counts["StatelessWhile"] == 2


def test_equal_weights_are_stored_once_across_shards(check, tmp_path):
    weight = normal(1100, 1000)
    check(lambda x: {"y": x @ weight, "z": -x @ weight.copy()}, {"x": normal(1, 1100) / 30})
    sizes = sorted(shard.stat().st_size for shard in tmp_path.glob("*.bin"))
    assert sizes == [weight.nbytes - tfjs_weights.SHARD_BYTES, tfjs_weights.SHARD_BYTES]


@pytest.mark.parametrize("quantize", ["float16", "uint8"])
def test_only_learned_weights_are_quantized(tmp_path, quantize):
    weight = normal(40, 40)
    table = np.arange(1600, dtype=np.float32).reshape(40, 40) * 3
    arrays = [weight, table, weight[0]] + [np.where(weight > 0, weight, v) for v in (-1e9, -np.inf)]

    def fn(_, x):
        return [x + array for array in arrays]

    jax2tf.export(fn, None, tmp_path, inputs={"x": "f32[]"}, to="tfjs", quantize=quantize)
    entries = json.loads((tmp_path / "model.json").read_text())["weightsManifest"][0]["weights"]
    assert sum("quantization" in entry for entry in entries) == 1


def test_what_tfjs_cannot_hold_is_refused(tmp_path):
    feeds, variable = {"x": normal(2)}, tf.Variable(1.0)
    with pytest.raises(ExportError, match="no variables"):
        writer.write(trace(lambda x: {"y": x * variable}, feeds), tmp_path)
    with pytest.raises(ExportError, match="does not fit in int32"):
        writer.write(trace(lambda x: {"y": tf.constant(2**40)}, feeds), tmp_path)
    with pytest.raises(InputError, match="reserves"):
        writer.write(trace(lambda x: {"constructor": x}, feeds), tmp_path)


def test_the_runtime_outlives_errors_and_the_death_of_node(node, tmp_path):
    feeds = {"x": normal(2, 3)}
    writer.write(trace(lambda x: {"y": -x}, feeds), tmp_path)
    with pytest.raises(ExportError, match="shape"):
        node.run(tmp_path, {"x": normal(2, 4)})
    node._process.kill()
    with pytest.raises(ExportError, match=r"TF.js crashed \(exit status -9.*if memory ran out"):
        node.run(tmp_path, feeds)
    np.testing.assert_array_equal(node.run(tmp_path, feeds)["y"], -feeds["x"])
    assert node.run(tmp_path, {"x": normal(0, 3)})["y"].shape == (0, 3)
    assert len(node.time(tmp_path, feeds, "cpu", 3)) == 3


def test_a_model_is_read_from_many_shards_and_again_once_replaced(check, monkeypatch, tmp_path):
    monkeypatch.setattr(tfjs_weights, "SHARD_BYTES", 1000)
    table = np.arange(2000, dtype=np.int32)

    def fn(x):
        looped = tf.while_loop(
            lambda i, y: i < 2, lambda i, y: (i + 1, tf.tanh(y @ weights)), (0, x)
        )
        return {
            "y": looped[1] @ weights + tf.reshape(weights, [-1])[:40],
            "rows": tf.gather(table * 3, tf.argmax(x, 1, tf.int32)),
            "mask": (table % 3 == 0) & (tf.reduce_sum(x) < 1e9),
            "whole": tf.constant(weights),
        }

    weights = normal(40, 40)
    check(fn, {"x": normal(3, 40)})
    # The second model replaces the first, at the same path.
    weights = normal(40, 40, seed=1).astype(np.float16).astype(np.float32)
    check(fn, {"x": normal(3, 40)}, stored_as={ArrayKey(weights): "float16"})
    assert {file.suffix for file in tmp_path.iterdir()} == {".json", ".bin"}


@pytest.mark.parametrize(("limit", "fits"), [(7000, True), (6000, False)])
def test_weights_that_overflow_the_wasm_heap_are_verified_on_cpu(
    limit, fits, tmp_path, monkeypatch
):
    """The 6,400 bytes count as they are once expanded."""
    monkeypatch.setattr(tfjs_backend, "MOST_WEIGHT_BYTES_ON_WASM", limit)
    options = {"inputs": {"x": "f32[1,40]"}, "to": "tfjs", "quantize": "float16"}
    steps = []
    report = jax2tf.export(
        lambda w, x: x @ w, normal(40, 40), tmp_path, progress=steps.append, **options
    )
    assert report.verified and any("(wasm)" in step for step in steps) == fits
    assert any("not verified there" in text for text in report.warnings) != fits
