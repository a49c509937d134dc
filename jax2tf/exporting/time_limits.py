"""The time that each call of a runtime gets in verification."""

import contextlib
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.interface import Backend, Runtime
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.errors import ExportError
from jax2tf.exporting.answers import Answers, turns_allowed
from jax2tf.frontend.entry import Entry

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")
_LEAST_SECONDS = 60.0
# Multiples of what JAX took to compile and to run; seconds for a turn of a loop, and for a byte.
_COMPILING, _RUNNING, _TURN, _BYTE = 10, 300, 2e-4, 1e-7


class TimedOut(ExportError):
    """A runtime gave no answer in time."""


def default_limit(answers: Collection[Answers], bytes_of_weights: int) -> TimeLimit:
    """A generous limit, from what JAX took to compile and run the samples."""
    compiling = max(x.oracle.seconds_to_compile for x in answers)
    work = max(_RUNNING * x.seconds + _TURN * turns_allowed(x.turns) for x in answers)
    return TimeLimit(_LEAST_SECONDS + _COMPILING * compiling + _BYTE * bytes_of_weights, work)


def _with_limit(
    function: Callable[Concatenate[Entry, _Arguments], _Result], where: str, limit: TimeLimit
) -> Callable[Concatenate[Entry, _Arguments], _Result]:
    def call(entry: Entry, /, *args: _Arguments.args, **kwargs: _Arguments.kwargs) -> _Result:
        try:
            with timeouts.limited(limit):
                return function(entry, *args, **kwargs)
        except timeouts.OutOfTime as error:
            raise TimedOut(
                f"{where} gave no answer for {entry.name} in {error.seconds:,.4g} s, where JAX "
                "gave one. If the model is only slow there, allow more, as with "
                f"time_limit={10 * max(error.seconds, 6):.0f}; if not, the export hangs."
            ) from None

    return call


@contextlib.contextmanager
def runtimes(backend: Backend, path: Path, limit: TimeLimit) -> Iterator[Mapping[str, Runtime]]:
    """The backend's runtimes for the export at `path`, with a time limit on every call."""
    with backend.runtimes(path) as found:
        yield {
            where: Runtime(
                _with_limit(runtime.run, where, limit),
                _with_limit(runtime.extras, where, limit),
                runtime.gradient and _with_limit(runtime.gradient, where, limit),
            )
            for where, runtime in found.items()
        }
