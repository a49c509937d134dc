"""Weights that JAX holds as small integers times a scale, in a form that TF.js runs at full speed.

The graph would cast and scale them at every call. TF.js can instead expand the integers to float32
as it loads them, and the scale can follow the layer.
"""

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.fold import SMALL, is_own_constant


def expand_at_loading(graph: Graph) -> tuple[Graph, list[np.ndarray]]:
    """Returns the graph with its casts of 8-bit weights folded, and those weights as float32."""
    expanded: list[np.ndarray] = []
    rewrites = Rewrites()

    @rewrites.on("cast")
    def fold_cast_of_bytes(b: Builder, node: Node) -> Value | None:
        """cast(int8 constant) -> a float32 constant of whole numbers."""
        (x,) = node.inputs
        if x.const is None or not is_own_constant(x) or x.const.size <= SMALL:
            return None
        if not dtypes.is_integer(x.dtype) or x.dtype.itemsize > 1:
            return None
        if node.output.dtype != dtypes.FLOAT32:
            return None
        expanded.append(x.const.astype(np.float32))
        return b.constant(expanded[-1], like=x)

    rewrites.on("matmul", "conv2d")(_scale_after_layer)
    has_casts = any(x.op == "cast" and x.inputs[0].const is not None for x in graph.walk())
    return rewrite(graph, rewrites) if has_casts else graph, expanded


def _scale_after_layer(b: Builder, node: Node) -> Value | None:
    """matmul(x, mul(w, scale)) -> mul(matmul(x, w), scale), for one scale per output channel."""
    x, scaled = node.inputs
    product = scaled.made_by("mul")
    if not product or node.params.get("transpose_b"):
        return None
    for weights, scale in (product.inputs, product.inputs[::-1]):
        if weights.const is None or scale.const is None or weights.shape != scaled.shape:
            continue
        if scale.shape[-1:] in ((), (scale.const.size,)) and np.isfinite(scale.const).all():
            (unscaled,) = b.copy(node, [x, weights], [(node.output.shape, node.output.dtype)])
            by_channel = scale.const.reshape((1,) * (unscaled.ndim - 1) + (-1,))
            return b.op("mul", unscaled, b.constant(by_channel))
    return None
