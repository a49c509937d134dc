"""Removing work that changes nothing: reshape and transpose chains, broadcasts, identities."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, broadcast_shape
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import operand_orders, scalar, unbroadcast
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.fold import FOLD

SIMPLIFY = Rewrites()
_MANY_PARTS = 8


@SIMPLIFY.on("reshape")
def merge_reshapes(b: Builder, node: Node) -> Value | None:
    """reshape(reshape(x)) -> reshape(x)."""
    inner = node.inputs[0].made_by("reshape")
    return b.reshape(inner.inputs[0], node.output.shape) if inner else None


@SIMPLIFY.on("reshape", "transpose", "slice", "rev", "broadcast")
def fold_move_of_uniform(b: Builder, node: Node) -> Value | None:
    """reshape, transpose, slice or rev of broadcast(scalar) -> broadcast(scalar)."""
    x = node.inputs[0]
    source = unbroadcast(x)
    if source is not x and all(dim == 1 for dim in source.shape):
        return b.broadcast(b.reshape(source, ()), node.output.shape)
    return None


@SIMPLIFY.on("broadcast")
def merge_broadcasts(b: Builder, node: Node) -> Value | None:
    """broadcast(broadcast(x)) -> broadcast(x)."""
    x, shape = node.inputs[0], node.output.shape
    if x.made_by("broadcast"):
        return b.broadcast(unbroadcast(x), shape)
    return b.reshape(x, shape) if all(dim == 1 for dim in shape) else None


@SIMPLIFY.on("transpose")
def merge_transposes(b: Builder, node: Node) -> Value | None:
    """transpose(transpose(x)) -> transpose(x).

    It also moves before a broadcast, and is a reshape if it moves only axes of size 1.
    """
    x, order = node.inputs[0], node.params["permutation"]
    if inner := x.made_by("transpose"):
        return b.transpose(inner.inputs[0], (inner.params["permutation"][i] for i in order))
    if inner := x.made_by("broadcast"):
        return b.broadcast(b.transpose(inner.inputs[0], order), node.output.shape)
    moved = [axis for axis in order if x.shape[axis] != 1]
    return b.reshape(x, node.output.shape) if moved == sorted(moved) else None


@SIMPLIFY.on(*ops.ELEMENTWISE)
def sink_broadcast(b: Builder, node: Node) -> Value | None:
    """op(broadcast(x), y) -> broadcast(op(x, y)), for an elementwise op."""

    def smallest(value: Value) -> Value:
        value = unbroadcast(value)
        is_uniform = value.const is not None and value.const.size == 1
        return b.reshape(value, ()) if is_uniform else value

    inputs = list(map(smallest, node.inputs))
    if inputs == node.inputs:
        return None
    (result,) = b.copy(node, inputs, [(broadcast_shape(inputs), node.output.dtype)])
    return b.broadcast(result, node.output.shape)


@SIMPLIFY.on("add", "sub", "mul", "small_mul", "div", "max", "min", "and", "or", "xor")
def remove_neutral_operand(b: Builder, node: Node) -> Value | None:
    """x + 0, x * 1, max(x, -inf) and the like -> x; and(x, False) -> False."""
    dtype = node.output.dtype
    if dtype.kind == "c":
        return None
    if node.op in ("max", "min"):
        neutral = dtypes.extreme(dtype, highest=node.op == "min")
    elif node.op == "and":
        neutral = ~np.zeros((), dtype)
    else:
        neutral = np.array(node.op in ("mul", "small_mul", "div"), dtype)
    for x, other in operand_orders(node):
        if (number := scalar(other)) is not None:
            if number == neutral:
                return b.broadcast(x, node.output.shape)
            if dtype == dtypes.BOOL and node.op in ("and", "or"):
                return b.broadcast(other, node.output.shape)
    return None


@SIMPLIFY.on("select")
def fold_select(b: Builder, node: Node) -> Value | None:
    """select(True, x, y) -> x, select(False, x, y) -> y, and select(p, x, x) -> x."""
    which, yes, no = node.inputs
    if yes is no or (which.const is not None and which.const.all()):
        return b.broadcast(yes, node.output.shape)
    if which.const is not None and not which.const.any():
        return b.broadcast(no, node.output.shape)
    return None


@SIMPLIFY.on("cast")
def remove_cast_round_trip(b: Builder, node: Node) -> Value | None:
    """cast(cast(x)) through an integer dtype of the same width -> x."""
    inner = node.inputs[0].made_by("cast")
    if not inner or (x := inner.inputs[0]).dtype != node.output.dtype:
        return None
    both = (x.dtype, inner.output.dtype)
    same_bits = all(map(dtypes.is_integer, both)) and len(set(map(dtypes.bits, both))) == 1
    return x if same_bits else None


@SIMPLIFY.on("slice")
def slice_one_part(b: Builder, node: Node) -> Value | None:
    """slice(concatenate(x, y)) -> slice(x), where it lies within that part."""
    join, starts = node.inputs[0].made_by("concatenate"), list(node.params["start_indices"])
    if not join or math.prod(node.params["strides"]) != 1:
        return None
    axis, shape = join.params["dimension"], node.output.shape
    for part in join.inputs:
        if not dims.is_static(starts[axis]) or starts[axis] < 0:
            return None
        if dims.at_least(part.shape[axis], starts[axis] + shape[axis]):
            return b.slice(part, starts, shape)
        starts[axis] -= part.shape[axis]
    return None


@SIMPLIFY.on("slice")
def slice_element_from_source(b: Builder, node: Node) -> Value | None:
    """One element of reshape(x) or slice(x) -> slice(x), as for each word of a random key."""
    inner = node.inputs[0].made_by("reshape", "slice")
    if not inner or not dims.is_static(*(x := inner.inputs[0]).shape, *inner.output.shape):
        return None
    index = node.params["start_indices"]
    if math.prod(node.output.shape) != 1 or not x.ndim or not dims.is_static(*index):
        return None
    if inner.op == "reshape":
        index = np.unravel_index(np.ravel_multi_index(index, inner.output.shape), x.shape)
    elif dims.is_static(*inner.params["start_indices"]):
        index = np.multiply(index, inner.params["strides"]) + inner.params["start_indices"]
    else:
        return None
    return b.reshape(b.slice(x, list(map(int, index)), (1,) * x.ndim), node.output.shape)


@SIMPLIFY.on("concatenate")
def concatenate_before_reshape(b: Builder, node: Node) -> Value | None:
    """concatenate(reshape(a), reshape(b), ...) -> reshape(concatenate(a, b, ...))."""
    views = [x.made_by("reshape") for x in node.inputs]
    parts = [view.inputs[0] for view in views if view]
    if node.params["dimension"] or len(parts) < max(len(views), _MANY_PARTS):
        return None
    if not (shape := parts[0].shape) or any(x.shape != shape for x in parts):
        return None
    return b.reshape(b.concatenate(parts), node.output.shape)


@SIMPLIFY.on("dynamic_slice")
def dynamic_slice_to_slice(b: Builder, node: Node) -> Value | None:
    """dynamic_slice(x, constant starts) -> slice(x)."""
    (x, *starts), sizes = node.inputs, node.output.shape
    known = []
    for start, dim, size in zip(starts, x.shape, sizes):
        if dim != size and (start.const is None or not dims.is_static(dim - size)):
            return None
        known.append(0 if dim == size else min(max(int(scalar(start) or 0), 0), dim - size))
    return b.slice(x, known, sizes)


@SIMPLIFY.on("gather")
def gather_to_slice(b: Builder, node: Node) -> Value | None:
    """gather(x, one constant index) -> slice(x). JAX indexes so beside a dynamic dimension."""
    (x, indices), sizes = node.inputs, tuple(node.params["slice_sizes"])
    if indices.const is None or indices.ndim != 1:
        return None
    given = dict(zip(node.params["dimension_numbers"].start_index_map, indices.const.tolist()))
    starts = [given.get(axis, 0) for axis in range(x.ndim)]
    if not all(a >= 0 and dims.at_least(n, a + size) for a, n, size in zip(starts, x.shape, sizes)):
        return None
    return b.reshape(b.slice(x, starts, sizes), node.output.shape)


@SIMPLIFY.on("slice")
def slice_before_transpose(b: Builder, node: Node) -> Value | None:
    """slice(transpose(x)) -> transpose(slice(x))."""
    if not (inner := node.inputs[0].made_by("transpose")):
        return None
    order = inner.params["permutation"]
    inverse = np.argsort(order)
    params = {name: tuple(values[i] for i in inverse) for name, values in node.params.items()}
    shape = tuple(node.output.shape[i] for i in inverse)
    return b.transpose(b.add("slice", inner.inputs, [(shape, node.output.dtype)], params)[0], order)


# What runs beside every optimising pass.
CLEANUP = Rewrites(CANONICAL, FOLD, SIMPLIFY)
