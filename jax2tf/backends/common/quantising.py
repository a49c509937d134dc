"""The base class of the backends that write quantised files."""

import abc
import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jax2tf.backends.common.interface import Backend, Samples, Written
from jax2tf.frontend.entry import Entry
from jax2tf.ir import ops
from jax2tf.ir.builder import Rewrites
from jax2tf.ir.graph import Graph, Value
from jax2tf.ir.target import Arithmetic
from jax2tf.passes.widen import round_inputs
from jax2tf.quantise import integer_forms, lossless
from jax2tf.quantise.experts import UNSTACK_EXPERTS
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import CALIBRATED, Recipe, chosen_for, precisions_in
from jax2tf.quantise.result import QuantisedGraphs

# In a report's limits, it lists the ops that are left in floats.
INTEGER_HARDWARE = "integer-only hardware"


class QuantisingBackend(Backend):
    """A backend whose files can hold quantised weights. It declares a policy and `write_as`."""

    policy: Policy

    @property
    def on_cpu(self) -> bool:
        """Whether the file is meant for float32 arithmetic, and not for a GPU's float16."""
        return True

    @abc.abstractmethod
    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        """Write the graphs that `lowered` gave, quantised as `precision` says."""

    def write(self, entries: Sequence[Entry], samples: Samples, path: Path) -> Written:
        graphs = {entry.name: self.lowered(entry) for entry in entries}
        exact = lossless.store(graphs, self.target.name, self.policy, may_scale=self.on_cpu)
        written = self.write_as(entries, samples, path, exact)
        written.warnings += exact.warnings
        return written

    def frozen(self, entry: Entry) -> Graph:
        """The entry's graph before lowering, with its weights as constants."""
        return entry.frozen_graph()

    def lowered(self, entry: Entry) -> Graph:
        """The entry's graph in the target's ops, ready to be quantised or written."""
        self.settings.progress(f"Converting {entry.name}")
        recipe, target = self.settings.quantize, self.target

        def merging_pays(weights: Value, in_region: bool) -> bool:
            is_named = recipe and weights.origin and chosen_for(recipe, weights.origin.names)
            return not is_named and self.target.merging_pays(weights, in_region)

        if recipe:
            arithmetic = self._arithmetic(recipe)
            # The weights of a recurrent layer are quantised as those of its matmuls.
            kernels = {op: kinds for op, kinds in target.kernels.items() if op not in ops.RECURRENT}
            target = dataclasses.replace(
                target, kernels=kernels, merging_pays=merging_pays, arithmetic=arithmetic
            )
        if recipe and "int4" in precisions_in(recipe):
            target = dataclasses.replace(
                target, rewrites=Rewrites(UNSTACK_EXPERTS, target.rewrites)
            )
        graph = round_inputs(self.frozen(entry), self._passed_as_float32(entry))
        if recipe and recipe.integer_io:
            graph, target = integer_forms.prepare(graph, target)
        return lossless.lower_with_float_weights(
            graph, target, self.policy, quantising=bool(recipe)
        )

    def _arithmetic(self, recipe: Recipe) -> Arithmetic:
        if recipe.integer_io:
            return Arithmetic.INTEGER_ONLY
        is_float = {*CALIBRATED, *self.policy.dynamic}.isdisjoint(precisions_in(recipe))
        return Arithmetic.FLOAT if is_float else Arithmetic.QUANTISED

    def _passed_as_float32(self, entry: Entry) -> list[int]:
        """The places of the inputs, other than state, that JAX has in smaller floats."""
        stored = self.ports(entry, with_state=True).inputs
        return [
            place
            for place, (name, (_, dtype)) in enumerate(entry.inputs.items())
            if stored[name][1] == np.float32 != dtype and name not in entry.state.names
        ]
