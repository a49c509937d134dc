"""Computing only those rows of a table that are read, as of a causal mask for all positions."""

import functools
import math

from jax2tf import dims
from jax2tf.decompose.common import replace_axis
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Node, Value

_MOST_VALUES, _DEEPEST = 48, 16


def axis_before(view: Node, axis: int) -> int | None:
    """The axis of a transpose's or a reshape's operand that becomes this one, if one does."""
    if view.op == "transpose":
        return int(view.params["permutation"][axis])
    after, before = view.output.shape, view.inputs[0].shape
    place = math.prod(after[:axis]), after[axis]
    return next((i for i, n in enumerate(before) if (math.prod(before[:i]), n) == place), None)


def is_computed_table(x: Value) -> bool:
    """Whether `x` follows from constants alone, in a few steps, and is not stored itself."""
    pending = [x]
    for each in pending:
        if each.const is None:
            if not each.node or each.node.regions or len(pending) > _MOST_VALUES:
                return False
            pending += [operand for operand in each.node.inputs if operand not in pending]
    sizes = [dims.static_size(each.shape) for each in pending]
    stored = sum(size for size, each in zip(sizes, pending) if each.const is not None)
    return stored < sizes[0] and max(sizes) < math.inf


def can_take_early(x: Value, axis: int) -> bool:
    """Whether the op that makes `x` can make some rows of this axis alone."""
    if view := x.made_by("reshape", "transpose"):
        return axis_before(view, axis) is not None
    if join := x.made_by("concatenate"):
        return bool(join.params["dimension"] != axis)
    return x.made_by("iota", "broadcast", *ops.ELEMENTWISE) is not None


def take_early(b: Builder, table: Value, rows: Value, along: int) -> Value:
    """take(op(x, y), rows) -> op(take(x, rows), take(y, rows)), as far back as that goes."""

    @functools.cache
    def taken(x: Value, axis: int, steps: int) -> Value:
        if not x.shape or x.shape[axis] == 1:
            return x
        node, shape = x.node, replace_axis(x.shape, axis, *rows.shape)
        if not node or not steps or not can_take_early(x, axis):
            return b.op("take", x, rows, shape=shape, axis=axis)
        if node.op == "iota":
            counted = node.params["dimension"]
            own = b.op("range", shape=(shape[counted],), dtype=rows.dtype)
            own = b.convert(rows if counted == axis else own, x.dtype)
            own = b.reshape(own, replace_axis((1,) * x.ndim, counted, *own.shape))
            return b.broadcast(own, shape)
        before = axis_before(node, axis) if node.op in ("reshape", "transpose") else axis
        inputs = [taken(each, before, steps - 1) for each in node.inputs]
        if node.op == "broadcast":
            return b.broadcast(inputs[0], shape)
        return b.copy(node, inputs, [(shape, x.dtype)])[0]

    return taken(table, along, _DEEPEST)
