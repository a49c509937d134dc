"""Running a runtime in a child process, so that its crash or hang is an error that we can report.

The child runs a worker: a script that loads models and answers the requests of `protocol.py`.
"""

import contextlib
import os
import subprocess
import sys
import tempfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import IO, Self

import numpy as np

from jax2tf.backends.common import protocol, timeouts
from jax2tf.errors import ExportError

_DIE_WITH_PARENT = Path(__file__).with_name("die_with_parent.py")


def python_command(worker: Path) -> list[str]:
    """The command that runs a worker written in Python, which calls `protocol.serve`."""
    return [sys.executable, "-P", str(worker)]


class RuntimeProcess:
    """A worker process, started on first use and again after a crash. Use it in a `with` block.

    `name` and `crash_advice` go into error messages.
    """

    def __init__(self, name: str, command: Sequence[str], crash_advice: str) -> None:
        self._name, self._command, self._crash_advice = name, command, crash_advice
        self._process: subprocess.Popen[bytes] | None = None
        self._log: IO[bytes]

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    def call(
        self, path: Path, inputs: Mapping[str, np.ndarray], seconds: float | None, **options: object
    ) -> protocol.Message:
        """Run the model at `path`. Raises `OutOfTime` after `seconds`, or `ExportError`."""
        process = self._process = self._process or self._start()
        request = {"path": os.path.abspath(path), **options}
        arrays = {name: np.asarray(x) for name, x in inputs.items()}

        def exchange() -> protocol.Message:
            assert process.stdin and process.stdout
            protocol.send(process.stdin, request, arrays)
            return protocol.receive(process.stdout)

        try:
            reply = timeouts.call_with_limit(exchange, process.kill, seconds)
        except (EOFError, OSError):
            printed = self._last_error_printed()
            self.stop()
            raise ExportError(
                f"{self._name} crashed (exit status {process.returncode}, after '{printed:.300}'); "
                f"{self._crash_advice}"
            ) from None
        except BaseException:
            self.stop()  # An interrupted exchange would leave its reply for the next call.
            raise
        if reply.header.get("fatal"):
            self.stop()
        if "error" in reply.header:
            reason = " ".join(str(reply.header["error"]).split())
            raise ExportError(f"{self._name} could not run the model: {reason:.600}")
        return reply

    def stop(self) -> None:
        if self._process is None:
            return
        process, self._process = self._process, None
        process.kill()
        process.wait()
        for stream in filter(None, (process.stdin, process.stdout, self._log)):
            with contextlib.suppress(OSError):
                stream.close()

    def _start(self) -> subprocess.Popen[bytes]:
        # An idle worker ends when its input closes. On Linux a busy one is killed too.
        guard = [sys.executable, "-I", "-S", str(_DIE_WITH_PARENT), str(os.getpid())]
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (`stop` closes it)
        return subprocess.Popen(
            [*guard, *self._command] if sys.platform == "linux" else self._command,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | {"PYTHONPATH": os.pathsep.join(sys.path)},
        )

    def _last_error_printed(self) -> str:
        """The worker's last line that mentions an error, or else its last line."""
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        errors = [line for line in lines if "error" in line.lower()]
        return (errors or lines or [""])[-1].strip()
