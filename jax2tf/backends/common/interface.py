"""All that `export` asks of a format."""

import abc
import contextlib
import dataclasses
from collections.abc import Callable, Collection, Hashable, Iterator, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType
from typing import Literal, NamedTuple

import numpy as np

from jax2tf.dims import Shape
from jax2tf.errors import Obstacle, UnsupportedError
from jax2tf.frontend.buckets import Buckets
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.ir.builder import TensorType
from jax2tf.ir.graph import Graph, Value
from jax2tf.ir.target import Target
from jax2tf.passes.pipeline import lower
from jax2tf.passes.widen import round_inputs
from jax2tf.quantise import narrow
from jax2tf.quantise.arithmetic import arithmetic_of
from jax2tf.quantise.precision import Precision
from jax2tf.quantise.recipe import Recipe, chosen_for


@dataclasses.dataclass(frozen=True, kw_only=True)
class Settings:
    """`export`'s options, once they are checked."""

    jit_compile: bool | Literal["auto"] = False
    trainable: bool = False
    quantize: Recipe | None = None
    assume_finite: bool = True
    exact_dtypes: bool = True
    buckets: Buckets = dataclasses.field(default_factory=Buckets)
    save_options: object = None
    delegate: str | None = None
    progress: Callable[[str], None] = lambda step: None


class Sample(NamedTuple):
    """Inputs on which to compare an export with JAX, and JAX's answers to them."""

    entry: Entry
    label: str
    # Without the state, which the samples before it have made.
    feeds: Feeds
    expected: Feeds
    # For a signature with preprocessing: what it was given, from which `feeds` came.
    raw: Feeds | None = None
    given_by_user: bool = False
    # Whether the state is the initial one again.
    fresh: bool = False
    # In JAX: the turns of all while loops, and the branches that were taken.
    turns: int = 0
    reached: frozenset[Hashable] = frozenset()


# In the order in which they have to run.
Samples = Sequence[Sample]


def samples_of(entry: Entry, samples: Samples) -> list[Sample]:
    return [sample for sample in samples if sample.entry is entry]


def in_sequence(
    samples: Samples, run: Callable[[Entry, Feeds], Feeds], *, holds_state: bool = False
) -> Iterator[tuple[Sample, Feeds]]:
    """Each sample with its results. Unless `run` holds the state, it takes and returns it."""
    state: Feeds = {}
    for sample in samples:
        if sample.fresh and not holds_state:
            state = sample.entry.state.initial
        results = run(sample.entry, sample.feeds | state)
        state = {name: results[output_name(name)] for name in state}
        yield sample, results


class Ports(NamedTuple):
    """An entry's inputs and outputs as the file has them, in the user's order."""

    inputs: dict[str, TensorType]
    outputs: dict[str, TensorType]


@dataclasses.dataclass
class Written:
    op_counts: dict[str, int]
    jit_compile: bool | str = False
    timings: dict[str, float] = dataclasses.field(default_factory=dict)
    warnings: list[str] = dataclasses.field(default_factory=list)
    # By signature, the "inputs" or "outputs" that pre- or post-processing put in the model's place.
    processed: dict[str, dict[str, dict[str, str]]] = dataclasses.field(default_factory=dict)
    # By the name of a further runtime, what keeps the file from running wholly there.
    limits: dict[str, list[str]] = dataclasses.field(default_factory=dict)


class Runtime(NamedTuple):
    # Runs an entry's model, on inputs in the file's dtypes.
    run: Callable[[Entry, Feeds], Feeds]
    # Given the model's outputs: what else the file computes on a sample, and what that should be.
    extras: Callable[[Entry, Sample, Feeds], tuple[Feeds, Feeds]] = lambda *_: ({}, {})
    # For a trainable export: from an entry's inputs and its outputs' cotangents, by the place of
    # each weight that is trained, its gradient.
    gradient: Callable[[Entry, Feeds, Feeds], dict[int, np.ndarray]] | None = None


class Backend(abc.ABC):
    """One export's view of a format."""

    # What `exact_dtypes` keeps at the inputs and outputs.
    exact: frozenset[np.dtype] = frozenset()

    def __init__(self, settings: Settings, target: Target) -> None:
        self.settings = settings
        self.target = dataclasses.replace(target, assume_finite=settings.assume_finite)

    @abc.abstractmethod
    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        """`path` does not exist yet. `samples` may be empty."""

    @abc.abstractmethod
    def runtimes(self, path: Path) -> contextlib.AbstractContextManager[Mapping[str, Runtime]]:
        """The export, reloaded on each runtime that it is meant for, by that runtime's name."""

    def missing_runtime(self) -> str | None:
        """None if an export can be run here, else how to get the runtime."""
        return None

    def prepared(self, entry: Entry, example: object) -> tuple[Feeds | None, object]:
        """An example as the signature takes it, if that differs, and as the model does."""
        return None, example

    def obstacles(self, entry: Entry) -> tuple[Obstacle, ...]:
        """Found without touching the weights, so that it is quick."""
        try:
            lower(import_jaxpr(entry.jaxpr), self.target, optimise=False)
        except UnsupportedError:
            try:  # What the target cannot run may depend only on weights, and be computed now.
                lower(entry.frozen_graph(), self.target, frozen=True)
            except UnsupportedError as error:
                return error.obstacles
        return ()

    def ports(self, entry: Entry, *, with_state: bool = False) -> Ports:
        """Without the state that the file holds, unless that is asked for."""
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
        inputs = self.ports(entry, with_state=True).inputs
        return {name: x.astype(inputs[name][1], copy=False) for name, x in feeds.items()}


class QuantisingBackend(Backend):
    """One whose files can hold weights in other types than they compute in."""

    # By the dtype of codes, the ops beside layers that compute on them.
    integer_ops: Mapping[np.dtype, Collection[str]] = MappingProxyType({})
    # The widths of the codes that it can expand with a scale for each channel or block.
    code_bits: tuple[int, ...] = ()

    @abc.abstractmethod
    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: Precision
    ) -> Written:
        """As `write`, from graphs that `lowered` gave."""

    def lowered(self, entry: Entry) -> Graph:
        self.settings.progress(f"Converting {entry.name}")
        recipe, target = self.settings.quantize, self.target

        def merging_pays(weights: Value, in_region: bool) -> bool:
            is_named = recipe and weights.origin and chosen_for(recipe, weights.origin.names)
            return not is_named and self.target.merging_pays(weights, in_region)

        target = dataclasses.replace(
            target, merging_pays=merging_pays, arithmetic=arithmetic_of(recipe)
        )
        graph = round_inputs(self.frozen(entry), self._passed_as_float32(entry))
        return narrow.lower_widened(graph, target, halves=recipe is not None)

    def _passed_as_float32(self, entry: Entry) -> list[int]:
        """The places of the inputs that JAX has in narrower floats; the state is not among them."""
        stored = self.ports(entry, with_state=True).inputs
        return [
            place
            for place, (name, (_, dtype)) in enumerate(entry.inputs.items())
            if stored[name][1] == np.float32 != dtype and name not in entry.state.initial
        ]

    def frozen(self, entry: Entry) -> Graph:
        return entry.frozen_graph()

    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        graphs = {entry.name: self.lowered(entry) for entry in entries}
        on_cpu = not self.settings.delegate
        precision = narrow.kept_narrow(graphs, self.target, self.code_bits, scales=on_cpu)
        written = self.write_as(entries, samples, path, precision)
        written.warnings += precision.warnings
        return written
