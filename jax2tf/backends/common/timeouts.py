"""A time limit on calls of a runtime, since native code can hang."""

import contextlib
import threading
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextvars import ContextVar
from numbers import Real
from typing import NamedTuple, TypeVar

from jax2tf.errors import InputError

_T = TypeVar("_T")


class TimeLimit(NamedTuple):
    """The time allowed for one call of a runtime."""

    seconds: float
    # Further seconds for the model's work, of which a slow runtime gets a multiple.
    for_work: float = 0.0


class OutOfTime(Exception):
    """A call ran past its time limit."""

    def __init__(self, seconds: float) -> None:
        super().__init__(f"no answer in {seconds:.3g} s")
        self.seconds = seconds


_LIMIT: ContextVar[TimeLimit | None] = ContextVar("time_limit", default=None)


def check_seconds(seconds: object) -> None:
    """Raises unless this can be the user's `time_limit`."""
    is_positive = isinstance(seconds, Real) and float(seconds) > 0
    if seconds is not None and (isinstance(seconds, bool) or not is_positive):
        raise InputError(f"time_limit is a number of seconds above 0, not {seconds!r}")


@contextlib.contextmanager
def limited(limit: TimeLimit) -> Iterator[None]:
    """Apply `limit` to each call of a runtime inside the block."""
    token = _LIMIT.set(limit)
    try:
        yield
    finally:
        _LIMIT.reset(token)


def seconds_allowed(slowness: float = 1.0) -> float | None:
    """The current limit, if any, for a runtime `slowness` times as slow as a native one."""
    limit = _LIMIT.get()
    return limit and min(limit.seconds + slowness * limit.for_work, threading.TIMEOUT_MAX)


def call_with_limit(
    call: Callable[[], _T], cancel: Callable[[], None], seconds: float | None
) -> _T:
    """Return `call()`, run in a thread; after `seconds`, call `cancel` and raise `OutOfTime`.

    Ctrl-C cancels too. A call that ignores `cancel` is left behind, and delays no exit.
    """
    if seconds is None:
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
