"""Constant folding: computing at export what depends only on constants.

`FOLD` uses NumPy, and is cheap enough to join every pass. `PRECOMPUTE` uses JAX, for all other ops.
"""

from collections.abc import Callable, Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites
from jax2tf.ir.graph import Node, Origin, Value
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
# So does any constant of this size: a large model would otherwise grow by gigabytes.
_TOO_LARGE_TO_WIDEN = 2**22


def is_own_constant(value: Value) -> bool:
    """Whether a changed copy of the constant would replace it, rather than be stored beside it."""
    return value.const is not None and (value.uses <= 1 or value.const.size <= SMALL)


def joined_origin(parts: Sequence[Value]) -> Origin:
    """The origin of the concatenation of these constants."""
    origins = [x.first_form for x in parts]
    return Origin(tuple(name for origin in origins for name in origin.names), origins[0].dtype)


def _widens(node: Node) -> bool:
    return any(node.output.dtype.itemsize > x.dtype.itemsize for x in node.inputs[:1])


def _is_worth_folding(node: Node) -> bool:
    size = sum(dims.static_size(value.shape) for value in node.outputs)
    if node.op == "broadcast":
        return size <= _SMALL_BROADCAST
    if size >= SMALL and _widens(node):
        x = node.inputs[0]
        is_weight = x.dtype in NARROW and dtypes.is_float(node.output.dtype)
        if size >= _TOO_LARGE_TO_WIDEN or (is_weight and sum(n != 1 for n in x.shape) > 1):
            return False
    held = sum(dims.static_size(value.shape) for value in node.inputs)
    return size <= SMALL or (size <= held and all(map(is_own_constant, node.inputs)))


def _fold(b: Builder, node: Node, evaluate: Evaluate) -> list[Value] | None:
    arrays = [x.const for x in node.inputs if x.const is not None]
    if len(arrays) < len(node.inputs) or node.effect or node.regions:
        return None
    if not _is_worth_folding(node) or (results := evaluate(node, arrays)) is None:
        return None
    largest = max(node.inputs, key=lambda x: dims.static_size(x.shape), default=None)
    folded = [b.constant(y, like=largest) for y in results]
    if node.op == "concatenate" and folded[0].origin:
        folded[0].origin = joined_origin(node.inputs)
    return folded


@FOLD.on(ANY_OP)
def fold_with_numpy(b: Builder, node: Node) -> list[Value] | None:
    """Fold an op that NumPy has: op(constants) -> constant."""
    return _fold(b, node, evaluate_with_numpy)


@PRECOMPUTE.on(ANY_OP)
def fold_with_jax(b: Builder, node: Node) -> list[Value] | None:
    """Fold any primitive that has operands: op(constants) -> constants."""
    return _fold(b, node, evaluate_with_jax) if node.inputs else None


@FOLD.on("transpose", "reshape")
def move_before_widening(b: Builder, node: Node) -> Value | None:
    """Lay a narrow weight out at export: transpose(cast(w)) -> cast(transpose(w))."""
    wide = node.inputs[0].made_by("convert_element_type", "cast")
    if not wide or wide.output.uses > 1 or not is_own_constant(x := wide.inputs[0]):
        return None
    if x.dtype not in dtypes.STANDARD:
        return None
    moved = b.copy(node, [x], [(node.output.shape, x.dtype)])
    return b.copy(wide, moved, [(node.output.shape, node.output.dtype)])[0]
