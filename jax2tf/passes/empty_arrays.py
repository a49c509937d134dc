"""Padding arrays that may be empty, for kernels that fail on them or return a row too many.

Only a dynamic dimension that the specs allow to be too small is guarded, at the cost of two copies.
"""

from collections.abc import Container, Sequence

from jax.core import max_dim

from jax2tf import dims, dtypes
from jax2tf.dims import Dim, Shape
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value

_WINDOWS = ("conv2d", "conv3d", "depthwise_conv2d", "max_pool", "avg_pool")
_SCATTERS = ("set_rows", "add_rows", "extreme_rows")
_FUSED_TAIL = ("bias_add", "batch_norm", "relu", "relu6")
SMALL_INPUTS = Rewrites()


def _at_least(shape: Shape, least: Sequence[Dim]) -> Shape:
    return tuple(n if dims.at_least(n, low) else max_dim(n, low) for n, low in zip(shape, least))


def _window_extents(node: Node) -> list[Dim]:
    """Along each spatial axis, the least size that holds one window; none if any size does."""
    padding = node.params.get("padding", "SAME")
    if padding == "SAME" or node.op == "conv2d_transpose":
        return []
    window = node.params.get("sizes") or node.inputs[1].shape[:-2]
    gaps = node.params.get("dilations", (1,) * len(window))
    edges = [(0, 0)] * len(window) if padding == "VALID" else padding
    return [(k - 1) * gap + 1 - sum(pair) for k, gap, pair in zip(window, gaps, edges)]


def _smallest_operands(node: Node) -> list[Shape]:
    least = [(1,) * x.ndim for x in node.inputs]
    if sides := _window_extents(node):
        least[0] = (1, *(max_dim(side, 1) for side in sides), 1)
    return least


def pad_and_slice(b: Builder, node: Node) -> Value | None:
    """op(x) -> slice(op(pad(x))), with `x` padded to one element or one window.

    Zeros add nothing to a sum, and all else that they give is sliced off.
    """
    shapes = [_at_least(x.shape, least) for x, least in zip(node.inputs, _smallest_operands(node))]
    if shapes == [x.shape for x in node.inputs]:
        return None
    result = node.output.shape
    whole = list(_at_least(result, (1,) * len(result)))
    if node.op == "conv2d_transpose":
        for axis, stride in enumerate(node.params["strides"], 1):
            last = stride if node.params["padding"] == "SAME" else shapes[1][axis - 1]
            whole[axis] = (shapes[0][axis] - 1) * stride + last
    strides = node.params.get("strides", ())
    for axis, (side, stride) in enumerate(zip(_window_extents(node), strides), 1):
        if not dims.at_least(side, 1) and shapes[0][axis] != node.inputs[0].shape[axis]:
            whole[axis] = (shapes[0][axis] - side) // stride + 1
    operands = [_padded(b, x, shape) for x, shape in zip(node.inputs, shapes)]
    return _apply_and_slice(b, node, operands, tuple(whole))[0]


def pad_axes_and_slice(b: Builder, node: Node, axes: Container[int]) -> list[Value] | None:
    """op(x) -> slice(op(pad(x))), for an op whose results are empty if one of these axes is."""
    (x,) = node.inputs
    shape = _at_least(x.shape, [1 if axis in axes else n for axis, n in enumerate(x.shape)])
    if shape == x.shape:
        return None
    return _apply_and_slice(
        b, node, [_padded(b, x, shape)], _at_least(node.output.shape, [1] * node.output.ndim)
    )


def _apply_and_slice(
    b: Builder, node: Node, operands: Sequence[Value], whole: Shape
) -> list[Value]:
    results = b.copy(node, operands, [(whole, y.dtype) for y in node.outputs])
    return [b.slice(y, (0,) * y.ndim, node.output.shape) for y in results]


def _padded(b: Builder, x: Value, shape: Shape) -> Value:
    if shape == x.shape:
        return x
    if x.dtype == dtypes.BOOL:  # Not every runtime pads these.
        return b.op("cast", _padded(b, b.op("cast", x, dtype=dtypes.INT32), shape), dtype=x.dtype)
    padding = tuple((0, n - own) for n, own in zip(shape, x.shape))
    return b.op("pad_edges", x, b.constant(0, x.dtype), shape=shape, padding=padding)


def _window_may_not_fit(node: Node) -> bool:
    sides = zip(node.inputs[0].shape[1:], _window_extents(node)) if node.op in _WINDOWS else ()
    return not all(dims.at_least(n, side) and dims.at_least(n, 1) for n, side in sides)


def _may_write_into_nothing(node: Node) -> bool:
    return node.op in _SCATTERS and dims.may_be_empty(node.output.shape)


def guard_small_inputs(graph: Graph) -> Graph:
    """Pad images that may be smaller than a window, and scatters' tables that may be empty."""
    is_needed = any(_window_may_not_fit(x) or _may_write_into_nothing(x) for x in graph.walk())
    return rewrite(graph, SMALL_INPUTS) if is_needed else graph


@SMALL_INPUTS.on(*_SCATTERS)
def pad_scatter(b: Builder, node: Node) -> Value | None:
    """scatter(table, rows, updates) -> slice(scatter(pad(table), rows, pad(updates)))."""
    if not _may_write_into_nothing(node):
        return None
    table, rows, updates = node.inputs
    whole = _at_least(table.shape, (1,) * table.ndim)
    operands = [_padded(b, table, whole), rows, _padded(b, updates, (*rows.shape, *whole[1:]))]
    return _apply_and_slice(b, node, operands, whole)[0]


@SMALL_INPUTS.on(*_WINDOWS)
def pad_to_one_window(b: Builder, node: Node) -> Value | None:
    """conv(x) -> slice(conv(pad(x))), and likewise for pooling."""
    return pad_and_slice(b, node) if _window_may_not_fit(node) else None


@SMALL_INPUTS.on(*_FUSED_TAIL)
def sink_slice(b: Builder, node: Node) -> Value | None:
    """relu(slice(conv(x))) -> slice(relu(conv(x))), so that a runtime still fuses the two."""
    x, *others = node.inputs
    cut = x.made_by("slice")
    if not cut or x.uses > 1 or any(start != 0 for start in cut.params["start_indices"]):
        return None
    (whole,) = cut.inputs
    if not whole.made_by(*_WINDOWS, *_FUSED_TAIL) or whole.shape[-1] != x.shape[-1]:
        return None
    conv = whole.made_by("conv2d")
    if conv and conv.inputs[0].shape[-1] != conv.inputs[1].shape[-2]:  # Fused, groups would fail.
        return None
    return b.copy(cut, b.copy(node, [whole, *others], [(whole.shape, x.dtype)]))[0]
