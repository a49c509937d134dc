"""The terminal: the report alone on stdout, progress on stderr, and no start-up noise."""

import contextlib
import faulthandler
import importlib
import logging
import os
import signal
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import TextIO

from jax2tf.cli import wording


class Terminated(BaseException):
    """SIGTERM, raised so that half-written exports are removed as they are on Ctrl-C."""


class Console:
    """Where the command writes: `report` goes to stdout, and all else to stderr."""

    def __init__(
        self, report: TextIO, messages: TextIO, *, quiet: bool, owns_process: bool = False
    ) -> None:
        self.owns_process = owns_process
        self.before_step: Callable[[], None] = lambda: None
        self.notes: list[str] = []
        # The user's own text, which no message rewords.
        self.typed: Sequence[str] = ()
        self._report = report
        self._messages = messages
        self._quiet = quiet
        self._start = time.monotonic()

    def report(self, text: str, end: str = "\n") -> None:
        print(text, end=end, file=self._report, flush=True)

    def message(self, text: str, end: str = "\n") -> None:
        print(text, end=end, file=self._messages, flush=True)

    def progress(self, step: str) -> None:
        self.before_step()
        if not self._quiet:
            self.message(f"[{time.monotonic() - self._start:5.1f} s] {step}")

    def note(self, text: str) -> None:
        """Tell the user of a choice that was made for them. --quiet does not hide it."""
        text = wording.for_command(text, self.typed)
        self.notes.append(text)
        self.message(f"note: {text}")


@contextlib.contextmanager
def open_console(*, quiet: bool, debug: bool) -> Iterator[Console]:
    """Yield a console. Meanwhile the user's prints go to stderr, and SIGTERM raises."""
    # A caller that has replaced the streams keeps its descriptors and its logging.
    owns_process = sys.stdout is sys.__stdout__ and sys.stderr is sys.__stderr__
    report = _take_descriptors(debug) if owns_process else sys.stdout
    with contextlib.redirect_stdout(sys.stderr), _raising_on_sigterm():
        yield Console(report, sys.stderr, quiet=quiet, owns_process=owns_process)


def _take_descriptors(debug: bool) -> TextIO:
    """Redirect descriptors 1 and 2, and return the only stream that still reaches stdout.

    TensorFlow, XLA and LiteRT write to the descriptors from C++, partly before any log level
    applies, and also at exit. So this lasts for the rest of the process.
    """
    sys.stdout.flush()
    report = _duplicate(sys.stdout)
    if debug:
        os.dup2(2, 1)
        return report
    sys.stderr = _duplicate(sys.stderr)
    with open(os.devnull, "w") as nowhere:
        os.dup2(nowhere.fileno(), 1)
        os.dup2(nowhere.fileno(), 2)
    # Without this, a crash in native code would now end the command without a word.
    faulthandler.enable(sys.stderr, all_threads=False)
    _quieten_loggers()
    return report


def _duplicate(stream: TextIO) -> TextIO:
    descriptor = os.dup(stream.fileno())
    return open(descriptor, "w", buffering=1, encoding=stream.encoding, errors="backslashreplace")


def _quieten_loggers() -> None:
    # After a failed read, Orbax's abandoned tasks would each print a traceback.
    sys.unraisablehook = lambda _: None
    warnings.filterwarnings("ignore", module="jax2tf")  # The report has them.
    # absl must create its own logger, which has a class of its own.
    with contextlib.suppress(ImportError):
        importlib.import_module("absl.logging")
    # Filters, since these libraries reset their loggers' levels when they are imported.
    for name in ("absl", "tensorflow", "jax._src.xla_bridge"):
        logging.getLogger(name).addFilter(lambda record: record.levelno >= logging.ERROR)


@contextlib.contextmanager
def _raising_on_sigterm() -> Iterator[None]:
    def terminate(*_: object) -> None:
        raise Terminated

    if threading.current_thread() is not threading.main_thread():
        yield
        return
    previous = signal.signal(signal.SIGTERM, terminate)
    try:
        yield
    finally:
        if signal.getsignal(signal.SIGTERM) is terminate:
            signal.signal(signal.SIGTERM, previous)
