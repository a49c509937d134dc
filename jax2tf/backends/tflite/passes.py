"""Rewrites for LiteRT alone."""

from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import match
from jax2tf.passes.empty_arrays import pad_and_slice

FOR_LITERT, NEVER_EMPTY = Rewrites(), Rewrites()
NEVER_EMPTY.on(*ops.LINEAR_OPS, "max_pool", "avg_pool", "softmax", "rev")(pad_and_slice)


@FOR_LITERT.on("mul")
def fuse_hard_swish(b: Builder, node: Node) -> Value | None:
    """x * (relu6(x + 3) / 6) -> hard_swish(x)."""
    found = match(("mul", "x", ("div", ("relu6", ("add", "x", 3.0)), 6.0)), node.output)
    return b.op("hard_swish", found["x"]) if found and found["x"].dtype == "float32" else None


@FOR_LITERT.on("bias_add", "mul")
def remove_neutral_vector(b: Builder, node: Node) -> Value | None:
    """Drop a norm's untrained scale or offset: x * ones -> x, and bias_add(x, zeros) -> x."""
    x, vector = node.inputs
    if vector.const is None or x.shape != node.output.shape:
        return None
    return x if (vector.const == (node.op == "mul")).all() else None
