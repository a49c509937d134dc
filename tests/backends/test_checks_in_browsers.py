"""A failed check gives no answer in Chromium either, on TF.js and on LiteRT.js."""

import itertools

import equinox as eqx
import numpy as np
import pytest
from helpers import normal, written
from litert_files import in_chromium
from tfjs_page import on_page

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


@pytest.mark.slow
@pytest.mark.needs("tflite")
def test_litert_js_does_not_throw_and_gives_nan(tmp_path):
    written(model, {"x": X, "y": X}, tmp_path / "m", "tflite", params=WEIGHT, delegate="gpu")
    calls = [("serving_default", {"x": x, "y": X}) for x in (X, -X, X)]
    (seen,) = in_chromium(tmp_path, [("m", "wasm", calls)])
    got = np.array([each["output"] for each in seen["outputs"]], float)
    want = model(WEIGHT, X, X).ravel()
    np.testing.assert_allclose(got, [want, np.nan * want, want], atol=1e-4)
