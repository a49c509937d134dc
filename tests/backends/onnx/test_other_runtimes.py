"""Our files on ONNX Runtime Web in Chromium, and on OpenVINO, against JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal
from onnx_runtimes import in_chromium, on_openvino
from pretrained_models import PRETRAINED

import jax2tf

pytestmark = [pytest.mark.needs("onnx"), pytest.mark.any_jax]
RUNTIMES = [
    pytest.param("web", marks=pytest.mark.needs("browser")),
    # CI does not install OpenVINO, which is large.
    pytest.param("openvino", marks=[pytest.mark.needs("openvino"), pytest.mark.slow]),
]


def run_on(runtime, path, calls):
    if runtime == "openvino":
        return on_openvino(path, calls)
    outputs = in_chromium(path.parent, {path.name: calls})[path.name]
    assert not isinstance(outputs, str), outputs
    return outputs


def small_network(params, image):
    x = jax.lax.conv_general_dilated(
        image / 255, params[0], (2, 2), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = jax.nn.standardize(jax.nn.relu(x).mean((1, 2)))
    return jax.nn.softmax(jax.nn.gelu(x @ params[1]))


@pytest.mark.parametrize("runtime", RUNTIMES)
def test_a_small_network(runtime, tmp_path):
    params, inputs = [normal(3, 3, 3, 8), normal(8, 5)], {"image": "uint8[b,h,w,3]"}
    report = jax2tf.export(small_network, params, tmp_path / "m.onnx", inputs=inputs)
    calls = [{"image": np.uint8(128 + 30 * normal(*shape, 3))} for shape in [(1, 8, 8), (5, 9, 12)]]
    for feeds, got in zip(calls, run_on(runtime, report.path, calls), strict=True):
        assert_trees_close(got["output"], jax.jit(small_network)(params, **feeds))


def photographs():
    from sklearn.datasets import load_sample_images

    pixels = np.stack(load_sample_images().images)[:, 100:324, 200:424] / 255
    images = ((pixels - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(0, 3, 1, 2)
    return [{"x": np.ascontiguousarray(x, np.float32)} for x in (images[:1], images)]


def sentences():
    from transformers import AutoTokenizer

    tokenizer = AutoTokenizer.from_pretrained("sentence-transformers/all-MiniLM-L6-v2")
    batches = [["A daisy."], ["The temple stands on a hill above the lake.", "It rains."]]
    tokens = (tokenizer(texts, padding=True) for texts in batches)
    return [{"ids": np.int32(x.input_ids), "mask": np.int32(x.attention_mask)} for x in tokens]


@pytest.mark.slow
@pytest.mark.parametrize("runtime", RUNTIMES)
@pytest.mark.parametrize(("name", "inputs"), [("resnet50", photographs), ("minilm", sentences)])
def test_pretrained_models(name, inputs, runtime, tmp_path):
    (fn, params, options), calls = PRETRAINED[name](), inputs()
    report = jax2tf.export(fn, params, tmp_path / "m.onnx", **options)
    assert not any(report.limits.values())
    for feeds, got in zip(calls, run_on(runtime, report.path, calls), strict=True):
        want = np.asarray(jax.jit(fn)(params, **feeds))
        error = np.abs(got["output"] - want).max() / np.abs(want).max()
        print(f"{name} on {runtime}: {error:.1e} of the largest output")
        assert got["output"].shape == want.shape and error < 1e-4


@pytest.mark.needs("browser")
@pytest.mark.slow
def test_a_folder_with_state_and_random_bits_at_the_newest_opset_of_the_web(tmp_path):
    def step(w, hidden, key):
        noise = jax.random.normal(key, (3, *hidden.shape))
        hidden, _ = jax.lax.scan(lambda h, x: (jnp.tanh(h @ w + x), None), hidden, noise)
        return hidden.sum(1), hidden

    w, feeds = normal(16, 16) / 4, {"state": normal(2, 16), "key": np.uint32([7, 4_000_000_000])}
    options = {"inputs": {"key": "u32[2]"}, "state": "f32[b,16]", "to": "onnx"}
    fine = jax2tf.export(step, w, tmp_path / "m", opset=26, **options)
    newer = jax2tf.export(lambda _, x: -x, None, tmp_path / "new.onnx", inputs={"x": w}, opset=27)
    got = in_chromium(tmp_path, {"m/serving_default.onnx": [feeds], "new.onnx": [{"x": w}]})
    (outputs,), error = got.values()
    assert_trees_close((outputs["output"], outputs["new_state"]), step(w, *feeds.values()), 1e-4)
    assert fine.limits["ONNX Runtime Web"] == []
    assert "Can't create a session" in error and "opset=26" in newer.limits["ONNX Runtime Web"][0]


@pytest.mark.slow
@pytest.mark.needs("openvino")
def test_the_report_is_right_that_openvino_shifts_wrongly(tmp_path):
    x = np.uint32([4_000_000_001, 77])
    report = jax2tf.export(lambda _, x: x >> 3, None, tmp_path / "m.onnx", inputs={"x": x})
    (got,) = on_openvino(report.path, [{"x": x}])
    assert "BitShift" in report.limits["OpenVINO"][0]
    assert (got["output"] == x >> 3).tolist() == [False, True]
