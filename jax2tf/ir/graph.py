"""The graph that passes rewrite: JAX's primitives, with nested regions for control flow."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple  # noqa: TID251

import numpy as np

from jax2tf.dims import Shape

# A node's parameter, whose type its op's schema or JAX's primitive decides.
Param = Any
# JAX's primitive with its parameters, as the importer binds them.
Primitive = Any


class Origin(NamedTuple):
    """The weights that a constant was computed from, and the dtype that they had."""

    names: tuple[str, ...]
    dtype: np.dtype


class Range(NamedTuple):
    """The bounds of an array's elements, and whether one may be NaN. A bound may be reached."""

    low: float
    high: float
    nan: bool = False

    @property
    def magnitude(self) -> float:
        return max(-self.low, self.high)

    @property
    def is_bounded(self) -> bool:
        """Whether no element is infinite."""
        return self.magnitude < math.inf

    @property
    def is_finite(self) -> bool:
        return self.is_bounded and not self.nan

    def within(self, other: Range | None) -> Range:
        """The intersection of two ranges of one array."""
        if other is None:
            return self
        return Range(max(self.low, other.low), min(self.high, other.high), self.nan and other.nan)


@dataclass(eq=False, slots=True)
class Value:
    """An array: a region's input, a node's result, or a constant."""

    shape: Shape
    dtype: np.dtype
    node: Node | None = field(default=None, repr=False)
    const: np.ndarray | None = field(default=None, repr=False)
    # How many regions enclose its definition.
    depth: int = 0
    # An estimate that guides rewrites towards what pays; correctness never rests on it.
    uses: int = 0
    origin: Origin | None = None
    # Set by `ranges.range_of`, and handed on to the value that replaces this one.
    range: Range | None = field(default=None, repr=False)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def first_form(self) -> Origin:
        """The origin of a constant; one that was not computed from others has no names."""
        return self.origin or Origin((), self.dtype)

    def made_by(self, *ops: str) -> Node | None:
        """The node that computes this value, if its op is one of these."""
        return self.node if self.node is not None and self.node.op in ops else None


@dataclass(eq=False, slots=True)
class Node:
    """One op, applied to values. Control flow holds its bodies as regions."""

    op: str
    inputs: list[Value]
    params: dict[str, Param]
    outputs: list[Value]
    regions: tuple[Graph, ...] = ()
    # Kept even when its results are unused, and never merged or moved.
    effect: bool = False
    # Prints as the user's file and line.
    source: object = ""
    # JAX's own primitive, for nodes that came from an equation.
    primitive: Primitive = None

    @property
    def output(self) -> Value:
        return self.outputs[0]

    def operands(self) -> Iterator[Value]:
        """The node's inputs, and every use of a value in its regions."""
        yield from self.inputs
        for region in self.regions:
            yield from region.operands()


@dataclass(eq=False, slots=True)
class Graph:
    """Nodes in execution order. A region may use any value of the regions around it."""

    inputs: list[Value]
    nodes: list[Node]
    outputs: list[Value]

    def walk(self) -> Iterator[Node]:
        """Every node, nested regions included."""
        for node in self.nodes:
            yield node
            for region in node.regions:
                yield from region.walk()

    def holds(self, *ops: str) -> bool:
        return any(node.op in ops for node in self.walk())

    def operands(self) -> Iterator[Value]:
        """Every use of a value, nested regions included."""
        for node in self.nodes:
            yield from node.operands()
        yield from self.outputs

    def regions(self) -> list[Graph]:
        """This graph, and every region nested in it."""
        return [self, *(region for node in self.walk() for region in node.regions)]

    def __str__(self) -> str:
        return "\n".join(self._lines({}))

    def _lines(self, numbers: dict[Value, int]) -> Iterator[str]:
        def show(values: list[Value], typed: bool = False) -> str:
            return " ".join(
                (f"%{numbers.setdefault(v, len(numbers))}" if v.const is None else "const")
                + (f":{v.dtype}{list(v.shape)}" if typed or v.const is not None else "")
                for v in values
            )

        yield f"inputs {show(self.inputs, typed=True)}"
        for node in self.nodes:
            yield f"{show(node.outputs, True)} = {node.op} {show(node.inputs)} {node.params or ''}"
            for region in node.regions:
                yield from ("    " + line for line in region._lines(numbers))
        yield f"outputs {show(self.outputs)}"


def prune(graph: Graph) -> Graph:
    """Remove dead nodes, in place, and recount the uses of each value."""
    live: set[Value] = set()

    def sweep(region: Graph) -> None:
        live.update(region.outputs)
        kept = []
        for node in reversed(region.nodes):
            if node.effect or not live.isdisjoint(node.outputs):
                kept.append(node)
                live.update(node.inputs)
                for inner in node.regions:
                    sweep(inner)
                for value in node.outputs:
                    value.uses = 0
        region.nodes = kept[::-1]

    sweep(graph)
    for value in live:
        value.uses = 0
    for value in graph.operands():
        value.uses += 1
    return graph
