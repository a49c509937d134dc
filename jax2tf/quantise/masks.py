"""Masks for hardware without floats: -1e9 becomes a number just low enough to have its effect."""

from collections.abc import Iterable

import numpy as np

from jax2tf.ir.graph import Graph, Node, Value

_MASK = -1e4
_PASSING = ("add", "bias_add", "sub", "mul", "select", "pad_edges", "reshape", "broadcast")
_PASSING += ("transpose", "concatenate", "take", "slice_at", "cast")
# By the ops that ignore what is masked: how far below all else that has to lie. A maximum may be
# the first step of a softmax, and e^-12 is less than a step of int16.
_GAPS = {"softmax": 12, "largest": 12, "arg_extreme": 0, "max_pool": 0}


class Masks:
    """Observes the values that masks are applied to, and then shrinks those masks in place."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        nodes = [node for graph in graphs for node in graph.walk() if node.op in _GAPS]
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
            floor = -2.5 * self._largest[node.inputs[0]] - _GAPS[node.op]
            floors |= {use: min(floor, floors.get(use, 0)) for use in uses}
        for (node, place), floor in floors.items():
            old = node.inputs[place]
            assert old.const is not None
            data = np.where(old.const <= _MASK, floor, old.const).astype(old.dtype)
            node.inputs[place] = Value(old.shape, old.dtype, const=data, origin=old.origin)


def _masks_before(reader: Node) -> list[tuple[Node, int]]:
    """The hugely negative constants that reach a node, each as another node's operand."""
    found, seen, pending = [], set[Node](), [reader.inputs[0]]
    while pending:
        if (node := pending.pop().made_by(*_PASSING)) and node not in seen:
            seen.add(node)
            for place, x in enumerate(node.inputs):
                if x.const is None:
                    pending.append(x)
                elif x.dtype == node.output.dtype and x.const.min(initial=0) <= _MASK:
                    found.append((node, place))
    return found
