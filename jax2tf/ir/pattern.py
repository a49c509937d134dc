"""Matching expression trees against the graph."""

from typing import Any

import numpy as np

from jax2tf.ir.graph import Value

# A name binds a value, the same one wherever it appears; a number matches a uniform constant;
# a tuple is an op followed by patterns for its operands.
Pattern = str | float | tuple[Any, ...]
_COMMUTATIVE = {"add", "mul", "max", "min"}
_LARGEST_INSPECTED = 256


def scalar(value: Value) -> Any:
    """The number that every element of `value` is known to be, or None."""
    if node := value.made_by("broadcast"):
        value = node.inputs[0]
    if value.const is None or not 0 < value.const.size <= _LARGEST_INSPECTED:
        return None
    first = value.const.ravel()[:1]
    return first.item() if value.const.tobytes() == first.tobytes() * value.const.size else None


def match(
    pattern: Pattern, value: Value, bound: dict[str, Value] | None = None
) -> dict[str, Value] | None:
    bound = bound or {}
    if isinstance(pattern, str):
        return {**bound, pattern: value} if bound.get(pattern, value) is value else None
    if not isinstance(pattern, tuple):
        # Compared after rounding, as a formula's constants are rounded to the array's dtype.
        found = scalar(value)
        return bound if found is not None and found == np.array(pattern, value.dtype) else None
    op, *operands = pattern
    if not (node := value.made_by(op)) or len(node.inputs) != len(operands):
        return None
    for inputs in [node.inputs, node.inputs[::-1]][: 1 + (op in _COMMUTATIVE)]:
        attempt: dict[str, Value] | None = bound
        for operand, actual in zip(operands, inputs):
            if (attempt := match(operand, actual, attempt)) is None:
                break
        else:
            return attempt
    return None
