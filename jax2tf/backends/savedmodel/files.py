"""Writing and running a SavedModel, and storing weights in it once."""

import contextlib
import functools
import logging
import threading
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.backends.common import timeouts
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import ConcreteFunction, Tensor
from jax2tf.backends.tensorflow.op_names import CALLS
from jax2tf.errors import ExportError
from jax2tf.ir import arrays

_PLUMBING = {
    "Const",
    "Identity",
    "IdentityN",
    "NoOp",
    "Placeholder",
    "ReadVariableOp",
    "StopGradient",
}


def device_variable(array: np.ndarray, name: str) -> tf.Variable:
    """An int32 variable stays on the host, where a function compiled for a GPU cannot read it."""
    stored = array.view(np.uint32) if array.dtype == np.int32 else array
    return tf.Variable(stored, trainable=False, name=name)


def as_dtype(x: Tensor, dtype: np.dtype | tf.DType) -> Tensor:
    return x if x.dtype == dtype else tf.bitcast(x, dtype)


def read(variable: tf.Variable, dtype: np.dtype) -> Tensor:
    return as_dtype(tf.convert_to_tensor(variable), dtype)


class Weights:
    """Constants as variables, which lie outside the graph's 2 GB. Equal ones share a variable."""

    def __init__(self, *, alone: bool = True) -> None:
        """`alone` says that no other function will read them."""
        self.alone = alone
        self._distinct = arrays.Distinct[tf.Variable](lambda variable: variable.numpy())
        self.variables = self._distinct.items

    def __call__(self, array: np.ndarray) -> Tensor:
        return read(self.variable(array), array.dtype)

    def variable(self, array: np.ndarray) -> tf.Variable:
        make = functools.partial(device_variable, array, f"weight_{len(self.variables)}")
        with tf.init_scope():
            return self.variables[self._distinct.place(array, make, kind=array.shape)]


def release(variables: list[tf.Variable]) -> None:
    """Free the memory of variables now; TensorFlow's function caches would hold on to it.

    Only for variables that the export made or loaded: any other would be left empty.
    """
    for variable in variables:
        tf.raw_ops.DestroyResourceOp(resource=variable.handle, ignore_lookup_error=True)
        empty = tf.zeros([0], variable.dtype)
        with contextlib.suppress(tf.errors.OpError):
            tf.raw_ops.AssignVariableOp(resource=variable.handle, value=empty)


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Without TensorFlow's notes on renamed inputs and retracing, which ask nothing of users."""

    thread = threading.get_ident()

    def is_shown(record: logging.LogRecord) -> bool:
        return record.levelno >= logging.ERROR or threading.get_ident() != thread

    loggers = [logging.getLogger("absl"), tf.get_logger()]
    for logger in loggers:
        logger.addFilter(is_shown)
    try:
        yield
    finally:
        for logger in loggers:
            logger.removeFilter(is_shown)


def write(
    root: tf.Module,
    signatures: Mapping[str, ConcreteFunction],
    path: Path,
    options: tf.saved_model.SaveOptions | None = None,
) -> None:
    try:
        with quietly():
            tf.saved_model.save(root, str(path), signatures=dict(signatures), options=options)
    except tf.errors.OpError as error:
        reason = error.message.splitlines()[-1]
        raise ExportError(f"cannot write the SavedModel: {reason}") from error


def load(path: Path) -> tf.Module:
    with quietly():
        return tf.saved_model.load(str(path))


def run(
    function: Callable[..., Mapping[str, Tensor]], feeds: Mapping[str, np.ndarray]
) -> dict[str, np.ndarray]:
    manager = compat.CancellationManager()

    def call() -> dict[str, np.ndarray]:
        with quietly():
            tensors = {name: tf.constant(x) for name, x in feeds.items()}
            outputs = manager.get_cancelable_function(function)(**tensors)
            return {name: np.asarray(tensor.numpy()) for name, tensor in outputs.items()}

    try:
        return timeouts.call_with_limit(call, manager.start_cancel, timeouts.seconds_allowed())
    except tf.errors.OpError as error:
        reason = " ".join(error.message.strip().splitlines()[-3:])
        raise ExportError(f"TensorFlow could not run the export: {reason[:600]}") from error


def count_ops(functions: list[ConcreteFunction]) -> dict[str, int]:
    """The ops that compute something, in concrete functions and in all that they call."""
    nodes: list[tf.compat.v1.NodeDef] = []
    library: dict[str, Iterable[tf.compat.v1.NodeDef]] = {}
    for function in functions:
        graph = function.graph.as_graph_def()
        nodes += graph.node
        library |= {f.signature.name: f.node_def for f in graph.library.function}
    nodes += [node for body in library.values() for node in body]
    counts = Counter(node.op for node in nodes if node.op not in _PLUMBING | CALLS)
    return dict(counts.most_common())
