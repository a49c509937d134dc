"""Lowering ops above a runtime's rank limit to the same ops on reshapes of lower rank."""

import itertools
import math
from collections.abc import Callable, Hashable, Sequence

from jax2tf.dims import Dim, Shape
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Node, Value

_AXIS_PARAM = {
    "concatenate": "dimension",
    **dict.fromkeys(("split", "cumsum", "cumprod", "arg_extreme", "take"), "axis"),
}
_LAST_AXIS = {
    *("softmax", "loose_softmax", "log_softmax", "bias_add", "layer_norm", "rms_norm"),
    *("top", "fft_last", "rfft", "irfft"),
}


def reduce_rank(b: Builder, node: Node, limit: int) -> list[Value] | None:
    """op(x) -> reshape(op(reshape(x))). None if the node is within the limit, or has none."""
    if max((value.ndim for value in node.inputs + node.outputs), default=0) <= limit:
        return None
    if node.op in ops.ELEMENTWISE:
        results = [_elementwise(b, node, limit)]
    elif node.op in ops.REDUCTIONS:
        results = [_reduction(b, node)]
    elif node.op == "transpose":
        results = [_transpose(b, node, limit)]
    elif node.op in ("slice", "pad_edges", "rev", "broadcast") and node.inputs[0].shape:
        results = [_axis_by_axis(b, node)]
    elif node.op in _AXIS_PARAM:
        results = _along_one_axis(b, node)
    elif node.op in _LAST_AXIS:
        inputs = [b.reshape(x, _rows(x.shape)) if x.ndim > 1 else x for x in node.inputs]
        results = b.copy(node, inputs, [(_rows(y.shape), y.dtype) for y in node.outputs])
    else:
        return None
    return [b.reshape(result, y.shape) for result, y in zip(results, node.outputs)]


def _rows(shape: Shape) -> Shape:
    return math.prod(shape[:-1]), shape[-1]


def _around(shape: Sequence[Dim], axis: int) -> Shape:
    """The shape as [before, axis, after]."""
    return math.prod(shape[:axis]), shape[axis], math.prod(shape[axis + 1 :])


def _runs(axes: Sequence[int], kind: Callable[[int], Hashable]) -> list[list[int]]:
    """Groups of neighbouring axes of one kind, which can be merged."""
    return [list(run) for _, run in itertools.groupby(axes, kind)]


def _merged(shape: Shape, runs: list[list[int]]) -> Shape:
    return tuple(math.prod(shape[axis] for axis in run) for run in runs)


def _elementwise(b: Builder, node: Node, limit: int) -> Value:
    shape, inputs = node.output.shape, node.inputs
    axes = [axis for axis, dim in enumerate(shape) if dim != 1]
    runs = _runs(axes, lambda axis: tuple(x.shape[axis] == 1 for x in inputs if x.shape))
    if len(runs) > limit:
        inputs, runs = [b.broadcast(x, shape) if x.shape else x for x in inputs], [axes]
    inputs = [b.reshape(x, _merged(x.shape, runs)) if x.shape else x for x in inputs]
    return b.copy(node, inputs, [(_merged(shape, runs), node.output.dtype)])[0]


def _reduction(b: Builder, node: Node) -> Value:
    x, reduced = node.inputs[0], node.params["axes"]
    runs = _runs(range(x.ndim), lambda axis: axis in reduced)
    shape = list(_merged(x.shape, runs))
    for position in reversed([i for i, run in enumerate(runs) if run[0] in reduced]):
        x = b.reduce(node.op, b.reshape(x, _around(shape, position)), [1])
        del shape[position]
    return x


def _transpose(b: Builder, node: Node, limit: int) -> Value:
    x = node.inputs[0]
    order = [axis for axis in node.params["permutation"] if x.shape[axis] != 1]
    rank = {axis: i for i, axis in enumerate(sorted(order))}
    wanted = _runs(order, lambda axis: rank[axis] - order.index(axis))
    current = sorted(wanted)
    shape = x.shape
    if len(wanted) <= limit:
        return b.transpose(b.reshape(x, _merged(shape, current)), map(current.index, wanted))
    for position, run in enumerate(wanted):
        at = current.index(run)
        blocks = [current[:position], current[position:at], [run], current[at + 1 :]]
        view = tuple(math.prod(_merged(shape, block)) for block in blocks)
        x = b.transpose(b.reshape(x, view), (0, 2, 1, 3))
        current.insert(position, current.pop(at))
    return x


def _axis_by_axis(b: Builder, node: Node) -> Value:
    (x, *rest), params = node.inputs, node.params
    shape = list(x.shape)
    for axis, size in enumerate(node.output.shape):
        before, _, after = view = _around(shape, axis)
        own: dict[str, object] = {}
        if node.op == "rev":
            if axis not in params["dimensions"]:
                continue
            own = {"dimensions": (1,)}
        elif size == shape[axis]:
            continue
        elif node.op == "pad_edges":
            own = {"padding": ((0, 0), params["padding"][axis], (0, 0))}
        elif node.op == "slice":
            own = {
                "start_indices": (0, params["start_indices"][axis], 0),
                "limit_indices": (before, params["limit_indices"][axis], after),
                "strides": (1, params["strides"][axis], 1),
            }
        results = [((before, size, after), x.dtype)]
        (x,) = b.add(node.op, [b.reshape(x, view), *rest], results, own)
        shape[axis] = size
    return x


def _along_one_axis(b: Builder, node: Node) -> list[Value]:
    key = _AXIS_PARAM[node.op]
    axis, x = node.params[key], node.inputs[0]
    before, _, after = _around(x.shape, axis)
    data = node.inputs[:1] if node.op == "take" else node.inputs
    inputs = [b.reshape(value, _around(value.shape, axis)) for value in data]
    if node.op == "take":
        inputs.append(b.reshape(node.inputs[1], (math.prod(node.inputs[1].shape),)))
        shapes = [(before, *inputs[1].shape, after)]
    elif node.op == "arg_extreme":
        shapes = [(before, after)]
    else:
        shapes = [_around(y.shape, axis) for y in node.outputs]
    results = [(shape, y.dtype) for shape, y in zip(shapes, node.outputs)]
    return b.add(node.op, inputs, results, {**node.params, key: 1})
