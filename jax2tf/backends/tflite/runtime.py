"""Running a model on LiteRT, in a child process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command
from jax2tf.backends.common.format import is_installed
from jax2tf.errors import MissingDependencyError

_CRASH_ADVICE = (
    "if memory did not run out, try fixed sizes in place of dynamic dimensions, "
    "or export a SavedModel"
)


def missing() -> str | None:
    """How to install LiteRT, or None if it is here."""
    if not is_installed("ai_edge_litert"):
        return "LiteRT (jax2tf's `tflite` extra) is not installed: run `pip install ai-edge-litert`"
    return None


class LiteRt(RuntimeProcess):
    def __init__(self) -> None:
        if reason := missing():
            raise MissingDependencyError(reason)
        worker = Path(__file__).with_name("worker.py")
        super().__init__("LiteRT", python_command(worker), _CRASH_ADVICE)

    def run(
        self, path: Path, signature: str, feeds: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The outputs of one signature, by name."""
        return self.call(path, feeds, timeouts.seconds_allowed(), signature=signature).arrays
