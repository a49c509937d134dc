"""Running a model on ONNX Runtime, in a child process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command

_CRASH_ADVICE = "if memory did not run out, try another opset, or a newer onnxruntime"


class OnnxRuntime(RuntimeProcess):
    def __init__(self) -> None:
        worker = Path(__file__).with_name("worker.py")
        super().__init__("ONNX Runtime", python_command(worker), _CRASH_ADVICE)

    def run(self, path: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        """The outputs of the model in one file, by name."""
        return self.call(path, feeds, timeouts.seconds_allowed()).arrays
