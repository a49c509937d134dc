"""Writing a TF.js model, and running it again under node."""

import contextlib
import functools
from collections.abc import Hashable, Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.common import attachments
from jax2tf.backends.common.interface import Runtime, Samples, Written
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.tensorflow.checks import PASSED
from jax2tf.backends.tensorflow.context import ConcreteFunction, DimValues, Tensor, TensorFlowTarget
from jax2tf.backends.tensorflow.emit import (
    checks_as_output,
    emit_without_assertions,
    tensor_specs,
    weights,
)
from jax2tf.backends.tensorflow.sizes import run_after, sizes_of
from jax2tf.backends.tfjs import runtime, webgl, writer
from jax2tf.backends.tfjs.checks import require
from jax2tf.backends.tfjs.integer_weights import expand_at_loading
from jax2tf.backends.tfjs.passes import NEVER_EMPTY
from jax2tf.backends.tfjs.policy import POLICY
from jax2tf.backends.tfjs.reader import MOST_WEIGHT_BYTES_ON_WASM
from jax2tf.backends.tfjs.target import OPS, TARGET
from jax2tf.backends.tfjs.weights import EXACT_INTEGERS
from jax2tf.errors import ExportError
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.arrays import ArrayKey
from jax2tf.ir.builder import rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.pipeline import checked_as_legal
from jax2tf.quantise.result import QuantisedGraphs


class Tfjs(QuantisingBackend):
    target: TensorFlowTarget = TARGET
    policy = POLICY
    # Of the graph last lowered, as TF.js holds them. Known before any file is written or run.
    _weight_bytes = 0

    def frozen(self, entry: Entry) -> Graph:
        return webgl.with_integer_checks(entry.frozen_graph())

    def lowered(self, entry: Entry) -> Graph:
        graph = super().lowered(entry)
        graph = rewrite(graph, NEVER_EMPTY) if entry.dynamic_dims else graph
        self._weight_bytes = sum(array.nbytes for _, array in weights(graph, self.target))
        return checked_as_legal(graph, "TF.js's own passes", self.target)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: QuantisedGraphs
    ) -> Written:
        (entry,) = entries
        graph, whole_numbers = expand_at_loading(precision.graphs[entry.name])
        function, arrays = self._trace(entry, graph)
        stored_as: dict[Hashable, str] = {
            ArrayKey(np.asarray(x.const), dtypes.FLOAT32): dtype
            for x, dtype in precision.constants.items()
        }
        stored_as |= {ArrayKey(array): EXACT_INTEGERS for array in whole_numbers}
        counts = writer.write(function, path, arrays, stored_as, self.settings.about.to_dict())
        arrays.clear()
        attachments.write(path, self.settings.attachments)
        if foreign := sorted(set(counts) - OPS):
            raise ExportError(f"a rule made ops that TF.js does not have: {', '.join(foreign)}")
        warnings = webgl.warnings(entry)
        if not self._fits_wasm:
            warnings.append(
                f"the wasm backend keeps up to two copies of the {self._weight_bytes / 1e9:.1f} GB "
                "of weights, and gives wrong answers once its heap of 4 GB is full, so the model "
                "is not verified there; use WebGL, or export the model in parts"
            )
        return Written(counts, warnings=warnings)

    @property
    def _fits_wasm(self) -> bool:
        return self._weight_bytes <= MOST_WEIGHT_BYTES_ON_WASM

    def _trace(self, entry: Entry, graph: Graph) -> tuple[ConcreteFunction, dict[str, np.ndarray]]:
        """Emit a function with a placeholder for each weight, and return those by name too."""
        # In a list, since TensorFlow's caches outlive the function, and would keep the weights.
        pending, arrays = [checks_as_output(graph)], {}

        def placeholder(array: np.ndarray) -> Tensor:
            tensor = tf.raw_ops.Placeholder(dtype=array.dtype, shape=array.shape)
            arrays[tensor.op.name] = array
            return tensor

        def model(inputs: Sequence[Tensor], sizes: DimValues) -> list[Tensor]:
            graph, messages = pending.pop()
            results = emit_without_assertions(graph, inputs, self.target, sizes, placeholder)
            if not messages:
                return results
            *outputs, failure = results
            check = require(tf.equal(failure, PASSED), messages, tf.maximum(failure, 0))
            with tf.control_dependencies([check]):
                return list(map(tf.identity, outputs))

        def run(*inputs: Tensor) -> dict[str, Tensor]:
            sizes = sizes_of([*entry.inputs], entry.input_shapes, inputs)
            conditions = sizes.runtime_conditions([shape for shape, _ in entry.outputs.values()])
            checks = [require(each.holds, [each.fixed_message]) for each in conditions]
            return dict(zip(entry.outputs, run_after(checks, inputs, sizes.values, model)))

        specs = tensor_specs(self.ports(entry).inputs)
        return tf.function(run, specs, autograph=False).get_concrete_function(), arrays

    def missing_runtime(self) -> str | None:
        return runtime.missing()

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        with runtime.TfjsRuntime() as node:

            def run(backend: str, entry: Entry, feeds: Feeds) -> Feeds:
                return node.run(path, feeds, backend)

            backends = node.backends if self._fits_wasm else ["cpu"]
            yield {f"TF.js ({b})": Runtime(functools.partial(run, b)) for b in backends}
