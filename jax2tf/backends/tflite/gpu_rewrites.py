"""Rewrites a lowered graph into the ops of LiteRT's GPU delegate.

The delegate has next to no ops for integers and booleans, so masks and positions are computed in
floats wherever that gives the same result.
"""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.backends.tflite.rules import RULES
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.passes.fold import FOLD
from jax2tf.passes.simplify import merge_reshapes

FOR_GPU = Rewrites(FOLD)
GPU_RULES = Table(RULES)
_FLOAT = dtypes.FLOAT32
_MOVES = {"reshape", "transpose", "broadcast", "slice", "concatenate"}
_BINARY = ("add", "sub", "mul", "div", "maximum", "minimum", "pow", *ops.COMPARISONS)
_ON_MASKS = {"and": "mul", "or": "maximum", "reduce_or": "largest", "reduce_and": "smallest"}
# Well within the integers that float32 holds.
_EXACT = 2**22
_MOST_STEPS = 100


def _is_small(value: Value) -> bool:
    return range_of(value).magnitude <= _EXACT


def _survives_floats(value: Value) -> bool:
    """Whether an integer, computed in floats, is exact while it is small and else stays large.

    That holds for one of any size plus small ones, but not for the sum of two large ones.
    """
    if value.dtype == dtypes.BOOL or not (node := _integer_node(value)):
        return True
    may_cancel = node.op in ("add", "sub") and not any(map(_is_small, node.inputs))
    return not may_cancel and all(map(_survives_floats, node.inputs))


def _integer_node(value: Value) -> Node | None:
    node = value.made_by(*_MOVES, "add", "sub", "maximum", "minimum", "select", "cast")
    is_whole = node and all(x.dtype in (dtypes.INT32, dtypes.BOOL) for x in node.inputs)
    return node if is_whole and _is_short(value) else None


def _is_short(value: Value) -> bool:
    """Whether it takes only a few steps to compute, as positions and masks do."""
    pending = [value]
    for each in pending:
        if each.node and each.dtype != _FLOAT and len(pending) <= _MOST_STEPS:
            pending += each.node.inputs
    return len(pending) <= _MOST_STEPS


def _node_for_floats(value: Value) -> Node | None:
    """The node that computes an int32 or a boolean, if it gives the same result in floats."""
    if value.dtype != dtypes.BOOL:
        is_exact = value.dtype == dtypes.INT32 and _survives_floats(value)
        return _integer_node(value) if is_exact else None
    if test := value.made_by(*ops.COMPARISONS):
        integers = [x for x in test.inputs if x.dtype in (dtypes.INT32, dtypes.BOOL)]
        is_exact = all(map(_survives_floats, integers)) and any(map(_is_small, integers))
        return test if is_exact else None
    return value.made_by(*_MOVES, *_ON_MASKS, "not", "select") if _is_short(value) else None


def _in_floats(b: Builder, value: Value) -> Value:
    """An int32 or a boolean, computed in floats from as far back as that is exact."""
    if value.dtype == _FLOAT:
        return value
    if value.const is not None:
        return b.constant(value.const, _FLOAT)
    if not (node := _node_for_floats(value)):
        return b.op("cast", value, dtype=_FLOAT)
    operands = [_in_floats(b, x) for x in node.inputs]
    if node.op in ops.COMPARISONS:
        return b.op("cast", b.op(node.op, *operands), dtype=_FLOAT)
    if node.op == "not":
        return b.op("sub", b.constant(1, _FLOAT), *operands)
    if node.op == "cast":
        return operands[0]
    if node.op == "select":
        return _choose(b, operands[0], operands[1], operands[2], value.shape)
    return b.add(_ON_MASKS.get(node.op, node.op), operands, [(value.shape, _FLOAT)], node.params)[0]


def _choose(b: Builder, mask: Value, yes: Value, no: Value, shape: dims.Shape) -> Value:
    """A select by a mask of floats, with operands of the shapes that the delegate takes."""
    if len(shape) == 2:  # Older delegates select from a matrix only if it is a constant.
        mask, yes, no = (b.reshape(x, (1, *x.shape)) if x.shape else x for x in (mask, yes, no))
        return b.reshape(_choose(b, mask, yes, no, (1, *shape)), shape)
    if mask.const is None:
        which = b.op("gt", b.broadcast(mask, shape), b.constant(0.5, _FLOAT))
    else:
        which = b.constant(np.broadcast_to(mask.const > 0.5, shape))
    branches = (x if _is_number(x) else b.broadcast(x, shape) for x in (yes, no))
    return b.op("select", which, *branches, shape=shape)


def _is_number(x: Value) -> bool:
    return x.const is not None and not x.shape


def _is_static(node: Node) -> bool:
    return all(dims.is_static(*x.shape) for x in node.inputs + node.outputs)


@FOR_GPU.on("cast")
def cast_early(b: Builder, node: Node) -> Value | None:
    """Move a cast to floats up to the inputs: cast(i + 1) -> cast(i) + 1.0."""
    (x,) = node.inputs
    can_move = node.output.dtype == _FLOAT and _is_static(node) and _node_for_floats(x)
    return _in_floats(b, x) if can_move else None


@FOR_GPU.on("select")
def select_by_float_mask(b: Builder, node: Node) -> Value | None:
    """select(p, x, y) -> select(p as floats > 0.5, x, y), all broadcast to the result's shape."""
    (which, *branches), shape = node.inputs, node.output.shape
    test = which.made_by(*ops.COMPARISONS)
    is_whole = which.shape == shape and all(x.shape == shape or _is_number(x) for x in branches)
    if node.output.dtype != _FLOAT or not _is_static(node):
        return None
    is_direct = which.const is not None or (test and test.inputs[0].dtype == _FLOAT)
    if is_whole and is_direct and len(shape) != 2:
        return None
    return _choose(b, _in_floats(b, which), branches[0], branches[1], shape)


def _start(b: Builder, starts: Value, axis: int) -> Value:
    """The start of an update along one axis, as a float. It is already clamped."""
    parts = starts.made_by("concatenate")
    if parts and len(parts.inputs) == starts.shape[0]:
        return b.reshape(_in_floats(b, parts.inputs[axis]), ())
    return b.reshape(b.slice(_in_floats(b, starts), [axis], (1,)), ())


@FOR_GPU.on("update_slice")
def update_by_selecting(b: Builder, node: Node) -> Value | None:
    """update_slice(x, start, rows) -> select(in the window, take(rows), x)."""
    x, starts, update = node.inputs
    axes = [axis for axis, (n, m) in enumerate(zip(x.shape, update.shape)) if n != m]
    if x.dtype != _FLOAT or not _is_static(node) or len(axes) != 1 or x.ndim > 4:
        return None
    (axis,), ones = axes, [1] * x.ndim
    count, length = update.shape[axis], x.shape[axis]
    start = b.broadcast(_start(b, starts, axis), (length,))
    # For each place, the row of the update that would lie there, and the nearest that exists.
    wanted = b.op("sub", b.constant(np.arange(length), _FLOAT), start)
    rows = b.op("maximum", wanted, b.constant(0, _FLOAT))
    rows = b.op("minimum", rows, b.constant(count - 1, _FLOAT))
    inside = b.op("cast", b.op("eq", wanted, rows), dtype=_FLOAT)
    if count > 1:
        rows = b.op("cast", rows, dtype=dtypes.INT32)
        update = b.op("take", update, rows, shape=x.shape, axis=axis)
    mask = b.reshape(inside, (*ones[:axis], length, *ones[axis + 1 :]))
    return _choose(b, mask, update, x, x.shape)


@FOR_GPU.on("matmul")
def unfuse_matmul_transpose(b: Builder, node: Node) -> Value | None:
    """matmul(x, y, transpose_b) -> matmul(x, transpose(y)). Delegates on phones ignore the flag."""
    right, rank = node.inputs[1], node.output.ndim
    if not node.params["transpose_b"] or (right.const is not None and rank == 2):
        return None
    transposed = b.transpose(right, (*range(rank - 2), rank - 1, rank - 2))
    return b.matmul(node.inputs[0], transposed, node.params["transpose_a"])


@FOR_GPU.on("split")
def split_into_slices(b: Builder, node: Node) -> list[Value] | None:
    """split(x) -> a slice per part. The delegate goes wrong where one op reads two parts."""
    (x,), axis = node.inputs, node.params["axis"]
    if x.dtype != _FLOAT or not _is_static(node):
        return None
    starts = np.cumsum([0, *node.params["sizes"]]).tolist()
    places = ([start * (other == axis) for other in range(x.ndim)] for start in starts)
    return [b.slice(x, place, y.shape) for place, y in zip(places, node.outputs)]


@FOR_GPU.on(*_BINARY)
def broadcast_one_operand(b: Builder, node: Node) -> list[Value] | None:
    """op(x, y) -> op(broadcast(x), y), unless a computed operand has the result's shape."""
    (x, y), shape = node.inputs, node.output.shape
    if x.dtype != _FLOAT or not _is_static(node):
        return None
    if x.const is not None and y.const is not None:
        return None
    computed = x if x.const is None else y
    if any(operand.shape == shape and operand.const is None for operand in (x, y)):
        return None
    return b.copy(node, [b.broadcast(each, shape) if each is computed else each for each in (x, y)])


@FOR_GPU.on("eq", "ne")
def copy_self_comparison(b: Builder, node: Node) -> list[Value] | None:
    """x != x -> x * 1 != 1 * x. The delegate does not take one tensor as both operands."""
    x, y = node.inputs
    if x is not y or x.dtype != _FLOAT:
        return None
    one = b.constant(1, _FLOAT)
    return b.copy(node, [b.op("mul", x, one), b.op("mul", one, x)])


@FOR_GPU.on("bias_add")
def unfuse_computed_bias(b: Builder, node: Node) -> Value | None:
    """bias_add(x, b) -> add(x, reshape(b)). The delegate lays a computed vector along the batch."""
    x, bias = node.inputs
    if bias.const is not None:
        return None
    return b.op("add", x, b.reshape(bias, (*[1] * (x.ndim - 1), *bias.shape)))


def _is_misread(node: Node) -> bool:
    """Whether the delegate confuses the axes of a node that has under four.

    The first is then the batch of a computed array, but not of a constant.
    """
    if node.op in ("pad_edges", "cumsum"):
        return True
    if node.op in ("slice", "softmax"):
        return node.output.ndim < (3 if node.op == "slice" else 2)
    constants = [x for x in node.inputs if x.const is not None and x.shape]
    return any(x.shape[0] != 1 for x in constants)


@FOR_GPU.on(*_BINARY, "slice", "pad_edges", "softmax", "cumsum")
def expand_to_four_axes(b: Builder, node: Node) -> Value | None:
    """op(x) -> reshape(op(reshape(x, [1, ..., *shape])))."""
    result = node.output
    if result.ndim >= 4 or node.inputs[0].dtype != _FLOAT or not _is_misread(node):
        return None
    fillers = {"start_indices": 0, "limit_indices": 1, "strides": 1, "padding": (0, 0)}
    ones, params = (1,) * (4 - result.ndim), dict(node.params)
    params |= {key: (*[x] * len(ones), *params[key]) for key, x in fillers.items() if key in params}
    params |= {"axis": params["axis"] + len(ones)} if "axis" in params else {}
    operands = [b.reshape(x, ones + x.shape) if x.shape else x for x in node.inputs]
    (lifted,) = b.add(node.op, operands, [(ones + result.shape, result.dtype)], params)
    if lifted.dtype == dtypes.BOOL:  # It cannot reshape booleans.
        mask = b.reshape(b.op("cast", lifted, dtype=_FLOAT), result.shape)
        return b.op("gt", mask, b.constant(0.5, _FLOAT))
    return b.reshape(lifted, result.shape)


FOR_GPU.on("reshape")(merge_reshapes)


@GPU_RULES.add(
    "broadcast", when=lambda node, _: _is_static(node) and math.prod(node.output.shape) > 0
)
def tile(ctx: LiteRtEmitter, x: Tensor) -> Tensor:
    """The delegate has TILE, and no BROADCAST_TO."""
    shape = ctx.result.shape
    if x.data is not None:
        return constant(np.broadcast_to(x.data, shape), x.dtype)
    x = ctx.reshape(x, x.shape or (1,) * len(shape))
    return ctx.op("TILE", x, ctx.vector(n // own for n, own in zip(shape, x.shape)))
