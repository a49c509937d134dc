"""Writing a TF.js model, and running it again under node."""

import contextlib
import functools
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.backends.common.interface import Runtime, Samples, Written
from jax2tf.backends.common.quantising import QuantisingBackend
from jax2tf.backends.tensorflow.checks import PASSED
from jax2tf.backends.tensorflow.context import Tensor, TensorFlowTarget
from jax2tf.backends.tensorflow.emit import emit_as_it_is, tensor_specs, with_failure
from jax2tf.backends.tensorflow.sizes import run_after, sizes_of
from jax2tf.backends.tfjs import runtime, webgl, writer
from jax2tf.backends.tfjs.checks import require
from jax2tf.backends.tfjs.passes import NEVER_EMPTY
from jax2tf.backends.tfjs.target import OPS, TARGET
from jax2tf.backends.tfjs.weights import fingerprint
from jax2tf.errors import ExportError
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.inputs import Feeds
from jax2tf.ir.builder import rewrite
from jax2tf.ir.graph import Graph
from jax2tf.passes.pipeline import checked_as_legal
from jax2tf.quantise.precision import Precision

_WASM_HEAP = 2**32


class Tfjs(QuantisingBackend):
    target: TensorFlowTarget = TARGET

    def frozen(self, entry: Entry) -> Graph:
        return webgl.with_integer_checks(entry.frozen_graph())

    def lowered(self, entry: Entry) -> Graph:
        graph = super().lowered(entry)
        graph = rewrite(graph, NEVER_EMPTY) if entry.dynamic_dims else graph
        return checked_as_legal(graph, "TF.js's own passes", self.target)

    def write_as(
        self, entries: Sequence[Entry], samples: Samples, path: Path, precision: Precision
    ) -> Written:
        (entry,), weights = entries, {}
        # In a list, since TensorFlow's caches outlive the function, and would keep the weights.
        graphs = [precision.graphs[entry.name]]
        narrowed = {fingerprint(np.asarray(x.const)): to for x, to in precision.constants.items()}

        def stand_in(array: np.ndarray) -> Tensor:
            tensor = tf.raw_ops.Placeholder(dtype=array.dtype, shape=array.shape)
            weights[tensor.op.name] = array
            return tensor

        def model(inputs: Sequence[Tensor], sizes: Mapping[str, int | Tensor]) -> list[Tensor]:
            graph, messages = with_failure(graphs.pop())
            results = emit_as_it_is(graph, inputs, self.target, sizes, stand_in)
            if not messages:
                return results
            *outputs, failure = results
            check = require(tf.equal(failure, PASSED), messages, tf.maximum(failure, 0))
            with tf.control_dependencies([check]):
                return list(map(tf.identity, outputs))

        def run(*inputs: Tensor) -> dict[str, Tensor]:
            sizes = sizes_of([*entry.inputs], entry.input_shapes, inputs)
            conditions = sizes.needed([shape for shape, _ in entry.outputs.values()])
            checks = [require(each.holds, [each.broken]) for each in conditions]
            return dict(zip(entry.outputs, run_after(checks, inputs, sizes.values, model)))

        specs = tensor_specs(self.ports(entry).inputs)
        function = tf.function(run, specs, autograph=False).get_concrete_function()
        counts = writer.write(function, path, weights, narrowed)
        size = sum(array.nbytes for array in weights.values())
        weights.clear()
        if foreign := sorted(set(counts) - OPS):
            raise ExportError(f"a rule made ops that TF.js does not have: {', '.join(foreign)}")
        warnings = webgl.warnings(entry)
        if 2 * size > _WASM_HEAP:
            warnings.append(
                f"the wasm backend keeps up to two copies of the {size / 1e9:.1f} GB of weights, "
                "which its heap of 4 GB may not hold; use WebGL, or export the model in parts"
            )
        return Written(counts, warnings=warnings)

    def missing_runtime(self) -> str | None:
        return runtime.missing()

    @contextlib.contextmanager
    def runtimes(self, path: Path) -> Iterator[Mapping[str, Runtime]]:
        with runtime.Node() as node:

            def run(backend: str, entry: Entry, feeds: Feeds) -> Feeds:
                return node.run(path, feeds, backend)

            yield {f"TF.js ({b})": Runtime(functools.partial(run, b)) for b in node.backends}
