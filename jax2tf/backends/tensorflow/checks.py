"""Making a graph fail, with a message, at run time."""

import re
from collections.abc import Sequence

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow.compat import being_compiled
from jax2tf.backends.tensorflow.context import Tensor
from jax2tf.passes.checks import void

# A graph's "failure" is the index of the message of the check that failed, or else this.
PASSED = -1


def require(holds: Tensor, message: str, size: Tensor | None = None) -> tf.Operation:
    """An op that fails unless `holds`. The message is followed by `size`."""
    return (_shape_check if being_compiled() else _assertion)(holds, message, size)


def fail(message: str) -> tf.Operation:
    """An op that always fails, whether or not the graph is compiled later."""
    # Hidden from shape inference, which would fail now.
    never = tf.raw_ops.PlaceholderWithDefault(input=False, shape=[])
    with tf.control_dependencies([_assertion(never, message, None)]):
        return _shape_check(never, message, None)


def assert_passed(failure: Tensor, messages: Sequence[str]) -> list[tf.Operation]:
    """Ops that fail with `messages[failure]`, unless `failure` is PASSED."""
    if being_compiled():
        return []
    # One for each message: XLA, should it compile the graph later, cannot pick among strings.
    return [_assertion(tf.not_equal(failure, n), text, None) for n, text in enumerate(messages)]


def assert_checks(results: Sequence[Tensor], messages: Sequence[str]) -> list[Tensor]:
    """Assert that the last result, the failure, is PASSED, and return the others.

    With no messages there is no such result. XLA ignores assertions, and a caller may compile any
    graph, so a failure also overwrites the results.
    """
    if not messages:
        return list(results)
    *outputs, failure = results
    with tf.control_dependencies(assert_passed(failure, messages)):
        passed = tf.equal(failure, PASSED)
    return [select(passed, y, tf.constant(void(np.dtype(y.dtype.as_numpy_dtype)))) for y in outputs]


def select(which: Tensor, yes: Tensor, no: Tensor) -> Tensor:
    """`tf.where`, for every dtype."""
    if np.dtype(yes.dtype.as_numpy_dtype) in dtypes.FLOAT8:  # These have no kernel.
        return tf.cast(tf.where(which, *(tf.cast(x, tf.float32) for x in (yes, no))), yes.dtype)
    return tf.where(which, yes, no)


def _assertion(holds: Tensor, message: str, size: Tensor | None) -> tf.Operation:
    return tf.raw_ops.Assert(condition=holds, data=[message] + [size] * (size is not None))


def _shape_check(holds: Tensor, message: str, size: Tensor | None) -> tf.Operation:
    """An op that fails under XLA, which ignores assertions but names an op of the wrong shape."""
    shape = [1 if size is None else size, 1 - tf.cast(holds, tf.int32)]
    name = re.sub(r"[^A-Za-z0-9]+", "_", message).strip("_")
    return tf.ensure_shape(tf.zeros(shape, name=name), [None, 0], name=name).op
