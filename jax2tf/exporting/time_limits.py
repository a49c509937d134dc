"""The time that each call of a runtime gets in verification."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

from jax2tf.backends.common import child_process
from jax2tf.backends.common.child_process import TimeLimit
from jax2tf.backends.common.interface import Backend, Runtime
from jax2tf.errors import ExportError
from jax2tf.exporting.answers import Answers, turns_allowed
from jax2tf.frontend.entry import Entry

_LEAST_SECONDS = 60.0
# Multiples of what JAX took to compile and to run; seconds for a turn of a loop, and for a byte.
_COMPILING, _RUNNING, _TURN, _BYTE = 10, 300, 2e-4, 1e-7


class TimedOut(ExportError):
    """A runtime gave no answer in time."""


def default_limit(answers: Collection[Answers], bytes_of_weights: int) -> TimeLimit:
    compiling = max(x.oracle.seconds_to_compile for x in answers)
    work = max(_RUNNING * x.seconds + _TURN * turns_allowed(x.turns) for x in answers)
    return TimeLimit(_LEAST_SECONDS + _COMPILING * compiling + _BYTE * bytes_of_weights, work)


@contextlib.contextmanager
def runtimes(backend: Backend, path: Path, limit: TimeLimit) -> Iterator[Mapping[str, Runtime]]:
    """The backend's, with a limit on every call."""

    def in_time(function: Callable[..., Any], where: str) -> Callable[..., Any]:
        def call(entry: Entry, *args: object) -> Any:
            try:
                with child_process.limited(limit):
                    return function(entry, *args)
            except child_process.OutOfTime as error:
                raise TimedOut(
                    f"{where} gave no answer for {entry.name} in {error.seconds:,.4g} s, where JAX "
                    "gave one. If the model is only slow there, allow more, as with "
                    f"time_limit={10 * max(error.seconds, 6):.0f}; if not, the export hangs."
                ) from None

        return call

    with backend.runtimes(path) as found:
        yield {
            where: Runtime(*(part and in_time(part, where) for part in runtime))  # type: ignore[arg-type]
            for where, runtime in found.items()
        }
