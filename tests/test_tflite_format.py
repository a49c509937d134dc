"""The TFLite writer and runner, on TensorFlow graphs written by hand."""

import os

import numpy as np
import pytest
import tensorflow as tf

from jax2tf.errors import ExportError, InputError
from jax2tf.formats import tflite

pytestmark = pytest.mark.skipif(bool(tflite.missing()), reason=str(tflite.missing()))

WEIGHT = np.random.default_rng(0).normal(size=(64, 64)).astype(np.float32) / 8
X = np.random.default_rng(1).normal(size=(9, 64)).astype(np.float32)


def save(folder, **functions):
    spec = tf.TensorSpec([None, 64], name="myInput")
    signatures = {
        name: tf.function(fn, autograph=False).get_concrete_function(spec)
        for name, fn in functions.items()
    }
    tf.saved_model.save(tf.Module(), str(folder), signatures)
    return folder


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    return save(folder, dense=lambda x: {"Y": x @ WEIGHT}, twice=lambda x: {"z": x + x})


# The tolerances are the rounding of each format, summed over 64 products.
@pytest.mark.parametrize(
    ("quantize", "tolerance", "size"),
    [(None, 1e-5, 1.2), ("float16", 3e-3, 0.7), ("dynamic", 0.06, 0.5), ("int8", 0.1, 0.5)],
)
def test_signatures_keep_names_and_a_free_batch(saved, tmp_path, capfd, quantize, tolerance, size):
    path, samples = tmp_path / "model.tflite", [{"myInput": X[:1]}, {"myInput": X}]
    counts = tflite.write(
        saved, path, quantize=quantize, calibration={"dense": samples, "twice": samples}
    )
    assert counts["FULLY_CONNECTED"] == 1
    assert path.stat().st_size < size * WEIGHT.nbytes
    for x in (X[:1], X):
        y = tflite.run(path, "dense", {"myInput": x})["Y"]
        np.testing.assert_allclose(y, x @ WEIGHT, atol=tolerance, strict=True)
    np.testing.assert_allclose(
        tflite.run(path, "twice", {"myInput": X})["z"], 2 * X, atol=tolerance
    )
    assert capfd.readouterr() == ("", "")


def test_infinite_constants_stay_infinite(tmp_path):
    saved = save(tmp_path / "saved", f=lambda x: {"y": tf.where(x > 0, x, -np.inf)})
    tflite.write(saved, tmp_path / "model.tflite")
    y = tflite.run(tmp_path / "model.tflite", "f", {"myInput": X})["y"]
    np.testing.assert_array_equal(y, np.where(X > 0, X, -np.inf))


def test_failures_are_short(saved, tmp_path):
    path = tmp_path / "model.tflite"
    with pytest.raises(InputError, match="example inputs"):
        tflite.write(saved, path, quantize="int8")
    with pytest.raises(ExportError, match=r"^[^\n]*no builtin for Cholesky[^\n]*$"):
        tflite.write(save(tmp_path / "saved", f=lambda x: {"y": tf.linalg.cholesky(x)}), path)
    assert not path.exists()


def test_a_crash_of_native_code_is_an_error_and_the_next_call_works():
    with pytest.raises(ExportError, match=r"LiteRT crashed \(exit status -6\)"):
        tflite._in_worker("LiteRT", os.abort)
    assert tflite._in_worker("LiteRT", os.write, 1, b"noise") == 5
