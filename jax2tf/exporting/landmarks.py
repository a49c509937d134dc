"""The input values at which a model changes its behaviour: thresholds, knots and tables' ends.

They only guide the choice of inputs, so a guess that is wrong costs nothing but a sample.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.exporting.tolerances import MOVES
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.ir.graph import Graph, Node, Value

_MOST_LINKS, _MOST_POINTS = 8, 256
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "max", "min", "clamp", "sort"}
_KEEPING_VALUES = MOVES | {
    *("convert_element_type", "floor", "ceil", "round", "max", "min", "clamp", "sort", "select"),
    *("reduce_max", "reduce_min", "reduce_window_max", "cummax", "cummin", "real", "reshard"),
}


@dataclasses.dataclass
class Landmarks:
    """One input's."""

    points: set[float] = dataclasses.field(default_factory=set)
    # The lengths of the tables that it is an index into.
    tables: list[Dim] = dataclasses.field(default_factory=list)


class _Link(NamedTuple):
    """A value's elements are about `slope * source + offset`, for an input's name or a constant."""

    source: str | Value
    slope: float = 1.0
    offset: float = 0.0

    def then(self, slope: float, offset: float = 0.0) -> "_Link":
        return _Link(self.source, self.slope * slope, self.offset * slope + offset)


def landmarks(entry: Entry) -> dict[str, Landmarks]:
    graph = import_jaxpr(entry.jaxpr)
    search = _Search(dict(zip(graph.inputs[len(entry.inputs) :], entry.parameters.arrays)))
    search.links |= {x: [_Link(name)] for name, x in zip(entry.own_inputs.types, graph.inputs)}
    with np.errstate(all="ignore"):
        search.visit(graph)
    return {name: search.found[name] for name in entry.own_inputs.types}


def _of_inputs(links: Iterable[_Link]) -> list[_Link]:
    return [link for link in links if isinstance(link.source, str)]


class _Search:
    def __init__(self, weights: dict[Value, Any]) -> None:
        self._arrays = weights
        self.links: dict[Value, list[_Link]] = {}
        self.found: defaultdict[str, Landmarks] = defaultdict(Landmarks)

    def _of(self, *values: Value) -> list[_Link]:
        is_known = (x.const is not None or x in self._arrays for x in values)
        each = (
            [_Link(x)] if known else self.links.get(x, []) for x, known in zip(values, is_known)
        )
        return list(itertools.chain(*each))

    def _numbers(self, links: Iterable[_Link]) -> list[float]:
        """Some of the finite values of the constants among them, in order."""
        found: set[float] = set()
        for source, slope, offset in links:
            if isinstance(source, str):
                continue
            array: Any = self._arrays.get(source, source.const)
            if array.size and source.dtype.kind != "c" and not compat.key_impl(array):
                places = np.linspace(0, array.size - 1, min(array.size, _MOST_POINTS)).astype(int)
                found.update(np.asarray(array).flat[places].astype(np.float64) * slope + offset)
        return sorted(filter(math.isfinite, found))

    def _mark(self, links: Iterable[_Link], numbers: Sequence[float]) -> None:
        for name, slope, offset in _of_inputs(links):
            points = ((number - offset) / slope for number in numbers) if slope else ()
            self.found[str(name)].points.update(filter(math.isfinite, points))

    def _bind(self, values: Iterable[Value], links: Iterable[Iterable[_Link]]) -> None:
        for value, own in zip(values, links):
            inputs_first = sorted(dict.fromkeys(own), key=lambda x: not isinstance(x.source, str))
            self.links[value] = inputs_first[:_MOST_LINKS]

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for region in node.regions:
                self._bind(region.inputs, map(self._of, node.inputs))
                self.visit(region)
            if node.regions:
                bodies = node.regions if node.op == "cond" else node.regions[-1:]
                results = zip(*(body.outputs for body in bodies))
                self._bind(node.outputs, (self._of(*choices) for choices in results))
                continue
            if _of_inputs(links := self._of(*node.inputs)):
                if node.op in _COMPARISONS:
                    self._mark(links, self._numbers(links))
                self._mark_tables(node)
            self._bind(node.outputs, itertools.repeat(self._follow(node)))

    def _mark_tables(self, node: Node) -> None:
        for index, length in _indices(node):
            links = _of_inputs(self._of(index))
            self._mark(links, [0, length - 1] if dims.is_static(length) else [0])
            for name, slope, offset in links:
                if (slope, offset) == (1, 0) and length != 1:
                    self.found[str(name)].tables.append(length)

    def _follow(self, node: Node) -> list[_Link]:
        op, inputs = node.op, node.inputs
        if op == "iota" and dims.is_static(length := node.output.shape[node.params["dimension"]]):
            steps = np.linspace(0, length - 1, min(length, _MOST_POINTS)).round()
            return [_Link(Value(steps.shape, dtypes.FLOAT64, const=steps))]
        if op in ("gather", "dynamic_slice", "pad"):
            return self._of(inputs[0])
        if op in _KEEPING_VALUES:
            data = {
                "select_n": inputs[1:],
                "select": inputs[1:],
                "dynamic_update_slice": inputs[:2],
            }
            return self._of(*data.get(op, inputs))
        if op in ("neg", "abs"):
            return [x.then(-1) for x in self._of(*inputs)] + self._of(*inputs) * (op == "abs")
        if op == "reduce_sum":
            count = math.prod(dims.for_one_example(inputs[0].shape[i]) for i in node.params["axes"])
            return [link.then(count) for link in self._of(*inputs)]
        return self._arithmetic(node) if op in ("add", "sub", "mul", "div") else []

    def _arithmetic(self, node: Node) -> list[_Link]:
        """Of two constants, the larger is followed, since that is the table."""
        op, sides = node.op, [self._of(x) for x in node.inputs]
        if op == "sub":
            op, sides = "add", [sides[0], [link.then(-1) for link in sides[1]]]

        def weight(links: Sequence[_Link]) -> float:
            shapes = (x.source.shape for x in links if isinstance(x.source, Value))
            return math.inf if _of_inputs(links) else max(map(dims.static_size, shapes), default=0)

        main, other = sides if op == "div" else sorted(sides, key=weight, reverse=True)
        if not main or _of_inputs(other) or not (numbers := self._numbers(other)):
            return _of_inputs(main + other) if op == "add" else []
        ends = dict.fromkeys([numbers[0], numbers[-1]])
        if op == "add":
            return [link.then(1, end) for link in main for end in ends]
        return [link.then(1 / end if op == "div" else end) for link in main for end in ends if end]


def _indices(node: Node) -> Iterator[tuple[Value, Dim]]:
    """A node's operands that are indices, each with the number of places that it can name."""
    op, inputs, params = node.op, node.inputs, node.params
    if op == "gather":
        for axis in params["dimension_numbers"].start_index_map:
            yield inputs[1], inputs[0].shape[axis] - params["slice_sizes"][axis] + 1
    elif op.startswith("scatter"):
        for axis in params["dimension_numbers"].scatter_dims_to_operand_dims:
            yield inputs[1], inputs[0].shape[axis]
    elif op in ("dynamic_slice", "dynamic_update_slice"):
        part = node.output if op == "dynamic_slice" else inputs[1]
        starts = inputs[1 if op == "dynamic_slice" else 2 :]
        for start, whole, size in zip(starts, inputs[0].shape, part.shape):
            yield start, whole - size + 1
