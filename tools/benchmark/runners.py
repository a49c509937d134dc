"""Loading a model into a runtime. A runner maps the input `x` to the model's one output."""

import os
import subprocess

import jax
import numpy as np
import tensorflow as tf
from ai_edge_litert.interpreter import Interpreter


def only_output(outputs):
    (output,) = outputs.values()
    return np.asarray(output)


def in_jax(model):
    jitted, params = jax.jit(model.fn), jax.device_put(model.params)
    return lambda x: np.asarray(jitted(params, x))


def in_tensorflow(path):
    loaded = tf.saved_model.load(path)
    return lambda x: only_output(loaded.signatures["serving_default"](x=x))


def in_litert(path):
    call = Interpreter(str(path), num_threads=os.cpu_count()).get_signature_runner()
    return lambda x: only_output(call(x=x))


def in_own_runtime(report):
    """The runner of a SavedModel, TFLite or ONNX export."""
    if report.to == "onnx":
        (file,) = report.path.glob("*.onnx") if report.path.is_dir() else [report.path]
        return in_onnx_runtime(file)
    return (in_litert if report.to == "tflite" else in_tensorflow)(report.path)


def write_onnx(saved_model, path, python):
    """Converts a SavedModel with stock tf2onnx, which the interpreter `python` has."""
    files = ["--saved-model", saved_model, "--output", path]
    command = [python, "-m", "tf2onnx.convert", "--opset", "18", *files]
    subprocess.run(command, check=True, capture_output=True)


def in_onnx_runtime(path):
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = os.cpu_count()
    options.add_session_config_entry("session.force_spinning_stop", "1")
    session = onnxruntime.InferenceSession(path, options)
    return lambda x: session.run(None, {"x": x})[0]
