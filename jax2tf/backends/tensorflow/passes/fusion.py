"""Rewrites into the patterns that TensorFlow's optimiser turns into one kernel."""

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import look_through

FOR_FUSION = Rewrites()
# Zeros would be optimised away first. Below zero, so that a result of zero stays zero.
_NEXT_TO_NOTHING = -np.finfo(np.float32).tiny


@FOR_FUSION.on("relu", "relu6")
def add_bias_before_activation(b: Builder, node: Node) -> list[Value] | None:
    """relu(conv(x)) -> relu(bias_add(conv(x), tiny)): it is fused only behind a bias."""
    (x,), conv = node.inputs, node.inputs[0].made_by("conv2d", "depthwise_conv2d")
    if not conv or x.uses > 1 or x.dtype != dtypes.FLOAT32 or not dims.is_static(x.shape[-1]):
        return None
    if conv.inputs[0].shape[-1] != conv.inputs[1].shape[-2]:
        return None
    bias = b.constant(np.full(x.shape[-1], _NEXT_TO_NOTHING))
    return b.copy(node, [b.op("bias_add", x, bias, shape=x.shape)])


@FOR_FUSION.on("matmul")
def loosen_softmax_before_matmul(b: Builder, node: Node) -> list[Value] | None:
    """matmul(softmax(x), v) -> matmul(loose_softmax(x), v).

    One NaN in a row of the softmax makes its sum NaN, as a row of NaN does.
    """
    sums_last_axis = not node.params["transpose_a"], node.params["transpose_b"]
    for x in (x for x, applies in zip(node.inputs, sums_last_axis) if applies):
        weights = look_through(x, "reshape")
        softmax = weights.made_by("softmax")
        if (
            softmax
            and weights.shape[-1] == x.shape[-1]
            and x.uses <= 1
            and x.dtype in dtypes.FLOATS
        ):
            loose = b.reshape(b.op("loose_softmax", *softmax.inputs), x.shape)
            return b.copy(node, [loose if y is x else y for y in node.inputs])
    return None
