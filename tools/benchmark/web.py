"""Time TF.js and LiteRT.js in Chromium, on WebAssembly with one thread, at a batch of 1.

    python -m tools.benchmark web CHROMIUM --tf2onnx VENV/bin/python

With `--tf2onnx`, ONNX Runtime Web runs our SavedModel as stock tf2onnx converts it. Every output is
checked against JAX. Each time is the median over several launches, since in some browser
processes one runtime or another takes up to twice as long throughout.
"""

import json
import statistics
import subprocess
from pathlib import Path

from . import runners
from .models.networks import NETWORKS
from .tables import print_times

PEER = "ONNX Runtime Web"


def time_network(model, folder, options):
    model.export(folder / "tfjs", to="tfjs")
    model.export(folder / "model.tflite", batch=1, to="tflite")
    if options.tf2onnx:
        saved = model.export(folder / "saved")
        runners.write_onnx(saved.path, folder / "model.onnx", options.tf2onnx)
    x = model.input(1)
    call = {
        "labels": [PEER] * bool(options.tf2onnx) + ["TF.js", "LiteRT.js"],
        "input": {"values": x.ravel().tolist(), "shape": x.shape, "dtype": model.dtype},
        "want": runners.in_jax(model)(x).ravel().tolist(),
        "seconds": options.seconds,
    }
    command = ["node", Path(__file__).with_suffix(".cjs"), options.chromium, folder]
    launches = [
        json.loads(subprocess.check_output(command, input=json.dumps([call]), text=True))[0]
        for _ in range(options.launches)
    ]
    return {label: statistics.median(x[label] for x in launches) for label in call["labels"]}


def add_arguments(parser):
    parser.add_argument("chromium", help="the path of its program")
    parser.add_argument("--model", nargs="+", choices=NETWORKS, default=list(NETWORKS))
    parser.add_argument("--launches", type=int, default=5)
    parser.add_argument("--seconds", type=float, default=3, help="at least this long a launch")
    parser.add_argument("--tf2onnx", help="a Python that has tf2onnx")


def run(options, folder):
    rows = {name: time_network(NETWORKS[name](), folder / name, options) for name in options.model}
    print_times(rows, {"TF.js": [PEER], "LiteRT.js": [PEER]})
