"""The interface to an existing export: what it holds, how to run it, and how an app loads it.

A reader does not import JAX, and also takes files that other tools wrote.
"""

import abc
import contextlib
import dataclasses
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self, TypedDict

import numpy as np

from jax2tf.backends.common.about import About
from jax2tf.backends.common.protocol import Arrays

# Takes a signature's name, and its inputs in the file's dtypes.
Run = Callable[[str, Arrays], Arrays]


class Port(NamedTuple):
    """An input or an output, as the file has it."""

    # NumPy's name for it, or "string".
    dtype: str
    # A dynamic dimension is its name, or "?". An unknown rank is ("...",).
    shape: tuple[int | str, ...]
    # If it is not 0, the integer n stands for (n - zero_point) * scale.
    scale: float = 0.0
    zero_point: int = 0
    # Where it is known, a shape that the model takes.
    allowed_shape: tuple[int, ...] | None = None

    def __str__(self) -> str:
        return f"{self.dtype}[{','.join(map(str, self.shape))}]"

    @classmethod
    def parse(cls, spec: str) -> Self:
        dtype, _, sizes = spec.removesuffix("]").partition("[")
        return cls(dtype, tuple(int(x) if x.isdecimal() else x for x in sizes.split(",") if x))

    @property
    def example_shape(self) -> tuple[int, ...]:
        guess = tuple(size if isinstance(size, int) else 1 for size in self.shape)
        return guess if self.allowed_shape is None else self.allowed_shape

    @property
    def example_size(self) -> int:
        return math.prod(self.example_shape)

    @property
    def example_bytes(self) -> int:
        return self.example_size * np.dtype(self.dtype).itemsize

    @property
    def is_static(self) -> bool:
        return all(isinstance(size, int) for size in self.shape)

    def stored(self, values: np.ndarray) -> np.ndarray:
        """Real values as the file takes them."""
        if self.scale:
            limits = np.iinfo(self.dtype)
            values = np.clip(np.rint(values / self.scale) + self.zero_point, limits.min, limits.max)
        return values if self.dtype == "string" else np.asarray(values).astype(self.dtype)

    def real(self, stored: np.ndarray) -> np.ndarray:
        return (stored.astype(np.float32) - self.zero_point) * self.scale if self.scale else stored


class SignaturePorts(NamedTuple):
    inputs: dict[str, Port]
    outputs: dict[str, Port]


@dataclasses.dataclass(frozen=True)
class Contents:
    """What an export holds."""

    signatures: dict[str, SignaturePorts]
    op_counts: Mapping[str, int]
    # The bytes of its constants, by the dtype in which they are stored.
    weight_bytes: Mapping[str, int]
    about: About
    # The oldest runtime, as far as the file says.
    min_runtime: str
    # The number of ops by the dtype of their results, where the file says.
    op_dtypes: Mapping[str, int] = dataclasses.field(default_factory=dict)
    # State that `signatures` leaves out, as `Report.state` has it.
    state: Mapping[str, dict[str, str]] = dataclasses.field(default_factory=dict)


class Footprint(TypedDict):
    """What a model takes of one kind of a device's memory."""

    bytes: int
    includes: str
    # The bytes of its largest parts, by their descriptions.
    largest: dict[str, int]


class Usage(NamedTuple):
    """The one call that an app's first lines make."""

    # For an export in a store, its name alone.
    path: Path
    # The names of the files beside it to which it refers.
    sidecars: Sequence[str]
    signature: str
    inputs: dict[str, Port]
    outputs: dict[str, Port]

    @property
    def dtypes(self) -> set[str]:
        return {port.dtype for port in (*self.inputs.values(), *self.outputs.values())}


class Snippet(NamedTuple):
    """A few lines that load a model and call it, on zeros."""

    language: str  # "Python", "JavaScript", "C++" or "Kotlin".
    runtime: str
    lines: Sequence[str]
    # Whether jax2tf's tests run such lines. The others follow the runtime's source.
    tested: bool


class Reader(abc.ABC):
    """An export at a local path."""

    # The name of the format's runtime.
    runtime: str

    def __init__(self, path: Path) -> None:
        self.path = path

    @abc.abstractmethod
    def contents(self) -> Contents:
        """May raise anything on a damaged file."""

    @abc.abstractmethod
    def runtimes(self) -> contextlib.AbstractContextManager[Mapping[str, Run]]:
        """Loads it on each runtime, by name. A call obeys the time limit of `timeouts`."""

    @abc.abstractmethod
    def snippets(self, usage: Usage) -> Iterator[Snippet]:
        """One for each language whose runtime can make this call."""
