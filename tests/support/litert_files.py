"""Exporting to LiteRT, and reading the file as its users do."""

import json
import subprocess

import numpy as np
import pytest
from places import ROOT
from runtimes import CHROMIUM

import jax2tf


def slow(*values):
    """Parameters that are tried only with --slow."""
    return pytest.param(*values, marks=pytest.mark.slow)


def _interpreter(report):
    from ai_edge_litert.interpreter import Interpreter

    return Interpreter(str(report.path))


def export(fn, params, folder, inputs, **options):
    return jax2tf.export(fn, params, folder / "model.tflite", inputs=inputs, to="tflite", **options)


def run(report, signature="serving_default", **feeds):
    return _interpreter(report).get_signature_runner(signature)(**feeds)


def allocated(report):
    interpreter = _interpreter(report)
    interpreter.allocate_tensors()
    return interpreter


def run_by_position(report, *arrays):
    """As Java, C and TFLite Micro do."""
    interpreter = allocated(report)
    for detail, array in zip(interpreter.get_input_details(), arrays, strict=True):
        interpreter.set_tensor(detail["index"], array)
    interpreter.invoke()
    return [interpreter.get_tensor(each["index"]) for each in interpreter.get_output_details()]


def tables(report):
    from ai_edge_litert import schema_py_generated as schema

    return schema.Model.GetRootAs(report.path.read_bytes())


def in_chromium(folder, runs, *, jspi=False):
    """On LiteRT.js. A run is a file's name, an accelerator, and pairs of a signature and feeds."""

    def listed(feeds):
        arrays = {name: np.asarray(x) for name, x in feeds.items()}
        return {name: [x.ravel().tolist(), x.shape, x.dtype.name] for name, x in arrays.items()}

    request = [
        {"file": file, "accelerator": where, "calls": [(key, listed(x)) for key, x in calls]}
        for file, where, calls in runs
    ]
    request = [each | {"jspi": jspi} for each in request]
    command = ["node", ROOT / "tests/support/litert_web.cjs", CHROMIUM, folder]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    print(done.stderr)
    return json.loads(done.stdout)
