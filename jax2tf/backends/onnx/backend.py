"""The ONNX backend: the steps from lowered graphs to files, and running those files."""

import contextlib
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.interface import Runtime, Samples, Settings, Written
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.common.subgraph import EntryPoint, all_operators
from jax2tf.backends.onnx import limits, origin, writer
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.options import OnnxOptions
from jax2tf.backends.onnx.policy import POLICY
from jax2tf.backends.onnx.quantise import apply_precision
from jax2tf.backends.onnx.rules import RULES, layers
from jax2tf.backends.onnx.runtime import OnnxRuntime
from jax2tf.backends.onnx.target import target_for
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.graph import Graph
from jax2tf.quantise.result import QuantisedGraphs


class Onnx(QuantisingBackend):
    options: OnnxOptions
    exact = dtypes.BOOLS | dtypes.INTEGERS | dtypes.FLOATS | {np.dtype("float16")}
    policy = POLICY

    def __init__(self, settings: Settings, options: OnnxOptions) -> None:
        self.target = layers.added_to(target_for(options.opset))
        super().__init__(settings, options)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        entry_points = [self._emit(entry, precision) for entry in entries]
        writer.write(entry_points, self.options.opset, path)
        counts = Counter(operator.opcode for operator in all_operators(entry_points))
        found = limits.by_runtime(entry_points, self.options.opset, path)
        return Written(dict(counts.most_common()), limits=found)

    def _emit(self, entry: Entry, precision: QuantisedGraphs) -> EntryPoint:
        graph, ports = precision.graphs[entry.name], self.ports(entry)
        by_name = dict(zip(entry.outputs, graph.outputs))
        graph = Graph(graph.inputs, graph.nodes, [by_name[name] for name in ports.outputs])
        entry_point = OnnxEmitter(entry.name, self.target, RULES).entry_point(graph, ports)
        apply_precision(entry_point, precision, self.options.opset)
        layers.finish(entry_point, self.options.opset)
        return entry_point

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        def run(entry: Entry, feeds: Feeds) -> Feeds:
            return runtime.run(origin.model_path(path, entry.name), feeds)

        with OnnxRuntime() as runtime:
            yield {"ONNX Runtime": Runtime(run)}
