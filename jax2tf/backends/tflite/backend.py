"""Writing a LiteRT file, and running it again."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import (
    Runtime,
    Sample,
    Samples,
    Written,
    samples_of,
)
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.tflite import compatibility, gpu, runtime, state, webgpu, writer
from jax2tf.backends.tflite.emit import emit
from jax2tf.backends.tflite.encode import INTEGER_OPS, encode
from jax2tf.backends.tflite.gpu_forms import FOR_GPU, GPU_RULES
from jax2tf.backends.tflite.model import Signature
from jax2tf.backends.tflite.options import TfliteOptions
from jax2tf.backends.tflite.passes import NEVER_EMPTY
from jax2tf.backends.tflite.rules import RULES
from jax2tf.backends.tflite.target import TARGET
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.random_inputs import small_sizes
from jax2tf.ir.builder import rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.loops import STACKED_LAYERS
from jax2tf.passes.pipeline import checked_as_legal
from jax2tf.quantise.precision import Precision


class Tflite(QuantisingBackend):
    options: TfliteOptions
    target = TARGET
    exact = (dtypes.INTEGERS | {np.dtype("float16")}) - {np.dtype("uint64")}
    integer_ops, code_bits = INTEGER_OPS, (4, 8)

    @property
    def on_cpu(self) -> bool:
        return not self.options.delegate

    def frozen(self, entry: Entry) -> Graph:
        graph = entry.frozen_graph()
        has_scan = any(node.op == "scan" for node in graph.walk())
        return rewrite(graph, STACKED_LAYERS) if has_scan else graph

    def lowered(self, entry: Entry) -> Graph:
        graph = rewrite(super().lowered(entry), NEVER_EMPTY)
        graph = rewrite(graph, FOR_GPU) if self.options.delegate else graph
        return checked_as_legal(graph, "LiteRT's own passes", self.target)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: Precision
    ) -> Written:
        signatures = [self._signature(entry, samples, precision) for entry in entries]
        if entries[0].state.held:
            pairs = dict(zip(entries[0].state.initial, entries[0].state_outputs))
            first = state.initialiser_from(self._signature(entries[-1], (), precision), pairs)
            signatures = [state.hold(signature, pairs, first) for signature in signatures]
        webgpu.avoid_wrong_forms(signatures)
        counts = writer.write(signatures, path)
        limits = {"LiteRT.js": compatibility.in_browsers(signatures, path.stat().st_size)}
        limits["GPU delegate"] = (
            gpu.fallbacks(signatures) if self.options.delegate else [gpu.NOT_ASKED_FOR]
        )
        if precision.ports:
            limits["integer-only hardware"] = compatibility.float_arithmetic(signatures)
        return Written(counts, limits=limits)

    def _signature(self, entry: Entry, samples: Samples, precision: Precision) -> Signature:
        graph, ports = precision.graphs[entry.name], self.ports(entry, with_state=True)
        by_name = dict(zip(entry.outputs, graph.outputs))
        graph = Graph(graph.inputs, graph.nodes, [by_name[name] for name in ports.outputs])
        sizes = _first_sizes(entry, samples_of(entry, samples))
        signature = emit(
            entry.name,
            graph,
            ports,
            sizes,
            self.target,
            GPU_RULES if self.options.delegate else RULES,
        )
        encode(signature, precision)
        return signature

    def missing_runtime(self) -> str | None:
        return runtime.missing()

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        with runtime.LiteRt() as litert:
            yield {"LiteRT": Runtime(lambda entry, feeds: litert.run(path, entry.name, feeds))}


def _first_sizes(entry: Entry, samples: Sequence[Sample]) -> dict[str, int]:
    """Sizes that the specs allow, so that the file can be allocated before it is resized."""
    if (sizes := small_sizes(entry)) is not None:
        return sizes
    return entry.sizes_of(samples[0].feeds)
