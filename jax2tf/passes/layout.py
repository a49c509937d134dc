"""Sinking transposes and reshapes, until they cancel or leave kernels next to each other."""

import math
from collections.abc import Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.dims import Shape
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, broadcast_shape
from jax2tf.ir.graph import Node, Param, Value
from jax2tf.passes.axes import non_unit_axes
from jax2tf.passes.fold import is_own_constant

LAYOUT = Rewrites()
WEIGHTS_LAST = Rewrites()
_PER_AXIS_PARAMS = ("start_indices", "limit_indices", "strides", "padding")


def _permutation(value: Value) -> tuple[int, ...] | None:
    node = value.made_by("transpose")
    return tuple(node.params["permutation"]) if node else None


def _is_free_to_untranspose(value: Value, order: tuple[int, ...]) -> bool:
    if not value.shape or _permutation(value) == order or is_own_constant(value):
        return True
    moved = [order[axis] for axis in non_unit_axes(value)]
    return moved == sorted(moved)


def params_before_transpose(node: Node, order: Sequence[int]) -> dict[str, Param]:
    """The parameters with which `op(x)` works on the same axes as `op(transpose(x, order))`."""
    params = dict(node.params)
    for name, value in () if node.op in ops.ELEMENTWISE else node.params.items():
        if name in _PER_AXIS_PARAMS:
            params[name] = tuple(value[axis] for axis in np.argsort(order))
        elif name in ("axis", "dimension"):
            params[name] = order[value]
        elif name in ("axes", "dimensions"):
            params[name] = tuple(sorted(order[axis] for axis in value))
    return params


@LAYOUT.on(*ops.ELEMENTWISE, "concatenate", "slice", "pad_edges", "split", "rev")
def sink_transpose(b: Builder, node: Node) -> list[Value] | None:
    """op(transpose(x), transpose(y)) -> transpose(op(x, y))."""
    whole = [
        x for x in node.inputs if node.op not in ops.ELEMENTWISE or x.shape == node.output.shape
    ]
    order = next(filter(None, map(_permutation, whole)), None)
    if order is None or not all(_is_free_to_untranspose(x, order) for x in node.inputs):
        return None
    inverse = np.argsort(order).tolist()
    params = params_before_transpose(node, order)
    inputs = [b.transpose(x, inverse) if x.shape else x for x in node.inputs]
    results = [(tuple(y.shape[axis] for axis in inverse), y.dtype) for y in node.outputs]
    outputs = b.add(node.op, inputs, results, params, primitive=node.primitive)
    return [b.transpose(y, order) for y in outputs]


@LAYOUT.on("resample")
def resample_before_transpose(b: Builder, node: Node) -> Value | None:
    """resample(transpose(x)) -> transpose(resample(x))."""
    x, matrix = node.inputs
    if (order := _permutation(x)) is None:
        return None
    inverse = np.argsort(order)
    shape = tuple(node.output.shape[axis] for axis in inverse)
    axis = order[node.params["axis"]]
    resampled = b.op("resample", b.transpose(x, inverse), matrix, shape=shape, axis=axis)
    return b.transpose(resampled, order)


@LAYOUT.on(*ops.REDUCTIONS)
def reduce_before_transpose(b: Builder, node: Node) -> Value | None:
    """reduce(transpose(x)) -> transpose(reduce(x))."""
    if not (inner := node.inputs[0].made_by("transpose")):
        return None
    x, order = inner.inputs[0], inner.params["permutation"]
    axes = params_before_transpose(node, order)["axes"]
    kept = [axis for axis in range(x.ndim) if axis not in axes]
    reduced = b.reduce(node.op, x, axes)
    return b.transpose(reduced, (kept.index(axis) for axis in order if axis not in axes))


def _operand_shape(x: Value, shape: Shape, source: Shape) -> Shape | None:
    """The shape in which `x` broadcasts against `source` as it did against `shape`."""
    if not x.shape:
        return ()
    if x.shape == shape:
        view = x.made_by("reshape")
        # Towards lower rank only, or two reshaped operands would pull the node back and forth.
        is_undone = view and view.inputs[0].shape == source
        return source if is_undone or len(source) < len(shape) else None
    for split in range(1, len(shape)):
        if math.prod(shape[split:]) == source[-1]:
            if x.shape == (1,) * split + shape[split:]:
                return (1,) * (len(source) - 1) + source[-1:]
            if x.shape == shape[:split] + (1,) * (len(shape) - split):
                return (*source[:-1], 1)
    return None


@LAYOUT.on(*ops.ELEMENTWISE)
def sink_reshape(b: Builder, node: Node) -> Value | None:
    """op(reshape(x), y) -> reshape(op(x, reshape(y))), for an elementwise op."""
    shape = node.output.shape
    for view in filter(None, (x.made_by("reshape") for x in node.inputs if x.shape == shape)):
        if not shape or not (source := view.inputs[0].shape):
            continue
        shapes = [_operand_shape(x, shape, source) for x in node.inputs]
        if None not in shapes:
            inputs = [b.reshape(x, own) for x, own in zip(node.inputs, shapes) if own is not None]
            (result,) = b.copy(node, inputs, [(broadcast_shape(inputs), node.output.dtype)])
            return b.reshape(result, shape)
    return None


@LAYOUT.on(*ops.REDUCTIONS)
def reduce_before_reshape(b: Builder, node: Node) -> Value | None:
    """reduce(reshape(x)) -> reshape(reduce(x)), along a last axis that both share."""
    x = node.inputs[0]
    if not (view := x.made_by("reshape")) or tuple(node.params["axes"]) != (x.ndim - 1,):
        return None
    source = view.inputs[0]
    if not 0 < source.ndim < x.ndim or source.shape[-1] != x.shape[-1]:
        return None
    return b.reshape(b.reduce(node.op, source, [source.ndim - 1]), node.output.shape)


@LAYOUT.on("layer_norm", "rms_norm", "log_softmax")
def norm_before_reshape(b: Builder, node: Node) -> Value | None:
    """norm(reshape(x)) -> reshape(norm(x)), along a last axis that both share."""
    x, *vectors = node.inputs
    source = view.inputs[0] if (view := x.made_by("reshape")) else x
    if not 0 < source.ndim < x.ndim or source.shape[-1] != x.shape[-1]:
        return None
    return b.reshape(b.copy(node, [source, *vectors], [(source.shape, x.dtype)])[0], x.shape)


@LAYOUT.on("transpose")
def swap_matmul_operands(b: Builder, node: Node) -> Value | None:
    """transpose(matmul(a, b)) -> transpose(matmul(b.T, a.T)), if that keeps the last axis last.

    Such a transpose copies whole rows, and is several times faster.
    """
    matmul, order = node.inputs[0].made_by("matmul"), node.params["permutation"]
    rank = len(order)
    if not matmul or matmul.output.uses > 1 or order[-1] != rank - 2:
        return None
    left, right = matmul.inputs
    if b.depth and right.const is not None:  # A recurrent cell's weights stay a layer's.
        return None
    swapped = b.matmul(
        right, left, not matmul.params["transpose_b"], not matmul.params["transpose_a"]
    )
    exchange = {rank - 1: rank - 2, rank - 2: rank - 1}
    return b.transpose(swapped, (exchange.get(axis, axis) for axis in order))


@WEIGHTS_LAST.on("dot_general")
def move_weights_right(b: Builder, node: Node) -> Value | None:
    """dot(weights, x) -> transpose(dot(x, weights)): `W @ x` under `vmap`, as a dense layer."""
    weights, x = node.inputs
    (weights_sum, x_sum), (batch, _) = node.params["dimension_numbers"]
    if batch or weights.const is None or x.const is not None or x.ndim - 1 not in x_sum:
        return None
    precision = node.params["precision"]
    # An algorithm names a dtype for each side.
    if not isinstance(precision, tuple | None) or not dtypes.is_float(node.output.dtype):
        return None
    shape, features = node.output.shape, weights.ndim - len(weights_sum)
    params = node.params | {
        "dimension_numbers": ((x_sum, weights_sum), ((), ())),
        "precision": precision and precision[::-1],
    }
    result = (*shape[features:], *shape[:features]), node.output.dtype
    (swapped,) = b.add("dot_general", [x, weights], [result], params)
    return b.transpose(swapped, np.roll(np.arange(len(shape)), features))


@LAYOUT.on("matmul")
def fuse_matmul_transpose(b: Builder, node: Node) -> Value | None:
    """matmul(transpose(a), b) -> matmul(a, b, transpose_a=True).

    A constant operand is transposed beforehand instead.
    """
    rank = node.output.ndim
    turn = (*range(rank - 2), rank - 1, rank - 2)
    for position, flag in enumerate(("transpose_a", "transpose_b")):
        x = node.inputs[position]
        if _permutation(x) == turn or (node.params[flag] and is_own_constant(x)):
            inputs = [
                b.transpose(x, turn) if i == position else y for i, y in enumerate(node.inputs)
            ]
            params = {**node.params, flag: not node.params[flag]}
            return b.op("matmul", *inputs, shape=node.output.shape, **params)
    return None


@LAYOUT.on("transpose")
def transpose_before_unsqueeze(b: Builder, node: Node) -> Value | None:
    """transpose(reshape(x)) -> reshape(transpose(x)), where the reshape only adds unit axes."""
    x, order = node.inputs[0], node.params["permutation"]
    axes = non_unit_axes(x)
    view = x.made_by("reshape")
    if not view or view.inputs[0].shape != tuple(x.shape[axis] for axis in axes):
        return None
    turned = b.transpose(view.inputs[0], (axes.index(a) for a in order if a in axes))
    return b.reshape(turned, node.output.shape)


@LAYOUT.on("add")
def add_before_split(b: Builder, node: Node) -> Value | None:
    """split(x)[i] + split(y)[i] -> split(x + y)[i], which a recurrent cell's gates then share."""
    left, right = (x.made_by("split") for x in node.inputs)
    if not left or not right or left.params != right.params:
        return None
    part = left.outputs.index(node.inputs[0])
    if right.outputs[part] is not node.inputs[1] or left.inputs[0].shape != right.inputs[0].shape:
        return None
    if any(value.uses > 1 for value in left.outputs + right.outputs):
        return None
    return b.copy(left, [b.op("add", left.inputs[0], right.inputs[0])])[part]
