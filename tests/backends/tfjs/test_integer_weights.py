"""Integer weights times a scale stay small in the file, and cost a call no pass over them."""

import json

import numpy as np
import pytest
from helpers import normal
from jax import lax

import jax2tf

pytestmark = [pytest.mark.needs("tfjs"), pytest.mark.any_jax]


def convolve(x, w):
    return lax.conv_general_dilated(x, w, (1, 1), "SAME", None, None, ("NHWC", "HWIO", "NHWC"))


@pytest.mark.parametrize(
    ("layer", "x", "shape", "scales", "scale_follows"),
    [
        (lambda x, w: x @ w, "f32[b,256]", (256, 256), (256,), True),
        (convolve, "f32[1,5,5,64]", (3, 3, 64, 128), (1, 1, 1, 128), True),
        # A scale for each input cannot follow the sum over the inputs.
        (lambda x, w: x @ w, "f32[b,256]", (256, 256), (256, 1), False),
    ],
)
def test_the_scale_follows_the_layer(tmp_path, layer, x, shape, scales, scale_follows):
    params = np.int8(np.clip(40 * normal(*shape), -128, 127)), abs(normal(*scales)) / 50
    report = jax2tf.export(
        lambda p, x: layer(x, p[0] * p[1]), params, tmp_path / "m", inputs={"x": x}, to="tfjs"
    )
    assert report.verified and report.size_bytes < params[0].nbytes + 20_000
    assert "Cast" not in report.op_counts
    nodes = json.loads((report.path / "model.json").read_text())["modelTopology"]["node"]
    ops = {node["name"]: node["op"] for node in nodes}
    (weighted,) = (node for node in nodes if "MatMul" in node["op"] or "Conv" in node["op"])
    assert (ops[weighted["input"][1].split(":")[0]] == "Const") == scale_follows
