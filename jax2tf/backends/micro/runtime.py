"""Running a model on the tflite-micro wheel, in a child process."""

from collections.abc import Mapping
from pathlib import Path

import numpy as np

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command
from jax2tf.backends.micro.files import MODEL
from jax2tf.errors import ExportError

# Its reference kernels are plain loops.
_SLOWNESS = 100
_CRASH_ADVICE = 'upgrade tflite-micro, or try to="tflite" to see whether LiteRT runs the model'


class MicroRuntime(RuntimeProcess):
    """Micro's interpreter. A model keeps its state until another is run, or a call fails."""

    def __init__(self) -> None:
        worker = Path(__file__).with_name("worker.py")
        super().__init__("TFLite Micro", python_command(worker), _CRASH_ADVICE)

    def run(self, folder: Path, feeds: Mapping[str, np.ndarray]) -> dict[str, np.ndarray]:
        return self._ask(folder, "run", feeds)

    def reset(self, folder: Path) -> dict[str, np.ndarray]:
        return self._ask(folder, "reset", {})

    def smallest_arena(self, folder: Path) -> int:
        return int(self._ask(folder, "measure", {})["arena"])

    def _ask(
        self, folder: Path, action: str, feeds: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        try:
            return self.call(
                folder / MODEL, feeds, timeouts.seconds_allowed(_SLOWNESS), action=action
            ).arrays
        except ExportError as error:
            if self._process is None:
                raise
            # The wheel's exceptions say only that it failed; Micro prints why.
            self._log.seek(0)
            printed = self._log.read().decode(errors="replace").strip().splitlines()[-2:]
            raise ExportError(" ".join([str(error), *printed])) from None
