"""Ctrl-C and SIGTERM, so that an export which was stopped is never put in place.

Python drops an exception that a handler raises inside a finaliser, and a library may turn it into
another. So it is remembered, and raised again.
"""

import contextlib
import signal
import threading
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from types import FrameType

_Handler = Callable[[int, FrameType | None], object]
SIGNALS = (signal.SIGINT, signal.SIGTERM)


class InterruptGuard:
    """Remembers the exception that a signal raised, until the export commits to finishing."""

    def __init__(self, outer: "InterruptGuard | None") -> None:
        self._outer = outer
        self._stop: BaseException | None = None
        self.committed = False
        # The first that came after the commit, which could no longer stop the export.
        self.late: BaseException | None = None
        self.handlers: dict[int, _Handler | signal.Handlers] = {}

    def check(self) -> None:
        """Raises the exception of a signal that has come."""
        if self._outer is not None:
            self._outer.check()
        if self._stop is not None:
            raise self._stop

    def before(self, progress: Callable[[str], None]) -> Callable[[str], None]:
        """Returns `progress`, with a check for signals before each step."""

        def checked(step: str) -> None:
            self.check()
            progress(step)

        return checked

    def commit(self) -> None:
        """Checks for signals a last time, and holds back those that come later."""
        self.committed = True
        self.check()
        if self._outer is not None:
            self._outer.commit()

    def ignore_from_now(self) -> None:
        """Ignores signals in a process that has only to exit, which is slow with TensorFlow."""
        for number in self.handlers:
            self.handlers[number] = signal.SIG_IGN
            signal.signal(number, signal.SIG_IGN)

    def around(self, handler: _Handler) -> _Handler:
        def remembering(number: int, frame: FrameType | None) -> None:
            try:
                handler(number, frame)
            except BaseException as stop:
                if self.committed:
                    self.late = self.late or stop
                    return
                self._stop = stop
                raise

        return remembering


_ACTIVE: ContextVar[InterruptGuard | None] = ContextVar("guard", default=None)


@contextlib.contextmanager
def guarded() -> Iterator[InterruptGuard]:
    """Watches the signals. One that comes after the commit is raised at the end, with a note.

    A guard inside another commits that too, which then sees the late signals.
    """
    guard = InterruptGuard(_ACTIVE.get())
    previous: dict[int, _Handler] = {}
    if threading.current_thread() is threading.main_thread():
        previous = {n: handler for n in SIGNALS if callable(handler := signal.getsignal(n))}
    guard.handlers.update(previous)
    token = _ACTIVE.set(guard)
    try:
        for number, handler in previous.items():
            signal.signal(number, guard.around(handler))
        yield guard
    except Exception:
        guard.check()
        raise
    finally:
        _ACTIVE.reset(token)
        for each in guard.handlers.items():
            signal.signal(*each)
    guard.check()
    if guard.late is not None:
        guard.late.add_note("The export had been put in place.")
        raise guard.late
