"""Masks for hardware without floats: -1e9 becomes a number just low enough to have its effect."""

from collections.abc import Iterable

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.graph import Graph, Node, Value

# A mask is this or less. It may also be a factor above the second, of what is then subtracted.
_MASK, _MASKING_FACTOR = -1e4, 1e8
_PASSING = (
    *("add", "bias_add", "sub", "mul", "select", "pad_edges", "reshape", "broadcast"),
    *("transpose", "concatenate", "take", "slice_at", "cast"),
)
_IGNORING_MASKED = ("softmax", "largest", "arg_extreme", "max_pool")
# How far below all else a masked score has to lie: e^-12 is less than a step of int16.
_GAP = 12


class Masks:
    """Observes the values that masks are applied to, and then shrinks those masks in place."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        nodes = [node for graph in graphs for node in graph.walk() if node.op in _IGNORING_MASKED]
        self._uses = {node: uses for node in nodes if (uses := _masks_before(node))}
        self._largest = {node.inputs[0]: 0.0 for node in self._uses}

    def observe(self, value: Value, x: np.ndarray) -> None:
        if value in self._largest:
            size = np.abs(x).max(initial=0, where=x > _MASK / 2)
            self._largest[value] = max(self._largest[value], float(size))

    def shrink(self) -> None:
        floors: dict[tuple[Node, int], float] = {}
        for node, uses in self._uses.items():
            # A masked value may have been the largest, and the unmasked ones the smallest.
            floor = -2.5 * self._largest[x := node.inputs[0]]
            # A maximum of scores that are read again may be the first step of a softmax.
            floor -= _GAP * (node.op == "softmax" or (node.op == "largest" and x.uses > 1))
            floors |= {use: min(floor, floors.get(use, 0)) for use in uses}
        for (node, place), floor in floors.items():
            old = node.inputs[place]
            assert old.const is not None
            data = np.where(
                _is_mask(node, old.const), -floor * np.sign(old.const), old.const
            ).astype(old.dtype)
            node.inputs[place] = Value(old.shape, old.dtype, const=data, origin=old.origin)


def _is_mask(node: Node, x: np.ndarray) -> np.ndarray:
    return np.asarray((x <= _MASK) | ((x >= _MASKING_FACTOR) & (node.op == "mul")))


def _masks_before(reader: Node) -> list[tuple[Node, int]]:
    """The huge constants that reach a node, each as another node's operand."""
    found, seen, pending = [], set[Node](), [reader.inputs[0]]
    while pending:
        if (node := pending.pop().made_by(*_PASSING)) and node not in seen:
            seen.add(node)
            for place, x in enumerate(node.inputs):
                if x.const is None:
                    pending.append(x)
                elif dtypes.is_float(x.dtype) and _is_mask(node, x.const).any():
                    found.append((node, place))
    return found
