"""The base of the backends that write quantised files."""

import abc
import dataclasses
from collections.abc import Collection, Mapping, Sequence
from pathlib import Path
from types import MappingProxyType

import numpy as np

from jax2tf.backends.common.interface import Backend, Samples, Written
from jax2tf.frontend.entry import Entry
from jax2tf.ir.graph import Graph, Value
from jax2tf.passes.widen import round_inputs
from jax2tf.quantise import narrow
from jax2tf.quantise.arithmetic import arithmetic_of
from jax2tf.quantise.precision import Precision
from jax2tf.quantise.recipe import chosen_for


class QuantisingBackend(Backend):
    """One whose files can hold weights in other types than they compute in."""

    # By the dtype of codes, the ops beside layers that compute on them.
    integer_ops: Mapping[np.dtype, Collection[str]] = MappingProxyType({})
    # The widths of the codes that it can expand with a scale for each channel or block.
    code_bits: tuple[int, ...] = ()

    @property
    def on_cpu(self) -> bool:
        return True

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
        precision = narrow.kept_narrow(graphs, self.target, self.code_bits, scales=self.on_cpu)
        written = self.write_as(entries, samples, path, precision)
        written.warnings += precision.warnings
        return written
