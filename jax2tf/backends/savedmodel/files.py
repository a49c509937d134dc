"""Saving TensorFlow functions, and counting their ops."""

import contextlib
import logging
import threading
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path

import tensorflow as tf

from jax2tf.backends.tensorflow.context import ConcreteFunction
from jax2tf.backends.tensorflow.op_names import NOT_COUNTED
from jax2tf.errors import ExportError


@contextlib.contextmanager
def quietly() -> Iterator[None]:
    """Hide TensorFlow's notes on renamed inputs and retracing, which ask nothing of users."""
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


def count_ops(functions: list[ConcreteFunction]) -> dict[str, int]:
    """Count the ops that compute something, in concrete functions and in all that they call."""
    nodes: list[tf.compat.v1.NodeDef] = []
    library: dict[str, Iterable[tf.compat.v1.NodeDef]] = {}
    for function in functions:
        graph = function.graph.as_graph_def()
        nodes += graph.node
        library |= {f.signature.name: f.node_def for f in graph.library.function}
    nodes += [node for body in library.values() for node in body]
    counts = Counter(node.op for node in nodes if node.op not in NOT_COUNTED)
    return dict(counts.most_common())
