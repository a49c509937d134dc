"""The errors that jax2tf raises. Each names its cause and the way out, and survives pickling."""

from collections.abc import Iterable
from typing import Any, NamedTuple


class Jax2TfError(Exception):
    """Base class of every error that jax2tf raises on purpose."""


class InputError(Jax2TfError, ValueError):
    """An argument, spec, model or checkpoint is not usable as given."""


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

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.target, self.obstacles)
