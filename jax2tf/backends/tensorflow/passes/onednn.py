"""Rewrites for oneDNN, whose kernels TensorFlow uses on some CPUs. All run without it, too."""

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value

FOR_ONEDNN = Rewrites()
_MOST_ROWS = 32


@FOR_ONEDNN.on("bias_add")
def unfuse_bias(b: Builder, node: Node) -> Value | None:
    """bias_add(matmul(x, w), b) -> matmul(x, w) - (-b), for few rows in a loop or a branch.

    oneDNN's fused matmul repacks its weights at each call, which for few rows doubles its time. An
    addition would be fused too. Without oneDNN, the fused matmul is the faster one.
    """
    x, bias = node.inputs
    if not b.depth or not x.made_by("matmul") or x.ndim != 2 or x.dtype != dtypes.FLOAT32:
        return None
    if dims.for_one_example(x.shape[0]) > _MOST_ROWS:
        return None
    return b.op("sub", x, b.reshape(b.op("neg", bias), (1, *bias.shape)))
