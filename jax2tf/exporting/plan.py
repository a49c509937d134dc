"""The options of an export, and the way in which one entry becomes a graph."""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Literal

import numpy as np
import tensorflow as tf

from jax2tf.emit import Store
from jax2tf.errors import Obstacle, UnsupportedError
from jax2tf.exporting import functions
from jax2tf.exporting.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir.graph import Graph
from jax2tf.machine import plain_tensorflow
from jax2tf.passes.pipeline import lower
from jax2tf.passes.regions import compile_between_convolutions
from jax2tf.passes.unroll import unroll_short_loops
from jax2tf.passes.xla_cpu import suit_xla_on_cpu
from jax2tf.targets import TENSORFLOW, TFJS, TFLITE, XLA, Target


@dataclasses.dataclass(frozen=True)
class Settings:
    to: str = "savedmodel"
    jit_compile: bool | Literal["auto"] = False
    trainable: bool = False
    quantize: str | None = None
    assume_finite: bool = True
    progress: Callable[[str], None] = lambda step: None

    @property
    def target(self) -> Target:
        own = {"tfjs": TFJS, "tflite": TFLITE}
        target = own.get(self.to, XLA if self.jit_compile is True else plain_tensorflow())
        return dataclasses.replace(target, assume_finite=self.assume_finite)


@dataclasses.dataclass(frozen=True)
class Plan:
    target: Target
    trainable: bool = False
    compile: bool = False
    # Whether to compile all but the convolutions.
    mixed: bool = False
    # Whether to use the spellings that XLA runs faster on a CPU.
    for_cpu: bool = False

    def graph(self, entry: Entry) -> Graph:
        graph = lower(entry.frozen_graph(), self.target, evaluate=functions.evaluate_now)
        if self.mixed:
            return compile_between_convolutions(graph)
        if self.for_cpu:
            return suit_xla_on_cpu(graph)
        if self.target.name == TENSORFLOW.name:
            unroll_short_loops(graph)
        return graph

    def obstacles(self, entry: Entry) -> tuple[Obstacle, ...]:
        """Found without touching the weights, so that it is quick."""
        if too_large := _too_large(entry, self.target):
            return (too_large,)
        try:
            lower(import_jaxpr(entry.jaxpr), self.target, optimise=False)
        except UnsupportedError:
            try:  # What the target cannot run may depend only on weights, and be computed now.
                self.graph(entry)
            except UnsupportedError as error:
                return error.obstacles
        return ()

    def body(self, entry: Entry, variables: Sequence[tf.Variable], store: Store) -> functions.Body:
        if self.trainable:
            return functions.trainable_body(entry, variables, self.target, store, self.compile)
        return functions.frozen_body(entry, self.graph(entry), self.target, store, self.compile)


def _too_large(entry: Entry, target: Target) -> Obstacle | None:
    if target.max_weight_bytes is None:
        return None
    # At four bytes each, whatever the quantisation: the converter first builds the float model.
    constants = {v: v.const for v in entry.frozen_graph().operands() if v.const is not None}
    if (size := 4 * sum(map(np.size, constants.values()))) < target.max_weight_bytes:
        return None
    reason = (
        f"they take {size / 1e9:.1f} GB, and a {target.name} model holds "
        f"{target.max_weight_bytes / 1e9:.0f} GB; export the model in parts, or as a SavedModel"
    )
    return Obstacle("the weights", entry.name, reason)
