"""Putting a time limit on each call of a backend's runtimes, and wording the error."""

import contextlib
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Concatenate, ParamSpec, TypeVar

from jax2tf.backends.common import timeouts
from jax2tf.backends.common.interface import Backend, Runtime
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.errors import ExportError
from jax2tf.frontend.entry import Entry

_Arguments = ParamSpec("_Arguments")
_Result = TypeVar("_Result")


class TimedOut(ExportError):
    """A runtime gave no answer in time."""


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
