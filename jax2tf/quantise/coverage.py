"""Finding the nodes that no input has let affect the outputs, as in a branch that none took."""

from collections.abc import Iterable

import numpy as np

from jax2tf.ir.graph import Graph, Node, Value


class Reach:
    """Observes graphs as they run. A `select` or a factor of zero hides a node as an `if` does."""

    def __init__(self, graphs: Iterable[Graph]) -> None:
        self._graphs = list(graphs)
        nodes = [node for graph in self._graphs for node in graph.walk()]
        self._gates = {x for node in nodes if node.op == "mul" for x in node.inputs}
        self._gates |= {node.inputs[0] for node in nodes if node.op == "select"}
        self._computed: set[Value] = set()
        self._once_true = {x for x in self._gates if x.const is not None}
        self._once_false = set(self._once_true)

    def observe(self, value: Value, x: np.ndarray) -> None:
        self._computed.add(value)
        if value in self._gates:
            self._once_true.update([value] if value in self._once_true or x.any() else [])
            self._once_false.update([value] if value in self._once_false or not x.all() else [])

    def reached(self) -> set[Node]:
        """The nodes that have run, and whose results were not always thrown away."""
        found, partly_hidden = set[Node](), set[Node | None]()
        for graph in self._graphs:
            live = {y for region in graph.regions() for y in region.outputs}
            for node in reversed(list(graph.walk())):
                is_live = node.effect or node.regions or not live.isdisjoint(node.outputs)
                if is_live and self._computed.issuperset(node.outputs):
                    found.add(node)
                    live.update(self._operands_that_counted(node))
                if node.op == "split" and any(y.uses and y not in live for y in node.outputs):
                    partly_hidden.add(_merged_matmul(node.inputs[0]))
        return found - partly_hidden

    def _operands_that_counted(self, node: Node) -> list[Value]:
        if node.op == "select":
            test, if_true, if_false = node.inputs
            counted = {if_true: test in self._once_true, if_false: test in self._once_false}
            return [x for x in node.inputs if counted.get(x, True) or if_true is if_false]
        if node.op == "mul":
            is_zero = [x not in self._once_true for x in node.inputs]
            return [x for x, zero in zip(node.inputs, is_zero) if zero or not any(is_zero)]
        return node.inputs


def _merged_matmul(x: Value) -> Node | None:
    """The matmul that gives `x`, if one does. Several layers may have been merged into it."""
    while view := x.made_by("reshape", "bias_add"):
        x = view.inputs[0]
    return x.made_by("matmul")
