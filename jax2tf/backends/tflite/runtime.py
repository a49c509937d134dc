"""Running a model on LiteRT, in a child process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command

_CRASH_ADVICE = (
    "if memory did not run out, try fixed sizes in place of dynamic dimensions, "
    "or export a SavedModel"
)


class LiteRt(RuntimeProcess):
    """LiteRT's interpreter. A model keeps its state until another is run, or a call fails."""

    def __init__(self) -> None:
        worker = Path(__file__).with_name("worker.py")
        super().__init__("LiteRT", python_command(worker), _CRASH_ADVICE)

    def run(
        self, path: Path, signature: str, feeds: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The outputs of one signature, by name."""
        return self.call(path, feeds, timeouts.seconds_allowed(), signature=signature).arrays
