"""A failed check gives no answer in Chromium either, on TF.js and on LiteRT.js."""

import itertools

import equinox as eqx
import numpy as np
import pytest
from helpers import normal, written
from litert_files import in_chromium, slow
from tfjs_page import on_page

import jax2tf

pytestmark = [pytest.mark.needs("browser"), pytest.mark.any_jax]

WEIGHT, X = normal(4, 4), 1 + abs(normal(2, 4))


def model(weight, x, y):
    return eqx.error_if(x, x <= 0, "x must be positive") @ weight + y


def test_predict_on_each_backend_of_tfjs(tmp_path):
    inputs = dict.fromkeys("xy", "f32[b,4]")
    written(model, inputs, tmp_path / "m", "tfjs", params=WEIGHT, constraints=["b <= 3"])
    cases = [
        (-X, X, "x must be positive"),
        (X, X[:1], "dimension 0 of y is declared as b"),
        (*[np.ones((4, 4), np.float32)] * 2, "the constraint 3 >= b does not hold"),
        (X, X, None),
    ]
    runs = list(itertools.product(["cpu", "wasm", "webgl"], cases))
    calls = [("m", backend, {"x": x, "y": y}) for backend, (x, y, _) in runs]
    outcomes = on_page(tmp_path, calls, method="predict")
    for (_, (x, y, message)), seen in zip(runs, outcomes, strict=True):
        if message:
            assert message in seen.error and seen.made == 0
        else:
            np.testing.assert_allclose(seen.outputs["output"], model(WEIGHT, x, y), atol=1e-4)
            assert seen.made == 1


@pytest.mark.needs("tflite")
@pytest.mark.parametrize("accelerator", ["wasm", slow("webgpu")])
def test_litert_js_does_not_throw_and_gives_nan(accelerator, tmp_path):
    def fn(weight, x):
        y = eqx.error_if(x, x <= 0, "x must be positive") @ weight
        return {"y": y, "doubled": 2 * y, "best": y.argmax(-1)}

    weight, x = normal(64, 32), 1 + abs(normal(2, 64))
    files = {"plain": {}, "gpu": {"delegate": "gpu"}, "int8": {"quantize": "int8"}}
    for name, options in files.items():
        jax2tf.export(fn, weight, tmp_path / name, inputs={"x": x}, to="tflite", **options)
    calls = [("serving_default", {"x": each}) for each in (x, -x, x)]
    runs = [(name, accelerator, calls) for name in files]
    want = np.asarray(fn(weight, x)["y"]).ravel()
    for name, seen in zip(files, in_chromium(tmp_path, runs, jspi=accelerator == "webgpu")):
        before, failed, after = seen["outputs"]
        # Rounding to int8 costs a few hundredths of the largest value.
        limit = abs(want).max() * (0.05 if name == "int8" else 1e-5)
        np.testing.assert_allclose([before["y"], after["y"]], [want, want], atol=limit)
        assert np.isnan(np.array([failed["y"], failed["doubled"]], float)).all(), name
        assert failed["best"] == [-(2**31)] * 2, name
