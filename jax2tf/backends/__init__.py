"""One folder for each format. Adding a format is adding a folder, and its entry here."""

from jax2tf.backends.litertlm import LITERTLM
from jax2tf.backends.micro import MICRO
from jax2tf.backends.onnx import ONNX
from jax2tf.backends.savedmodel import SAVED_MODEL, SERVING
from jax2tf.backends.tfjs import TFJS
from jax2tf.backends.tflite import TFLITE

# The first is the default.
FORMATS = {each.name: each for each in (SAVED_MODEL, SERVING, TFJS, TFLITE, ONNX, MICRO, LITERTLM)}
