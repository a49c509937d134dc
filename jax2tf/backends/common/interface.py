"""The interface between `export` and a format: `Backend`, and what its methods take and return."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np

from jax2tf.backends.common.about import About
from jax2tf.backends.common.attachments import Attachments
from jax2tf.backends.common.options import FormatOptions
from jax2tf.backends.common.reader import Footprint
from jax2tf.backends.common.stored_cases import Call
from jax2tf.dims import Shape
from jax2tf.errors import InputError, Obstacle, UnsupportedError
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.ir.builder import TensorType
from jax2tf.ir.target import Target
from jax2tf.passes.pipeline import lower
from jax2tf.quantise.recipe import Recipe


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """The options of `export` that every backend is given."""

    quantize: Recipe | None = None
    assume_finite: bool = True
    exact_dtypes: bool = True
    # Whether only the model writes its caches, as in a language model: see `Target`.
    moderate_caches: bool = False
    progress: Callable[[str], None] = lambda step: None
    # Files to store with the export, by plain names. `Format.attachments` reads them back.
    attachments: Attachments = dataclasses.field(default_factory=dict)
    about: About = dataclasses.field(default_factory=About)
    # Whether the export may hold the values of the user's examples, which may be private.
    keeps_examples: bool = False

    def __post_init__(self) -> None:
        if not isinstance(self.exact_dtypes, bool):
            raise InputError(f"exact_dtypes is True or False, not {self.exact_dtypes!r}")
        if not callable(self.progress):
            raise InputError("progress is a function that takes a line of text, such as print")


class Sample(NamedTuple):
    """One call on which an export is compared with JAX: its inputs, and JAX's outputs."""

    entry: Entry
    label: str
    # The inputs. The state comes from the samples before this one; for the parts of it that are
    # given as specs, these also have the values with which the sequence starts.
    feeds: Feeds
    expected: Feeds
    # The inputs before preprocessing, if the signature has any.
    raw: Feeds | None = None
    given_by_user: bool = False
    # Whether the state is reset before this call.
    fresh: bool = False
    # The iterations of all while loops in JAX, and the branches that it took.
    iterations: int = 0
    reached: frozenset[Hashable] = frozenset()


# In the order in which they have to run.
Samples = Sequence[Sample]


def samples_of(entry: Entry, samples: Samples) -> list[Sample]:
    return [sample for sample in samples if sample.entry is entry]


def in_sequence(
    samples: Samples, run: Callable[[Entry, Feeds], Feeds], *, holds_state: bool = False
) -> Iterator[tuple[Sample, Feeds]]:
    """Runs the samples in order, and yields each with its outputs.

    The state is passed from each call to the next, unless `run` holds it.
    """
    state: Feeds = {}
    for sample in samples:
        if sample.fresh and not holds_state:
            state = sample.entry.state.initial
        results = run(sample.entry, sample.feeds | state)
        names = () if holds_state else sample.entry.state.names
        state = {name: results[output_name(name)] for name in names}
        yield sample, results


class Ports(NamedTuple):
    """The types of a signature's inputs and outputs in the file, in the user's order."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]


@dataclasses.dataclass
class Written:
    """What a backend tells the report about the export that it has written."""

    op_counts: dict[str, int]
    jit_compile: bool | str = False
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # By signature, the specs of its "inputs" or "outputs" where pre- or postprocessing sets them.
    processed: dict[str, dict[str, dict[str, str]]] = dataclasses.field(default_factory=dict)
    # By the name of another runtime, the reasons why the file does not run wholly on it.
    limits: dict[str, list[str]] = dataclasses.field(default_factory=dict)
    # For some of those runtimes, whether that was found by running it or by reading.
    limits_basis: dict[str, str] = dataclasses.field(default_factory=dict)
    # The oldest release of the format's runtime that runs the file, by name and number.
    min_runtime: str | None = None


class Runtime(NamedTuple):
    """An export that is loaded on one runtime."""

    # Runs an entry's model, on inputs in the file's dtypes.
    run: Callable[[Entry, Feeds], Feeds]
    # Given the model's outputs on a sample, returns the outputs of the whole signature, with its
    # pre- and postprocessing, and what they should be.
    extras: Callable[[Entry, Sample, Feeds], tuple[Feeds, Feeds]] = lambda *_: ({}, {})
    # In a trainable export: maps inputs and cotangents to the gradients, by the weights' indices.
    gradient: Callable[[Entry, Feeds, Feeds], dict[int, np.ndarray]] | None = None


class Backend(abc.ABC):
    """Writes an export in one format, and runs it on that format's runtimes."""

    # What the runtime can do. A subclass sets it, on the class or before `__init__` runs.
    target: Target
    # The dtypes that `exact_dtypes` keeps at the inputs and outputs.
    exact: frozenset[np.dtype] = frozenset()
    # The sizes to which the export pads its inputs, all of which verification tries.
    buckets = Buckets()
    # Whether XLA compiles the graph, and so fuses away large intermediate arrays.
    is_compiled = False

    def __init__(self, settings: Settings, options: FormatOptions) -> None:
        self.settings, self.options = settings, options
        self.target = dataclasses.replace(
            self.target,
            assume_finite=settings.assume_finite,
            moderate_caches=settings.moderate_caches,
        )

    def unquantised(self) -> Self:
        return type(self)(dataclasses.replace(self.settings, quantize=None), self.options)

    def for_diagnosis(self) -> Self:
        """Returns a silent backend for the many small exports that locate a mismatch."""
        settings = Settings(
            assume_finite=self.settings.assume_finite,
            exact_dtypes=self.settings.exact_dtypes,
            moderate_caches=self.settings.moderate_caches,
        )
        return type(self)(settings, self.options)

    @abc.abstractmethod
    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        """Writes the export at `path`, which does not exist yet. `samples` may be empty."""

    @abc.abstractmethod
    def runtimes(self, path: Path) -> contextlib.AbstractContextManager[Mapping[str, Runtime]]:
        """Loads the export on each runtime that it is meant for, and gives those by name."""

    def finish(self, path: Path, name: str) -> dict[str, Footprint]:
        """Completes what it wrote last, once that is verified. `name` is that of its destination.

        Returns the memory that the model takes on a device, by kind, if the format can tell.
        """
        return {}

    def missing_runtime(self) -> str | None:
        """Returns how to install the runtime, or None if it is installed."""
        return None

    def prepared(self, entry: Entry, example: object) -> tuple[Feeds | None, object]:
        """Returns an example before preprocessing (None without any), and after it."""
        return None, example

    def as_served(self, sample: Sample) -> tuple[Feeds, Feeds] | None:
        """A sample's inputs and JAX's outputs, as the whole signature has them, if known."""
        return sample.feeds, sample.expected

    def write_self_test(self, path: Path, calls: Sequence[Call]) -> None:
        """Adds the test cases to the export at `path`, in a form that its device can run."""
        return

    def obstacles(self, entry: Entry) -> tuple[Obstacle, ...]:
        """Returns the ops that the target cannot run, usually without reading the weights."""
        try:
            lower(import_jaxpr(entry.jaxpr), self.target, optimise=False)
        except UnsupportedError:
            try:  # What the target cannot run may depend only on weights, and be computed now.
                lower(entry.frozen_graph(), self.target, frozen=True)
            except UnsupportedError as error:
                return error.obstacles
        return ()

    def ports(self, entry: Entry, *, with_state: bool = False) -> Ports:
        """Returns the inputs and outputs in the file; `with_state` adds the state that it holds."""
        held = {*entry.state.initial, *entry.state_outputs} if entry.state.held else set()
        hidden = set() if with_state else held

        def stored(name: str, shape: Shape, dtype: np.dtype, declared: np.dtype) -> TensorType:
            # No caller sees held state, and casting it would cost every call.
            is_kept = self.settings.exact_dtypes and declared in self.exact and name not in held
            return shape, declared if is_kept else self.target.physical(dtype)

        inputs = {name: x for name, x in entry.inputs.items() if name not in hidden}
        outputs = {n: entry.outputs[n] for n in entry.outputs_as_written if n not in hidden}
        return Ports(
            {name: stored(name, *x, entry.declared_dtypes[name]) for name, x in inputs.items()},
            {name: stored(name, *y, y[1]) for name, y in outputs.items()},
        )

    def as_stored(self, entry: Entry, feeds: Feeds) -> Feeds:
        """Returns the inputs cast to the dtypes that the file takes."""
        inputs = self.ports(entry, with_state=True).inputs
        return {name: x.astype(inputs[name][1], copy=False) for name, x in feeds.items()}
