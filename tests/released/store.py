"""Stores a release's exports of one small model, which every later release has to open.

PYTHONPATH=CHECKOUT_OF_THE_RELEASE python tests/released/store.py VERSION
"""

import contextlib
import json
import shutil
import sys
import tempfile
from pathlib import Path

import jax
import numpy as np

import jax2tf

W = np.sin(np.arange(64 * 32, dtype=np.float32) ** 2).reshape(64, 32) / 8
X = np.cos(np.arange(8 * 64, dtype=np.float32) ** 2).reshape(8, 64)


def layer(w, x):
    return {"y": jax.nn.relu(x @ w)}


def running_sum(w, total, x):
    total = total + layer(w, x)["y"].sum(0)
    return {"y": total}, total


STATE = {"state": np.zeros(32, np.float32)}
FIRST = {
    "saved": {"to": "savedmodel"},
    "served": {"to": "serving"},
    "web": {"to": "tfjs"},
    "web_uint8": {"to": "tfjs", "quantize": "uint8"},
    "float32.tflite": {"to": "tflite"},
    "int8.tflite": {"to": "tflite", "quantize": "int8"},
}
SECOND = {
    "int4.tflite": {"to": "tflite", "quantize": "int4"},
    "saved_state": {"to": "savedmodel", **STATE},
    "state.tflite": {"to": "tflite", **STATE},
}
# By format version, the options of each export.
EXPORTS = {1: FIRST, 2: FIRST | SECOND}


def export(path, options, **more):
    fn, spec = running_sum if "state" in options else layer, {"x": "float32[b,64]"}
    return jax2tf.export(fn, W, path, inputs=spec, examples=[{"x": X}], **options, **more)


def main(version):
    archive = Path(__file__).resolve().with_name(f"version{version}")
    with tempfile.TemporaryDirectory() as folder, contextlib.chdir(folder):
        reports = {name: export(name, x).to_dict() for name, x in EXPORTS[version].items()}
        # A report has the absolute paths of its export and of the model's source.
        text = json.dumps(reports).replace(f"{folder}/", "").replace(f"{archive.parent}/", "")
        Path("reports.json").write_text(text)
        shutil.make_archive(str(archive), "zip")


if __name__ == "__main__":
    main(int(sys.argv[1]))
