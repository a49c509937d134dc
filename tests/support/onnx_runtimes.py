"""Running ONNX files on other runtimes than the one that verifies them."""

import json
import subprocess
import sys

import numpy as np
from places import ROOT
from runtimes import CHROMIUM


def in_chromium(folder, runs):
    """On ONNX Runtime Web. `runs` has each file's calls; returns their outputs, or the error."""

    def listed(feeds):
        return {name: [x.ravel().tolist(), x.shape, x.dtype.name] for name, x in feeds.items()}

    def arrays(outputs):
        return {n: np.array(x, dtype).reshape(shape) for n, (x, shape, dtype) in outputs.items()}

    request = [{"file": file, "calls": list(map(listed, calls))} for file, calls in runs.items()]
    for run in request:
        if (weights := (folder / run["file"]).with_name("weights.data")).exists():
            run["weights"] = str(weights.relative_to(folder))
    command = ["node", ROOT / "tests/support/onnx_web.cjs", CHROMIUM, folder]
    done = subprocess.run(command, input=json.dumps(request), capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    answers = zip(runs, json.loads(done.stdout), strict=True)
    return {file: x.get("error") or list(map(arrays, x["outputs"])) for file, x in answers}


def on_openvino(path, calls):
    """The outputs of each call, on the CPU in float32."""
    # OpenVINO reports its import to Intel, unless it cannot import this.
    sys.modules["openvino_telemetry"] = None
    import openvino

    # It would otherwise compute in 16 bits on a CPU that has them.
    model = openvino.Core().compile_model(path, "CPU", {"INFERENCE_PRECISION_HINT": "f32"})
    return [{name: y for port, y in model(x).items() for name in port.names} for x in calls]
