"""What the backends that write .tflite flatbuffers share: from lowered graphs to subgraphs."""

import abc
from collections.abc import Sequence

from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.common.subgraph import EntryPoint
from jax2tf.backends.tflite import state
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.backends.tflite.quantisation import apply_precision
from jax2tf.frontend.entry import Entry
from jax2tf.ir.builder import rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.loops import STACKED_LAYERS
from jax2tf.quantise.result import QuantisedGraphs


class FlatBufferBackend(QuantisingBackend):
    @abc.abstractmethod
    def emitter(self, name: str) -> LiteRtEmitter:
        """An emitter for the signature of that name, with the runtime's rules."""

    def frozen(self, entry: Entry) -> Graph:
        graph = entry.frozen_graph()
        return rewrite(graph, STACKED_LAYERS) if graph.holds("scan") else graph

    def entry_points(
        self, entries: Sequence[Entry], precision: QuantisedGraphs
    ) -> list[EntryPoint]:
        """A subgraph for each entry, in its precision, with any held state in variables."""
        entry_points = [self._emit(entry, precision) for entry in entries]
        if entries[0].state.held:
            pairs = dict(zip(entries[0].state.initial, entries[0].state_outputs))
            initialiser = state.as_initialiser(self._emit(entries[-1], precision), pairs)
            entry_points = [state.move_to_variables(x, pairs, initialiser) for x in entry_points]
        return entry_points

    def _emit(self, entry: Entry, precision: QuantisedGraphs) -> EntryPoint:
        graph, ports = precision.graphs[entry.name], self.ports(entry, with_state=True)
        by_name = dict(zip(entry.outputs, graph.outputs))
        graph = Graph(graph.inputs, graph.nodes, [by_name[name] for name in ports.outputs])
        entry_point = self.emitter(entry.name).entry_point(graph, ports)
        apply_precision(entry_point, precision)
        return entry_point
