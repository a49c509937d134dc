"""The TFLite Micro backend: LiteRT's flatbuffer with Micro's ops, and the C++ that loads it."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common import attachments
from jax2tf.backends.common.interface import Runtime, Samples, Written
from jax2tf.backends.common.quantising import INTEGER_HARDWARE
from jax2tf.backends.common.reader import Footprint
from jax2tf.backends.common.stored_cases import Call
from jax2tf.backends.common.subgraph import EntryPoint, all_operators
from jax2tf.backends.micro import files, memory, self_test, state
from jax2tf.backends.micro.emitter import MicroEmitter
from jax2tf.backends.micro.headers import Headers
from jax2tf.backends.micro.kernel_limits import avoid_kernel_limits
from jax2tf.backends.micro.options import MicroOptions
from jax2tf.backends.micro.rules import RULES
from jax2tf.backends.micro.runtime import MicroRuntime
from jax2tf.backends.micro.target import POLICY, TARGET
from jax2tf.backends.tflite import compatibility, writer
from jax2tf.backends.tflite.flatbuffer import FlatBufferBackend
from jax2tf.errors import Obstacle
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import RESET_SIGNATURE
from jax2tf.quantise.result import QuantisedGraphs

_FIXED = "TFLite Micro plans its memory beforehand; give every dimension a fixed size, such as 1"
_NOT_EMPTY = "TFLite Micro has no tensor without elements; leave it out of the inputs and outputs"


class Micro(FlatBufferBackend):
    options: MicroOptions
    target = TARGET
    exact = frozenset(map(np.dtype, ("int8", "uint8", "int16", "uint32"))) | {dtypes.INT32}
    policy = POLICY
    # What `write_as` wrote last, and the headers that `finish` gave it.
    _model: EntryPoint
    _headers: Headers

    def emitter(self, name: str) -> MicroEmitter:
        return MicroEmitter(name, self.target, RULES)

    def obstacles(self, entry: Entry) -> tuple[Obstacle, ...]:
        dynamic = tuple(
            Obstacle("a dynamic dimension", f"the input {name}, {dims.spec_text(*spec)}", _FIXED)
            for name, spec in entry.inputs.items()
            if not dims.is_static(*spec[0])
        )
        empty = tuple(
            Obstacle("an empty array", f"{name}, {dims.spec_text(*spec)}", _NOT_EMPTY)
            for name, spec in (*entry.inputs.items(), *entry.outputs.items())
            if dims.is_empty(spec[0])
        )
        return dynamic or empty or super().obstacles(entry)

    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        """Narrow floats are stored in float32, since Micro would expand them into RAM."""
        graphs = QuantisedGraphs({entry.name: self.lowered(entry) for entry in entries})
        return self.write_as(entries, samples, path, graphs)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        """Only the flatbuffer, which is all that a trial needs. Micro runs its first subgraph."""
        self._model = model = self.entry_points(entries, precision)[0]
        if entries[0].state.held:
            is_zero = not any(any(x.tobytes()) for x in entries[0].state.initial.values())
            state.initialise_after_reset(model.subgraph, starts_at_zero=is_zero)
        avoid_kernel_limits([model])
        path.mkdir()
        writer.write([model], [{}], path / files.MODEL, {})
        counts = Counter(operator.opcode for operator in all_operators([model]))
        written = Written(dict(counts.most_common()))
        if entries[0].state.held:  # It is a method of the interpreter, and has no outputs.
            written.processed[RESET_SIGNATURE] = {"outputs": {}}
        if precision.is_integer_only:
            written.limits[INTEGER_HARDWARE] = compatibility.float_operators([model])
        return written

    def finish(self, path: Path, name: str) -> dict[str, Footprint]:
        self.settings.progress("Measuring the arena")
        with MicroRuntime() as micro:
            measured = micro.smallest_arena(path)
        found = memory.footprints(self._model, (path / files.MODEL).stat().st_size, measured)
        memory.check_caps(found, self.options.caps(), is_float=not self.settings.quantize)
        self._headers = Headers(path, name, self._model)
        self._headers.write_all(measured, about := self.settings.about)
        attachments.write(path, {**self.settings.attachments, **about.as_attachments()})
        return found

    def write_self_test(self, path: Path, calls: Sequence[Call]) -> None:
        self_test.write(self._headers, calls)

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        def run(entry: Entry, feeds: Feeds) -> Feeds:
            if not isinstance(entry, ResetEntry):
                return micro.run(path, feeds)
            micro.reset(path)
            return {name: np.ones(*entry.outputs[name]) for name in entry.own_outputs}

        with MicroRuntime() as micro:
            yield {self.target.name: Runtime(run)}
