"""The ONNX backend: the steps from lowered graphs to files, and running those files."""

import contextlib
import dataclasses
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import ml_dtypes
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.interface import (
    Backend,
    Ports,
    Runtime,
    Sample,
    Samples,
    Settings,
    Written,
)
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.common.subgraph import EntryPoint, all_operators
from jax2tf.backends.onnx import layer_kernels, limits, origin, writer
from jax2tf.backends.onnx.channels_first import ChannelsFirstEmitter
from jax2tf.backends.onnx.options import OnnxOptions
from jax2tf.backends.onnx.policy import POLICY, check_recipe
from jax2tf.backends.onnx.quantise import apply_precision
from jax2tf.backends.onnx.rules import RULES
from jax2tf.backends.onnx.runtime import OnnxRuntime
from jax2tf.backends.onnx.target import KERNELS_SINCE, target_for
from jax2tf.dims import Shape
from jax2tf.errors import Obstacle
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.frontend.state import output_name
from jax2tf.ir.builder import TensorType, rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.loops import STACKED_LAYERS
from jax2tf.quantise.result import QuantisedGraphs


class Onnx(QuantisingBackend):
    options: OnnxOptions
    exact = dtypes.BOOLS | dtypes.INTEGERS | dtypes.FLOATS | {np.dtype("float16")}
    policy = POLICY

    def __init__(self, settings: Settings, options: OnnxOptions) -> None:
        check_recipe(settings.quantize, options.opset)
        self.target = layer_kernels.added_to(target_for(options.opset))
        super().__init__(settings, options)

    def ports(self, entry: Entry, *, with_state: bool = False) -> Ports:
        """bfloat16 travels as float32, since ONNX Runtime's bindings take no arrays of it."""

        def passed(shape: Shape, dtype: np.dtype) -> TensorType:
            return shape, dtypes.FLOAT32 if dtype == ml_dtypes.bfloat16 else dtype

        sides = super().ports(entry, with_state=with_state)
        return Ports(*({name: passed(*x) for name, x in side.items()} for side in sides))

    def obstacles(self, entry: Entry) -> tuple[Obstacle, ...]:
        """Also names the opset, where a later one would lift an obstacle."""
        left, own = super().obstacles(entry), self.options.opset
        lifted: list[Obstacle] = []
        for opset in (later for later in KERNELS_SINCE if later > own and left):
            newer = type(self)(self.settings, OnnxOptions(opset=opset))
            places = {(x.primitive, x.source) for x in Backend.obstacles(newer, entry)}
            reason = f"opset {own} is too old for it; set opset={opset} or more"
            lifted += [x._replace(reason=reason) for x in left if x[:2] not in places]
            left = tuple(x for x in left if x[:2] in places)
        return (*lifted, *left)

    def frozen(self, entry: Entry) -> Graph:
        """Only constants can be quantised, so a scan over layers' weights is then unrolled."""
        graph = entry.frozen_graph()
        return rewrite(graph, STACKED_LAYERS) if self.settings.quantize else graph

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        entry_points = [self._emit(entry, precision) for entry in entries]
        renamed = {old: new for x in entries for old, new in _output_names(x).items() if old != new}
        labels = {renamed.get(name, name): x for name, x in self.settings.about.labels.items()}
        about = dataclasses.replace(self.settings.about, labels=labels)
        writer.write(entry_points, self.options.opset, path, about, self.settings.attachments)
        counts = Counter(operator.opcode for operator in all_operators(entry_points))
        found = limits.by_runtime(entry_points, self.options.opset, path)
        written = Written(dict(counts.most_common()), limits=found)
        written.limits_basis = {runtime: limits.BASIS[runtime] for runtime in found}
        for entry in entries:
            self._report_renamed_outputs(entry, written)
        return written

    def _report_renamed_outputs(self, entry: Entry, written: Written) -> None:
        names, outputs = _output_names(entry), self.ports(entry).outputs
        for name in (name for name in names if names[name] != name):
            specs = {names[each]: dims.spec_text(*y) for each, y in outputs.items()}
            written.processed[entry.name] = {"outputs": specs}
            written.warnings.append(
                f"the output {name!r} of {entry.name} is named {names[name]}, since in ONNX an "
                "output cannot share an input's name"
            )

    def _emit(self, entry: Entry, precision: QuantisedGraphs) -> EntryPoint:
        graph, ports = precision.graphs[entry.name], self.ports(entry)
        by_name = dict(zip(entry.outputs, graph.outputs))
        graph = Graph(graph.inputs, graph.nodes, [by_name[name] for name in ports.outputs])
        names = _output_names(entry)
        ports = Ports(ports.inputs, {names[name]: y for name, y in ports.outputs.items()})
        entry_point = ChannelsFirstEmitter(entry.name, self.target, RULES).entry_point(graph, ports)
        apply_precision(entry_point, precision, self.options.opset)
        return entry_point

    def as_served(self, sample: Sample) -> tuple[Feeds, Feeds]:
        names = _output_names(sample.entry)
        return sample.feeds, {names[name]: y for name, y in sample.expected.items()}

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        def run(entry: Entry, feeds: Feeds) -> Feeds:
            outputs = runtime.run(origin.model_path(path, entry.name), feeds)
            return {name: outputs[stored] for name, stored in _output_names(entry).items()}

        with OnnxRuntime() as runtime:
            yield {"ONNX Runtime": Runtime(run)}


def _output_names(entry: Entry) -> dict[str, str]:
    """Each output's name in the file: its own, or as for state if an input has that too."""
    names = {name: name for name in entry.outputs}
    for name in (name for name in entry.outputs if name in entry.inputs):
        taken = {*entry.inputs, *names.values()}
        while names[name] in taken:
            names[name] = output_name(names[name])
    return names
