"""Everything that reaches into TensorFlow's private modules."""

import weakref
from collections.abc import Iterable

import tensorflow as tf
from tensorflow.compiler.tf2xla.python import xla
from tensorflow.compiler.xla import xla_data_pb2
from tensorflow.python.compiler.xla.experimental import xla_sharding
from tensorflow.python.eager.cancellation import CancellationManager
from tensorflow.python.eager.context import eager_mode
from tensorflow.python.eager.record import stop_recording
from tensorflow.python.framework.function_def_to_graph import function_def_to_graph
from tensorflow.python.framework.ops import gradient_registry
from tensorflow.python.ops import control_flow_util
from tensorflow.python.saved_model.save_context import in_save_context
from tensorflow.python.util._pywrap_util_port import IsMklEnabled

__all__ = [
    "CancellationManager",
    "eager_mode",
    "in_save_context",
    "stop_recording",
    "xla",
    "xla_data_pb2",
    "xla_sharding",
]


def being_compiled() -> bool:
    """Whether the graph under construction is inside `jit_compile=True`."""
    return bool(control_flow_util.GraphOrParentsInXlaContext(tf.compat.v1.get_default_graph()))


def uses_onednn() -> bool:
    """Whether TensorFlow uses oneDNN, which depends on the CPU and `TF_ENABLE_ONEDNN_OPTS`."""
    return bool(IsMklEnabled())


def let_gradient_die_with_graph(op: tf.Operation) -> None:
    """Tie the lifetime of an op's custom gradient to its graph.

    `tf.custom_gradient` registers a closure for ever, and with it the graph and its weights.
    """
    record = gradient_registry._registry[op.get_attr("_gradient_op_type").decode()]
    graph, weak = op.graph, weakref.proxy(record["type"])
    # A branch or a loop's body is rebuilt from its definition, so the graphs around it hold on too.
    while graph is op.graph or getattr(graph, "building_function", False):
        graph._jax2tf_gradients = getattr(graph, "_jax2tf_gradients", [])
        graph._jax2tf_gradients.append(record["type"])
        graph = getattr(graph, "outer_graph", None)

    # Saving traces it into a graph of this name.
    def internal_grad_fn(unused_op: object, *upstream: tf.Tensor) -> object:
        return weak(unused_op, *upstream)

    record["type"] = internal_grad_fn


def trackable() -> tf.Module:
    """An object to save, with none of the attributes that `tf.Module` reserves."""
    return tf.__internal__.tracking.AutoTrackable()


def owners(handles: Iterable[tf.Tensor]) -> list[object]:
    """The objects, such as lookup tables, to which resource handles belong."""
    found = [x._parent_trackable() for x in handles if hasattr(x, "_parent_trackable")]
    return [owner for owner in found if owner is not None]


def called_graph(op: tf.Operation, attribute: str) -> tf.Graph:
    """The body of the function that an attribute of a call, a branch or a loop names."""
    function = op.graph._get_function(op.get_attr(attribute).name)
    return function_def_to_graph(function.cached_definition)


def keep_from_grappler(tensor: tf.Tensor) -> None:
    """Keep TensorFlow's graph optimiser from merging the tensor's op into another."""
    if tf.is_symbolic_tensor(tensor) and tensor.graph is tf.compat.v1.get_default_graph():
        tensor.op._set_attr("_grappler_do_not_remove", tf.compat.v1.AttrValue(b=True))
