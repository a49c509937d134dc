"""Runs a TF.js model on the real TF.js, in a node process."""

import json
import os
import shutil
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import IO, Any, Self

import numpy as np

from jax2tf.backends.common import child_process
from jax2tf.backends.tfjs.graph import to_storage
from jax2tf.errors import ExportError, InputError, MissingDependencyError

_SCRIPT = Path(__file__).with_suffix(".cjs")
# In bytes, once expanded. From here on, a model's weights stay on disk, which is slower.
LARGE_MODEL = 2**27
_PACKAGES = {"cpu": "@tensorflow/tfjs", "wasm": "@tensorflow/tfjs-backend-wasm"}
# Against a native runtime. The cpu backend is plain JavaScript.
_SLOWNESS = {"cpu": 30, "wasm": 3}
_INSTALL = "npm install " + " ".join(f"{package}@4.22" for package in _PACKAGES.values())


def missing() -> str | None:
    """None if TF.js can be run here, else how to get it."""
    if shutil.which("node") is None:
        return f"node is not installed: get it from https://nodejs.org, then run `{_INSTALL}`"
    if not _find_packages():
        return f"TF.js is not installed: run `{_INSTALL}` here, or point NODE_PATH at it"
    return None


def _find_packages() -> dict[str, Path]:
    """Each backend's package, all from one folder: they must share one copy of TF.js's core."""
    here = Path.cwd()
    folders = [parent / "node_modules" for parent in (here, *here.parents, _SCRIPT.parents[3])]
    folders += [Path(entry) for entry in os.environ.get("NODE_PATH", "").split(os.pathsep) if entry]
    for folder in folders:
        found = {
            backend: (folder / package).resolve()
            for backend, package in _PACKAGES.items()
            if os.path.isfile(folder / package / "package.json")
        }
        if "cpu" in found:
            return found
    return {}


class Node:
    """One node process, started on first use and again if it dies. Use it in a `with` block.

    `backends` names those installed. A call that outlasts `timeout` seconds is stopped.
    """

    def __init__(self, timeout: float | None = None) -> None:
        if reason := missing():
            raise MissingDependencyError(reason)
        self._packages = _find_packages()
        self._timeout = timeout
        self._process: Any = None
        self._log: IO[bytes]
        self.backends = tuple(self._packages)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def run(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str = "cpu"
    ) -> dict[str, np.ndarray]:
        """The outputs, by name, of the model in the folder `path`."""
        return self._ask(path, feeds, backend, 0)[0]

    def time(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str = "cpu", rounds: int = 10
    ) -> list[float]:
        """The seconds that each of `rounds` calls takes inside node, after one to warm up."""
        return self._ask(path, feeds, backend, rounds)[1]

    def close(self) -> None:
        """Stops node."""
        if self._process is not None:
            process, self._process = self._process, None
            child_process.stop(process)
            self._log.close()

    def _start(self) -> None:
        self.close()
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (it lives as long as the process)
        command = ["node", "--expose-gc", str(_SCRIPT), *map(str, self._packages.values())]
        self._process = child_process.start(command, self._log)

    def _ask(
        self, path: Path, feeds: Mapping[str, np.ndarray], backend: str, rounds: int
    ) -> tuple[dict[str, np.ndarray], list[float]]:
        if backend not in _PACKAGES:
            raise InputError(f"under node the TF.js backend is 'cpu' or 'wasm', not {backend!r}")
        if backend not in self.backends:
            raise MissingDependencyError(f"TF.js has no {backend} backend here: run `{_INSTALL}`")
        arrays = {n: to_storage(np.asarray(x), f"the input {n!r}") for n, x in feeds.items()}
        request: dict[str, object] = {
            "folder": os.path.abspath(path),
            "backend": backend,
            "large": None if rounds else LARGE_MODEL,
            "rounds": rounds,
        }
        if self._process is None or self._process.poll() is not None:
            self._start()
        seconds = self._timeout or child_process.seconds_allowed(_SLOWNESS[backend])
        try:
            with child_process.watched(self._process, seconds):
                reply, outputs = self._exchange(request, arrays)
        except (OSError, EOFError):
            reply, outputs = {"error": self._last_words(), "fatal": True}, {}
        except child_process.OutOfTime as error:
            self.close()
            if not self._timeout:
                raise
            reply, outputs = {"error": str(error), "fatal": True}, {}
        except BaseException:
            self.close()  # An interrupted exchange would leave its reply for the next call.
            raise
        if "error" in reply:
            if reply["fatal"]:
                self.close()
            raise ExportError(f"TF.js ({backend}) could not run the model: {reply['error']}")
        return outputs, reply["seconds"]

    def _exchange(
        self, request: dict[str, object], arrays: Mapping[str, np.ndarray]
    ) -> tuple[dict[str, Any], dict[str, np.ndarray]]:
        specs = [
            {"name": name, "dtype": array.dtype.name, "shape": array.shape, "bytes": array.nbytes}
            for name, array in arrays.items()
        ]
        self._process.stdin.write(json.dumps(request | {"tensors": specs}).encode() + b"\n")
        for array in arrays.values():
            self._process.stdin.write(array.tobytes())
        self._process.stdin.flush()

        line = self._process.stdout.readline()
        if not line.endswith(b"\n"):
            raise EOFError
        reply, outputs = json.loads(line), {}
        for spec in reply["tensors"]:
            data = bytearray(spec["bytes"])
            if self._process.stdout.readinto(data) != len(data):
                raise EOFError
            flat = np.frombuffer(data, np.uint8 if spec["dtype"] == "bool" else spec["dtype"])
            if flat.size != np.prod(spec["shape"]):
                reply |= {"error": f"the output {spec['name']!r} is malformed", "fatal": True}
            else:
                outputs[spec["name"]] = flat.astype(spec["dtype"]).reshape(spec["shape"])
        return reply, outputs

    def _last_words(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").splitlines()
        errors = [line.strip()[:300] for line in lines if "error" in line.lower()]
        return "node stopped" + (f" ({errors[-1]})" if errors else "")
