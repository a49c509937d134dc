"""Matching expression trees against the graph, and looking through views."""

from collections.abc import Iterable, Mapping
from typing import TypeAlias

import numpy as np

from jax2tf.ir.graph import Node, Value

# A name binds a value, the same one wherever it appears. A number matches a uniform constant.
# A tuple is an op, patterns for its operands, and optionally the parameters that it must have.
Pattern: TypeAlias = "str | float | Mapping[str, object] | tuple[Pattern, ...]"
Bindings = dict[str, Value]
_COMMUTATIVE = {"add", "mul", "small_mul", "max", "min", "and", "or", "xor"}
_LARGEST_INSPECTED = 256


def scalar(value: Value) -> float | None:
    """The number that every element of `value` is known to be, or None."""
    array = unbroadcast(value).const
    if array is None or not 0 < array.size <= _LARGEST_INSPECTED:
        return None
    first = array.ravel()[:1]
    return first.item() if array.tobytes() == first.tobytes() * array.size else None


def look_through(value: Value, *ops: str) -> Value:
    """The value at the start of a chain of these ops, each of which is given its first operand."""
    while node := value.made_by(*ops):
        value = node.inputs[0]
    return value


def unbroadcast(value: Value) -> Value:
    return look_through(value, "broadcast")


def operand_orders(node: Node) -> list[list[Value]]:
    """A node's operands, and the same two swapped if its op is commutative."""
    return [node.inputs, node.inputs[::-1]] if node.op in _COMMUTATIVE else [node.inputs]


def match(pattern: Pattern, value: Value, bound: Bindings | None = None) -> Bindings | None:
    """The values that a pattern's names stand for, `bound` included; None if it does not match."""
    bound = bound or {}
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) is value else None
    if not isinstance(pattern, tuple):
        # Compared after rounding, as a formula's constants are rounded to the array's dtype.
        found = scalar(value)
        return bound if found is not None and found == np.array(pattern, value.dtype) else None
    op, *operands = pattern
    params = last if isinstance(last := operands[-1], Mapping) else {}
    node = value.made_by(str(op))
    if not node or len(node.inputs) != len(operands) - bool(params):
        return None
    if any(node.params[name] != wanted for name, wanted in params.items()):
        return None
    for inputs in operand_orders(node):
        attempt: Bindings | None = bound
        for operand, actual in zip(operands, inputs):
            if (attempt := match(operand, actual, attempt)) is None:
                break
        else:
            return attempt
    return None


def match_any(patterns: Iterable[Pattern], value: Value) -> Bindings | None:
    return next(filter(None, (match(pattern, value) for pattern in patterns)), None)
