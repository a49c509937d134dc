"""An existing SavedModel: what it holds, and running it."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping

import numpy as np
import tensorflow as tf
from tensorflow.core.protobuf import meta_graph_pb2, saved_model_pb2

from jax2tf.backends.common import attachments, timeouts
from jax2tf.backends.common.about import FILE, About
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.reader import Contents, Port, Reader, Run, SignaturePorts
from jax2tf.backends.savedmodel import origin, snippets
from jax2tf.backends.tensorflow.op_names import NOT_COUNTED
from jax2tf.errors import ExportError, summary


class SavedModelReader(Reader):
    runtime = "TensorFlow"
    snippets = staticmethod(snippets.snippets)

    def contents(self) -> Contents:
        saved = saved_model_pb2.SavedModel.FromString((self.path / origin.GRAPH).read_bytes())
        graph = saved.meta_graphs[0]
        names = sorted(name for name in graph.signature_def if not name.startswith("__"))
        names.sort(key=lambda name: (name != "serving_default", name == "reset"))
        served = {name: graph.signature_def[name] for name in names}
        signatures = {
            name: SignaturePorts(
                *({n: _port(x[n]) for n in sorted(x)} for x in (s.inputs, s.outputs))
            )
            for name, s in served.items()
        }
        results = (y.name for signature in served.values() for y in signature.outputs.values())
        nodes = list(_reached(graph.graph_def, results))
        constants = (node.attr["value"].tensor for node in nodes if node.op == "Const")
        arrays = [(tf.as_dtype(x.dtype), [n.size for n in x.tensor_shape.dim]) for x in constants]
        if (variables := self.path / "variables/variables.index").exists():
            checkpoint = tf.train.load_checkpoint(str(variables.with_suffix("")))
            shapes = checkpoint.get_variable_to_shape_map()
            arrays += [(x, shapes[n]) for n, x in checkpoint.get_variable_to_dtype_map().items()]
        weights = Counter[str]()
        for dtype, shape in arrays:
            weights[dtype.name] += math.prod(shape) * dtype.size * (dtype != tf.string)
        about = json.loads(attachments.read(self.path / origin.EXTRA).get(FILE, "{}"))
        ops = Counter(node.op for node in nodes if node.op not in NOT_COUNTED)
        oldest = f"TensorFlow {graph.meta_info_def.tensorflow_version}, which wrote it"
        if origin.is_export(self.path):
            uses_xla = any(
                "_XlaMustCompile" in x.attr and x.attr["_XlaMustCompile"].b for x in nodes
            )
            oldest = f"TensorFlow {'2.20' if uses_xla else '2.15'}, the oldest that is tested"
        return Contents(signatures, ops, +weights, About.from_dict(about), oldest)

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        def run(name: str, feeds: Arrays) -> Arrays:
            def call() -> Arrays:
                outputs = model.signatures[name](**{n: tf.constant(x) for n, x in feeds.items()})
                return {
                    n: np.asarray(y.numpy(), y.dtype.as_numpy_dtype) for n, y in outputs.items()
                }

            with _wording_errors("run"):
                return timeouts.call_with_limit(call, lambda: None, timeouts.seconds_allowed())

        with _wording_errors("load"):
            model = tf.saved_model.load(str(self.path))
        yield {self.runtime: run}


@contextlib.contextmanager
def _wording_errors(verb: str) -> Iterator[None]:
    try:
        yield
    except (tf.errors.OpError, OSError, RuntimeError, ValueError) as error:
        raise ExportError(f"TensorFlow could not {verb} the model: {summary(error)}") from None


def _port(x: meta_graph_pb2.TensorInfo) -> Port:
    shape = tuple("?" if n.size < 0 else n.size for n in x.tensor_shape.dim)
    return Port(tf.as_dtype(x.dtype).name, ("...",) if x.tensor_shape.unknown_rank else shape)


def _reached(
    graph: tf.compat.v1.GraphDef, tensors: Iterable[str]
) -> Iterator[tf.compat.v1.NodeDef]:
    """The nodes on which the tensors depend, and those of all functions that they call."""
    nodes = {node.name: [node] for node in graph.node}
    bodies = {function.signature.name: function.node_def for function in graph.library.function}
    pending = [(name, True) for name in tensors]
    while pending:
        name, is_tensor = pending.pop()
        found = (
            nodes.pop(name.lstrip("^").partition(":")[0], ()) if is_tensor else bodies.pop(name, ())
        )
        for node in found:
            yield node
            pending += [(name, True) for name in node.input if is_tensor]
            pending += [(f.name, False) for x in node.attr.values() for f in (x.func, *x.list.func)]
