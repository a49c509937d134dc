"""Running a model on TF.js, under node in a child process."""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import cast

import numpy as np

from jax2tf.backends.common import protocol, timeouts
from jax2tf.backends.common.child_process import RuntimeProcess
from jax2tf.backends.tfjs.storage import to_storage
from jax2tf.errors import MissingDependencyError

_WORKER = Path(__file__).with_suffix(".cjs")
_PACKAGES = {"cpu": "@tensorflow/tfjs", "wasm": "@tensorflow/tfjs-backend-wasm"}
# Against a native runtime. The cpu backend is plain JavaScript.
_SLOWNESS = {"cpu": 30, "wasm": 3}
_INSTALL = "npm install " + " ".join(f"{package}@4.22" for package in _PACKAGES.values())
_CRASH_ADVICE = (
    "node needs over twice the size of the weights; "
    "if memory ran out, export on a larger machine, or export the model in parts"
)


def missing() -> str | None:
    """How to install node and TF.js, or None if they are here."""
    if shutil.which("node") is None:
        return f"node is not installed: get it from https://nodejs.org, then run `{_INSTALL}`"
    if not _find_packages():
        return f"TF.js is not installed: run `{_INSTALL}` here, or point NODE_PATH at it"
    return None


def package_folders() -> list[Path]:
    """Where npm's packages may be installed, the nearest first."""
    here = Path.cwd()
    folders = [parent / "node_modules" for parent in (here, *here.parents, _WORKER.parents[3])]
    return folders + [Path(x) for x in os.environ.get("NODE_PATH", "").split(os.pathsep) if x]


def _find_packages() -> dict[str, Path]:
    """Each backend's package, all from one folder: they must share one copy of TF.js's core."""
    for folder in package_folders():
        found = {
            backend: (folder / package).resolve()
            for backend, package in _PACKAGES.items()
            if os.path.isfile(folder / package / "package.json")
        }
        if "cpu" in found:
            return found
    return {}


class TfjsRuntime(RuntimeProcess):
    """TF.js on the `backends` that are installed. `timeout` replaces the current time limit."""

    def __init__(self, timeout: float | None = None) -> None:
        if reason := missing():
            raise MissingDependencyError(reason)
        packages = _find_packages()
        command = ["node", str(_WORKER), *map(str, packages.values())]
        super().__init__("TF.js", command, _CRASH_ADVICE)
        self.backends, self._timeout = tuple(packages), timeout

    def run(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str = "cpu"
    ) -> dict[str, np.ndarray]:
        """The outputs, by name, of the model in the folder `path`."""
        return self._predict(path, feeds, backend, 0).arrays

    def time(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str = "cpu", rounds: int = 10
    ) -> list[float]:
        """The seconds that each of `rounds` calls takes inside node, after one to warm up."""
        return cast(list[float], self._predict(path, feeds, backend, rounds).header["seconds"])

    def _predict(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str, rounds: int
    ) -> protocol.Message:
        if backend not in self.backends:
            raise MissingDependencyError(f"TF.js has no {backend} backend here: run `{_INSTALL}`")
        arrays = {n: to_storage(np.asarray(x), f"the input {n!r}") for n, x in feeds.items()}
        seconds = self._timeout or timeouts.seconds_allowed(_SLOWNESS[backend])
        return self.call(path, arrays, seconds, backend=backend, rounds=rounds)
