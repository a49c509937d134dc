"""Running TF.js models on a page in real Chromium."""

import json
import subprocess
from pathlib import Path
from typing import NamedTuple

import numpy as np
from runtimes import CHROMIUM


class Outcome(NamedTuple):
    outputs: dict
    error: str | None
    # How many more tensors are alive after the call than before it.
    made: int


def on_page(folder, calls, *, method="predictAsync", cpu_forward=False):
    """The outcome of each call, which is a model in `folder`, a backend and feeds.

    With `cpu_forward`, as is TF.js's default, WebGL computes small tensors on the CPU.
    """
    requests = [
        {
            "model": model,
            "backend": backend,
            "inputs": {name: (x.tolist(), x.dtype.name) for name, x in feeds.items()},
            "method": method,
            "cpuForward": cpu_forward,
        }
        for model, backend, feeds in calls
    ]
    command = ["node", Path(__file__).with_suffix(".cjs"), CHROMIUM, folder]
    done = subprocess.run(
        command, input=json.dumps(requests), capture_output=True, text=True, timeout=900
    )
    assert done.returncode == 0, done.stderr
    return [_outcome(**each) for each in json.loads(done.stdout)]


def _outcome(outputs, error, made):
    arrays = {name: np.array(flat, float).reshape(shape) for name, (flat, shape) in outputs.items()}
    return Outcome(arrays, error, made)
