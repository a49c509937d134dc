"""What tests need of the machine. With --require-runtimes, as in CI, a missing one is a failure."""

import atexit
import functools
import shutil

from places import ROOT

from jax2tf.backends import FORMATS
from jax2tf.backends.common.format import is_installed
from jax2tf.backends.onnx.origin import model_path
from jax2tf.backends.onnx.runtime import OnnxRuntime
from jax2tf.backends.tfjs import runtime as tfjs

_BROWSERS = ("chromium", "chromium-browser", "google-chrome", "chrome")
CHROMIUM = next(filter(None, map(shutil.which, _BROWSERS)), None)


def _browser():
    if not CHROMIUM:
        return "chromium is not on PATH"
    has_driver = (ROOT / "node_modules/playwright-core").exists()
    return tfjs.missing() or (None if has_driver else "playwright-core is missing; run `npm ci`")


# By the name that `pytest.mark.needs` takes: None if it is here, else why not.
MISSING = {
    "savedmodel": FORMATS["savedmodel"].missing,
    "serving": FORMATS["serving"].missing,
    "tfjs": tfjs.missing,
    "tflite": FORMATS["tflite"].missing,
    "litertlm": FORMATS["litertlm"].missing,
    "onnx": FORMATS["onnx"].missing,
    "micro": FORMATS["micro"].missing,
    "g++": lambda: None if shutil.which("g++") else "g++ is not on PATH",
    "openvino": lambda: None if is_installed("openvino") else "install the test-openvino extra",
    "vela": lambda: None if is_installed("ethosu") else "install the test-vela extra",
    "espeak": lambda: None if shutil.which("espeak-ng") else "espeak-ng is not on PATH",
    "browser": _browser,
}


@functools.cache
def _onnx_runtime():
    atexit.register((runtime := OnnxRuntime()).stop)
    return runtime


def run_onnx(path, feeds, signature="serving_default"):
    """The outputs of an export, once it has passed ONNX's checker. All tests share one process."""
    return _onnx_runtime().run(model_path(path, signature), feeds)
