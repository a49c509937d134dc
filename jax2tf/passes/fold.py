"""Constant folding: computing at export what depends only on constants.

`FOLD` uses NumPy, and is cheap enough to join every pass. `PRECOMPUTE` uses JAX, for all other ops.

A fold must not make the file much larger, so its results may take no more bytes than the constants
that they replace, unless they are small. Weights that are packed in JAX thus stay packed, and the
exported graph unpacks them. The rule allows no margin, since a chain of folds would compound one.
"""

import math
from collections.abc import Callable, Iterable, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.errors import Obstacle
from jax2tf.ir import ops
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Origin, Value
from jax2tf.passes.evaluate import evaluate_with_jax, evaluate_with_numpy

FOLD, PRECOMPUTE = Rewrites(), Rewrites()
Evaluate = Callable[[Node, Sequence[np.ndarray]], list[np.ndarray] | None]

# In elements. Up to this size a constant is not worth sharing, or keeping in a smaller form.
SMALL = 1024
_SMALL_BROADCAST = 8
# Weights of these dtypes stay in them, and are widened as the model runs.
NARROW = (
    dtypes.HALVES | dtypes.FLOAT8 | dtypes.TINY_INTEGERS | {np.dtype("int8"), np.dtype("uint8")}
)
# In elements, the largest constants that are widened at export. Kernels want a constant mask, zero
# point or bias, which can be as long as a vocabulary. A cast from 32 bits at most doubles the size.
_WIDENED_MASK, _WIDENED_INTEGER_VECTOR, _WIDENED_FLOAT_VECTOR = 2**14, 2**13, 250_000
_WIDENED_FROM_32_BITS = 2**22
# In bytes, what the small folds of one shared constant may add up to, if each is more than tiny.
_SMALL_FOLDS_TOGETHER, _TINY = 2**15, 2**8
# How many unfolded elementwise ops `fold_expression` looks through.
_EXPRESSION_DEPTH = 3


def is_own_constant(value: Value) -> bool:
    """Whether a changed copy of the constant would replace it, rather than be stored beside it."""
    return value.const is not None and (value.uses <= 1 or value.const.size <= SMALL)


def joined_origin(parts: Sequence[Value]) -> Origin:
    """The origin of the concatenation of these constants."""
    origins = [x.first_form for x in parts]
    return Origin(tuple(name for origin in origins for name in origin.names), origins[0].dtype)


def _size(values: Iterable[Value]) -> float:
    return sum(dims.static_size(x.shape) for x in values)


def _bytes(values: Iterable[Value]) -> float:
    return sum(dims.static_size(x.shape) * x.dtype.itemsize for x in values)


def _largest(values: Iterable[Value]) -> Value | None:
    return max(values, key=lambda x: dims.static_size(x.shape), default=None)


def _may_widen(x: Value) -> bool:
    """Whether a constant may be replaced by one of the same size in a wider dtype."""
    size = dims.static_size(x.shape)
    if x.dtype.itemsize >= 4:
        return size < _WIDENED_FROM_32_BITS
    if x.dtype == dtypes.BOOL:
        return size <= _WIDENED_MASK
    longest = _WIDENED_FLOAT_VECTOR if dtypes.is_float(x.dtype) else _WIDENED_INTEGER_VECTOR
    return size < SMALL or (size <= longest and size in x.shape)


def _replaces(results: Sequence[Value], constants: Sequence[Value]) -> bool:
    """Whether the results would take the place of these constants, in no more bytes."""
    return all(map(is_own_constant, constants)) and _bytes(results) <= _bytes(set(constants))


def _is_worth_folding(node: Node) -> bool:
    size, stored, largest = _size(node.outputs), _bytes(node.outputs), _largest(node.inputs)
    if node.op == "broadcast":
        return size <= _SMALL_BROADCAST
    if largest is None or stored <= _TINY:
        return size <= SMALL
    # Each use of a shared constant may be folded too, into a constant of its own.
    is_shared = largest.uses > 1 and largest.ndim > 0
    if is_shared and stored * largest.uses > max(_SMALL_FOLDS_TOGETHER, 2 * _bytes([largest])):
        return False
    if size == _size([largest]) and stored > _bytes(set(node.inputs)):
        return is_own_constant(largest) and _may_widen(largest)
    return size <= SMALL or _replaces(node.outputs, node.inputs)


def _fold(b: Builder, node: Node, evaluate: Evaluate) -> list[Value] | None:
    arrays = [x.const for x in node.inputs if x.const is not None]
    if len(arrays) < len(node.inputs) or node.effect or node.regions:
        return None
    if not _is_worth_folding(node) or (results := evaluate(node, arrays)) is None:
        return None
    folded = [b.constant(y, like=_largest(node.inputs)) for y in results]
    if node.op == "concatenate" and folded[0].origin:
        folded[0].origin = joined_origin(node.inputs)
    if node.op == "bitcast_convert_type" and folded[0].origin:  # It says what the weight really is.
        folded[0].origin = folded[0].origin._replace(dtype=node.output.dtype)
    return folded


@FOLD.on(ANY_OP)
def fold_with_numpy(b: Builder, node: Node) -> list[Value] | None:
    """Fold an op that NumPy has: op(constants) -> constant."""
    return _fold(b, node, evaluate_with_numpy)


@PRECOMPUTE.on(ANY_OP)
def fold_with_jax(b: Builder, node: Node) -> list[Value] | None:
    """Fold any primitive that has operands: op(constants) -> constants."""
    return _fold(b, node, evaluate_with_jax) if node.inputs else None


def _constant_leaves(node: Node, depth: int) -> list[Value] | None:
    """The constants of an elementwise expression of them, or None if the node is not one."""
    leaves = []
    for x in node.inputs:
        if x.const is not None:
            leaves.append(x)
            continue
        inner = x.node if depth and x.uses <= 1 else None
        if not inner or inner.op not in ops.ELEMENTWISE:
            return None
        if (found := _constant_leaves(inner, depth - 1)) is None:
            return None
        leaves += found
    return leaves


def evaluate_expression(node: Node, known: dict[Value, np.ndarray]) -> list[np.ndarray] | None:
    """The results of a node that depends only on constants. `known` caches what lies between."""
    arrays = []
    for x in node.inputs:
        if x.node and x not in known:
            known.update(zip(x.node.outputs, evaluate_expression(x.node, known) or ()))
        if (array := known.get(x, x.const)) is None:
            return None
        arrays.append(array)
    return evaluate_with_numpy(node, arrays) or evaluate_with_jax(node, arrays)


@PRECOMPUTE.on(*ops.ELEMENTWISE)
def fold_expression(b: Builder, node: Node) -> Value | None:
    """Fold ops that grow only on the way, as in pruning: mul(w, cast(mask)) -> constant."""
    leaves = _constant_leaves(node, _EXPRESSION_DEPTH)
    if not leaves or leaves == node.inputs or not _replaces(node.outputs, leaves):
        return None
    results = evaluate_expression(node, {})
    return b.constant(results[0], like=max(leaves, key=lambda x: _bytes([x]))) if results else None


def fold_widening(b: Builder, node: Node, wanted: Callable[[Value], bool]) -> Value | None:
    """Fold the cast of a `wanted` weight, for a caller that will store the result narrow again.

    Elementwise ops may lie between, as in cast(sub(cast(w), zero_point)) -> constant.
    """
    leaves = _constant_leaves(node, _EXPRESSION_DEPTH)
    weight = _largest(leaves or ())
    if not weight or not wanted(weight) or _size([weight]) != _size(node.outputs):
        return None
    if leaves != node.inputs and not is_own_constant(weight):
        return None
    results = evaluate_expression(node, {})
    return b.constant(results[0], like=weight) if results else None


def fold_obstacles(graph: Graph, obstacles: Iterable[Obstacle]) -> Graph | None:
    """Fold what a target cannot run, at any size, since a large file is better than none.

    Returns None if every obstacle depends on the inputs.
    """
    wanted = {(obstacle.primitive, obstacle.source) for obstacle in obstacles}
    from_constants: set[Value] = set()
    known: dict[Value, np.ndarray] = {}
    folded: list[Node] = []
    rewrites = Rewrites()

    @rewrites.on(ANY_OP)
    def fold_obstacle(b: Builder, node: Node) -> list[Value] | None:
        if node.effect or node.regions or _size(node.outputs) == math.inf:
            return None
        if any(x.const is None and x not in from_constants for x in node.inputs):
            return None
        from_constants.update(node.outputs)
        if (node.op, str(node.source)) not in wanted:
            return None
        if (results := evaluate_expression(node, known)) is None:
            return None
        folded.append(node)
        return [b.constant(y, like=_largest(node.inputs)) for y in results]

    graph = rewrite(graph, rewrites)
    return graph if folded else None


@FOLD.on("transpose", "reshape")
def move_before_widening(b: Builder, node: Node) -> Value | None:
    """Lay a narrow weight out at export: transpose(cast(w)) -> cast(transpose(w))."""
    wide = node.inputs[0].made_by("convert_element_type", "cast")
    if not wide or wide.output.uses > 1 or not is_own_constant(x := wide.inputs[0]):
        return None
    # `sink_broadcast` moves a single number the other way.
    if x.dtype not in dtypes.STANDARD or _size([x]) == 1:
        return None
    moved = b.copy(node, [x], [(node.output.shape, x.dtype)])
    return b.copy(wide, moved, [(node.output.shape, node.output.dtype)])[0]
