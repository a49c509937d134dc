"""Runtimes run in a process of their own, since native code can crash. It ends with its parent.

Native code can also hang, so a call has a time limit, in such a process or in a thread.

As a script: `child_process.py PARENT_ID COMMAND...` becomes the command.
"""

import contextlib
import ctypes
import os
import signal
import subprocess
import sys
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from contextvars import ContextVar
from typing import IO, NamedTuple, TypeVar

_SET_PARENT_DEATH_SIGNAL = 1
_T = TypeVar("_T")


class TimeLimit(NamedTuple):
    """For one call of a runtime."""

    seconds: float
    # Further seconds for the model's work, of which a slow runtime gets a multiple.
    for_work: float = 0.0


class OutOfTime(Exception):
    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer in {seconds:.3g} s")
        self.seconds = seconds


_LIMIT: ContextVar[TimeLimit | None] = ContextVar("time_limit", default=None)


@contextlib.contextmanager
def limited(limit: TimeLimit) -> Iterator[None]:
    token = _LIMIT.set(limit)
    try:
        yield
    finally:
        _LIMIT.reset(token)


def seconds_allowed(slowness: float = 1.0) -> float | None:
    limit = _LIMIT.get()
    return limit and min(limit.seconds + slowness * limit.for_work, threading.TIMEOUT_MAX)


@contextlib.contextmanager
def watched(process: subprocess.Popen[bytes], seconds: float | None) -> Iterator[None]:
    """Kills the process once the time is up, and then raises `OutOfTime` for what that broke."""
    killed = threading.Event()

    def kill() -> None:
        killed.set()
        process.kill()

    timer = threading.Timer(seconds or 0, kill)
    if seconds:
        timer.start()
    try:
        yield
    except Exception:
        if not killed.is_set():
            raise
    finally:
        timer.cancel()
    if killed.is_set():
        raise OutOfTime(seconds or 0)


def in_time(call: Callable[[], _T], cancel: Callable[[], None]) -> _T:
    """`call()`, in a thread. One that ignores `cancel` is left behind, and delays no exit."""
    if (seconds := seconds_allowed()) is None:
        return call()
    outcome = Future[_T]()

    def run() -> None:
        try:
            outcome.set_result(call())
        except BaseException as error:
            outcome.set_exception(error)

    threading.Thread(target=run, name="jax2tf verification", daemon=True).start()
    try:
        outcome.exception(seconds)
    except TimeoutError:
        raise OutOfTime(seconds) from None
    finally:
        if not outcome.done():
            cancel()
    return outcome.result()


def start(
    command: Sequence[str], log: IO[bytes], env: Mapping[str, str] | None = None
) -> subprocess.Popen[bytes]:
    """The command has to end when its input closes; on Linux it is also killed while busy.

    That happens as soon as the calling thread ends.
    """
    if sys.platform == "linux":
        command = [sys.executable, "-I", "-S", __file__, str(os.getpid()), *command]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, stderr=log, env=env
    )


def stop(process: subprocess.Popen[bytes]) -> None:
    process.kill()
    process.wait()
    for stream in filter(None, (process.stdin, process.stdout)):
        with contextlib.suppress(OSError):
            stream.close()


if __name__ == "__main__":
    ctypes.CDLL(None).prctl(_SET_PARENT_DEATH_SIGNAL, signal.SIGKILL)
    if os.getppid() == int(sys.argv[1]):
        os.execvp(sys.argv[2], sys.argv[2:])
