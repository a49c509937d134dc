"""A second Python process for native code that can crash, and that prints past Python's streams."""

import contextlib
import os
import pickle
import subprocess
import sys
import threading
from collections.abc import Callable
from typing import Any, TypeVar

Result = TypeVar("Result")
_LOCK = threading.Lock()
# By the process that started it, so that a fork starts its own. It ends when its input closes.
_WORKERS: dict[int, subprocess.Popen[bytes]] = {}


class CrashError(Exception):
    """The worker died; the message is its exit status."""


def call(function: Callable[..., Result], *args: Any) -> Result:
    """Run a module-level function there. What it raises has to survive pickling."""
    with _LOCK:
        worker = _WORKERS.pop(os.getpid(), None)
        worker = worker if worker and worker.poll() is None else _start()
        assert worker.stdin and worker.stdout
        try:
            pickle.dump((function, args), worker.stdin)
            worker.stdin.flush()
            result, error = pickle.load(worker.stdout)
        except BaseException as failure:
            worker.kill()
            with contextlib.suppress(OSError):
                worker.communicate()
            if isinstance(failure, EOFError | BrokenPipeError | pickle.UnpicklingError):
                raise CrashError(f"exit status {worker.wait()}") from None
            raise
        _WORKERS[os.getpid()] = worker
    if error is not None:
        raise error
    return result


def _start() -> subprocess.Popen[bytes]:
    return subprocess.Popen(
        [sys.executable, "-P", "-m", __name__],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path), "CUDA_VISIBLE_DEVICES": ""},
    )


def _serve() -> None:
    with os.fdopen(os.dup(1), "wb") as replies:
        os.dup2(2, 1)
        while sys.stdin.buffer.peek(1):  # type: ignore[union-attr]
            function, args = pickle.load(sys.stdin.buffer)
            reply: tuple[Any, Exception | None]
            try:
                reply = function(*args), None
            except Exception as error:
                reply = None, error
            pickle.dump(reply, replies)
            replies.flush()


if __name__ == "__main__":
    _serve()
