"""The errors that jax2tf raises. Each names its cause and the way out, and survives pickling."""

from collections.abc import Iterable
from typing import NamedTuple

_MAX_LINES, _MAX_LINE_LENGTH, _MAX_LISTED = 6, 400, 8


class Jax2TfError(Exception):
    """Base class of every error that jax2tf raises on purpose."""


class InputError(Jax2TfError, ValueError):
    """An argument, spec, model or checkpoint is not usable as given."""


class InputTypeError(InputError, TypeError):
    """An `InputError` in a case for which JAX or its own converter raises `TypeError`."""


class ExportError(Jax2TfError):
    """The export could not be written, or could not be run once written."""


class VerificationError(ExportError):
    """The export ran, and its answer is not JAX's."""


class MissingDependencyError(Jax2TfError, ImportError):
    """A package or program that this step needs is not installed."""


class Obstacle(NamedTuple):
    """One equation that cannot be converted."""

    primitive: str
    source: str
    reason: str

    def __str__(self) -> str:
        return f"{self.primitive} at {self.source or 'an unknown line'}: {self.reason}"


class UnsupportedError(Jax2TfError, NotImplementedError):
    """The function holds equations that the target cannot run; `obstacles` lists them all."""

    def __init__(self, target: str, obstacles: Iterable[Obstacle]) -> None:
        self.target = target
        self.obstacles = tuple(dict.fromkeys(obstacles))
        lines = "".join(f"\n  - {obstacle}" for obstacle in self.obstacles)
        super().__init__(f"cannot convert for {target}:{lines}")

    def __reduce__(self) -> tuple[object, ...]:
        return type(self), (self.target, self.obstacles)


def summary(error: BaseException) -> str:
    """Returns the type and the first lines of another library's exception."""
    lines = [line[:_MAX_LINE_LENGTH] for line in str(error).splitlines() if line.strip()]
    text = "\n".join(lines[:_MAX_LINES])
    return f"{type(error).__name__}: {text}" if text else type(error).__name__


def listing(items: Iterable[str]) -> str:
    """Returns the first few items, with commas, and how many more there are."""
    items = list(items)
    more = f" and {len(items) - _MAX_LISTED} more" if len(items) > _MAX_LISTED else ""
    return ", ".join(items[:_MAX_LISTED]) + more
