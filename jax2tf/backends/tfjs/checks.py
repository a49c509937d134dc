"""Making a call fail on TF.js, which has no assertions: by a reshape to an invalid shape.

The shape is a slice of the messages: empty if all is well, and else one message, which TF.js then
quotes in its error. Every backend tests a reshape, and `predict` can run it, unlike a branch.
"""

from collections.abc import Sequence

import tensorflow as tf

from jax2tf.backends.tensorflow.context import Tensor

# In TensorFlow a shape cannot be a string, so its graph has this op. `graph.py` makes the reshape.
CHECK_OP = "Assert"


def require(holds: Tensor, messages: Sequence[str], index: Tensor | int = 0) -> tf.Operation:
    """An op that fails unless `holds`, with the message `messages[index]`."""
    count = 1 - tf.cast(holds, tf.int32)
    shape = tf.raw_ops.Slice(input=list(messages), begin=tf.stack([index]), size=tf.stack([count]))
    return tf.raw_ops.Assert(condition=True, data=[shape])
