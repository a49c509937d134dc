"""What `report.limits` says of TensorRT. It needs a GPU, so its documentation is the oracle."""

import jax
import jax.numpy as jnp
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends.onnx import limits

pytestmark = [pytest.mark.needs("onnx"), pytest.mark.any_jax]
W = normal(64, 64) / 8


def export(fn, folder, spec="f32[b,64]", **options):
    return jax2tf.export(fn, W, folder / "m.onnx", inputs={"x": spec}, **options)


def test_a_network_on_bytes_has_no_obstacle(tmp_path):
    report = export(lambda w, x: jax.nn.gelu((x / 255) @ w).argmax(-1), tmp_path, "u8[b,64]")
    assert report.limits == {"TensorRT": [], "ONNX Runtime Web": []}
    assert "TensorRT: no obstacle (read in" in str(report)
    assert "not run" in report.limits_basis["ONNX Runtime Web"]


def test_random_bits_are_listed_with_their_line(tmp_path):
    def sample(_, key):
        return jax.random.uniform(key, (3,))

    found = export(sample, tmp_path, "u32[2]").limits
    source = f"{__file__}:{sample.__code__.co_firstlineno + 1}"
    assert "x is uint32" in found["TensorRT"][0] and not found["ONNX Runtime Web"]
    assert any("BitShift" in x and f"{source}: it has no such" in x for x in found["TensorRT"])
    assert source in found["OpenVINO"][0]


@pytest.mark.parametrize(
    ("fn", "spec", "options", "reason"),
    [
        (lambda w, x: x @ w, "f32[b,64]", {"opset": 25}, "opset=24"),
        (lambda w, x: x @ w, "f32[b,64]", {"quantize": "dynamic"}, "zero point of 0"),
        (lambda w, x: jnp.cumsum(x), "i32[8]", {}, "no kernel for int32"),
        (lambda w, x: jax.lax.top_k(x, 3840), "f32[4000]", {}, "fewer than 3840"),
    ],
)
def test_what_only_tensorrt_refuses(fn, spec, options, reason, tmp_path):
    found = export(fn, tmp_path, spec, **options).limits
    assert any(reason in line for line in found["TensorRT"]) and not found["ONNX Runtime Web"]


def test_float64_is_narrowed(tmp_path):
    with jax.enable_x64():
        found = export(lambda _, x: x * x, tmp_path, "f64[3]").limits
    assert all("float64 in float32" in found[name][0] for name in ("TensorRT", "OpenVINO"))


def test_weights_that_fill_the_browsers_memory(tmp_path):
    with (tmp_path / "m.onnx.data").open("wb") as file:
        file.truncate(2**31 + 1)  # Sparse, so it takes no room.
    assert "2.1 GB" in limits.by_runtime([], 23, tmp_path / "m.onnx")["ONNX Runtime Web"][0]
