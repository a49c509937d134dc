"""Keeping empty arrays from the kernels that fail on them, or return one row where JAX has none.

Only a free size that the specs allow to be too small is guarded, at the cost of two copies.
"""

from collections.abc import Sequence

from jax.core import max_dim

from jax2tf import dims
from jax2tf.dims import Dim, Shape
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Node, Value


def _raised(shape: Shape, least: Sequence[Dim]) -> Shape:
    return tuple(n if dims.at_least(n, low) else max_dim(n, low) for n, low in zip(shape, least))


def _smallest_operands(node: Node) -> list[Shape]:
    least = [(1,) * x.ndim for x in node.inputs]
    if node.params.get("padding") == "VALID" and node.op != "conv2d_transpose":
        window = node.params.get("sizes") or node.inputs[1].shape[:-2]
        gaps = node.params.get("dilations", (1,) * len(window))
        least[0] = (1, *((k - 1) * gap + 1 for k, gap in zip(window, gaps)), 1)
    return least


def pad_and_cut(b: Builder, node: Node) -> Value | None:
    """Zeros add nothing to a sum, and all else that they give is cut off."""
    shapes = [_raised(x.shape, least) for x, least in zip(node.inputs, _smallest_operands(node))]
    if shapes == [x.shape for x in node.inputs]:
        return None
    result = node.output.shape
    whole = list(_raised(result, (1,) * len(result)))
    if node.op == "conv2d_transpose":
        for axis, stride in enumerate(node.params["strides"], 1):
            last = stride if node.params["padding"] == "SAME" else shapes[1][axis - 1]
            whole[axis] = (shapes[0][axis] - 1) * stride + last
    operands = [_padded(b, x, shape) for x, shape in zip(node.inputs, shapes)]
    (y,) = b.copy(node, operands, [(tuple(whole), node.output.dtype)])
    return b.slice(y, (0,) * y.ndim, result)


def _padded(b: Builder, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    padding = tuple((0, n - own) for n, own in zip(shape, x.shape))
    return b.op("pad_edges", x, b.constant(0, x.dtype), shape=shape, padding=padding)
