"""Runs a model on LiteRT with its default delegate, in a process of its own."""

import os
import pickle
import subprocess
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Self

import numpy as np

from jax2tf.backends.common import child_process
from jax2tf.backends.common.format import is_installed
from jax2tf.errors import ExportError, MissingDependencyError

_SCRIPT = Path(__file__).with_name("worker.py")
# In bytes. From here on, a second copy of the weights costs more than a file on disk does.
LARGE_MODEL = 2**27


def missing() -> str | None:
    """None if models can be run here, else how to get the runtime."""
    if not is_installed("ai_edge_litert"):
        return "LiteRT (jax2tf's `tflite` extra) is not installed: run `pip install ai-edge-litert`"
    return None


class LiteRt:
    """The process starts on first use, and again if it dies. Use it in a `with` block."""

    def __init__(self) -> None:
        if reason := missing():
            raise MissingDependencyError(reason)
        self._process: subprocess.Popen[bytes] | None = None
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed on exit)
        self._cache: Path | None = None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self._stop()
        self._log.close()
        self._drop_cache()

    def _cache_for(self, path: Path) -> str | None:
        if (status := path.stat()).st_size < LARGE_MODEL:
            return None
        cache = path.absolute().with_name(f".{path.name}.{status.st_mtime_ns}")
        if self._cache != cache:
            self._drop_cache()
        self._cache = cache
        return str(cache)

    def _drop_cache(self) -> None:
        if self._cache:
            self._cache.unlink(missing_ok=True)

    def _stop(self) -> None:
        if self._process is not None:
            child_process.stop(self._process)
        self._process = None

    def run(
        self, path: Path, signature: str, feeds: Mapping[str, np.ndarray]
    ) -> dict[str, np.ndarray]:
        """The outputs of one signature, by name."""
        if self._process is None:
            env = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
            self._process = child_process.start(
                [sys.executable, "-P", str(_SCRIPT)], self._log, env
            )
        process, arrays = self._process, {n: np.asarray(x, order="C") for n, x in feeds.items()}
        assert process.stdin and process.stdout
        try:
            with child_process.watched(process, child_process.seconds_allowed()):
                request = os.path.abspath(path), signature, arrays, self._cache_for(path)
                pickle.dump(request, process.stdin)
                process.stdin.flush()
                reply = pickle.load(process.stdout)
        except (EOFError, BrokenPipeError, pickle.UnpicklingError):
            self._stop()
            self._log.seek(0)
            last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
            raise ExportError(
                f"LiteRT crashed (exit status {process.returncode}, after '{last_words:.200}'); if "
                "memory did not run out, try fixed sizes in place of dynamic dimensions, "
                "or export a SavedModel"
            ) from None
        except BaseException:
            self._stop()  # An interrupted exchange would leave its reply for the next call.
            raise
        if isinstance(reply, str):
            raise ExportError(f"LiteRT could not run the model: {' '.join(reply.split()):.600}")
        return reply
