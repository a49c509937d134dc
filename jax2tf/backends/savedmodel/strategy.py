"""How an entry becomes a TensorFlow function: its target, and what XLA compiles of it."""

import dataclasses
from collections.abc import Sequence

import tensorflow as tf

from jax2tf.backends.savedmodel import functions, overhead
from jax2tf.backends.savedmodel.state import HeldState
from jax2tf.backends.savedmodel.variables import WeightVariables
from jax2tf.backends.tensorflow.context import TensorFlowTarget
from jax2tf.backends.tensorflow.passes.regions import compile_between_convolutions
from jax2tf.backends.tensorflow.passes.xla_cpu import rewrite_for_xla_cpu
from jax2tf.frontend.entry import Entry
from jax2tf.ir.graph import Graph
from jax2tf.passes.empty_arrays import guard_small_inputs
from jax2tf.passes.pipeline import checked_as_legal, lower
from jax2tf.passes.unroll import unroll_short_loops


@dataclasses.dataclass(frozen=True)
class CompileStrategy:
    target: TensorFlowTarget
    trainable: bool = False
    compile: bool = False
    # Whether to compile all but the convolutions.
    mixed: bool = False
    # Whether to use the forms that XLA runs faster on a CPU.
    for_cpu: bool = False

    def graph(self, entry: Entry) -> Graph:
        """The entry's legal graph, with frozen weights."""
        graph = guard_small_inputs(lower(entry.frozen_graph(), self.target, frozen=True))
        if self.mixed:
            graph = compile_between_convolutions(graph)
        elif self.for_cpu:
            graph = rewrite_for_xla_cpu(graph)
        elif not self.target.compiled:
            unroll_short_loops(graph)
        return checked_as_legal(graph, "TensorFlow's own passes", self.target)

    def convert(
        self,
        entry: Entry,
        variables: Sequence[tf.Variable],
        store: WeightVariables,
        state: HeldState,
    ) -> functions.ModelFunction:
        target, compile = self.target, self.compile
        if self.trainable:
            return functions.trainable_body(entry, variables, target, store, state, compile)
        graph = self.graph(entry)
        advice = () if target.compiled else tuple(overhead.advice(entry.name, graph))
        body = functions.frozen_body(entry, graph, target, store, state, compile)
        return body._replace(advice=advice)
