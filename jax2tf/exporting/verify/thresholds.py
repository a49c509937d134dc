"""Finding the input values at which a model changes its behaviour.

These are the constants that an input is compared with, and the ends of the tables that it indexes.
Each value in the graph is tracked as an affine function of an input or a constant, so that `x / 2 >
100` gives the threshold 200. They only guide the choice of probes, so a wrong guess costs nothing
but a probe.
"""

import dataclasses
import itertools
import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.exporting.verify.tolerances import MOVES
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.frontend.trees import Tree
from jax2tf.ir.graph import Graph, Node, Value

_MAX_FORMS, _MAX_POINTS = 8, 256
_COMPARISONS = {"eq", "ne", "lt", "le", "gt", "ge", "lt_to", "le_to", "max", "min", "clamp", "sort"}
_KEEPS_VALUES = MOVES | {
    *("convert_element_type", "floor", "ceil", "round", "max", "min", "clamp", "sort"),
    *("reduce_max", "reduce_min", "reduce_window_max", "cummax", "cummin", "real", "reshard"),
}


@dataclasses.dataclass
class Thresholds:
    """What was found for one input."""

    points: set[float] = dataclasses.field(default_factory=set)
    # Of the tables that it is an index into.
    table_lengths: list[Dim] = dataclasses.field(default_factory=list)


class _Affine(NamedTuple):
    """Says that a value is about `slope * source + offset`, for an input's name or a constant."""

    source: str | Value
    slope: float = 1.0
    offset: float = 0.0

    def then(self, slope: float, offset: float = 0.0) -> "_Affine":
        return _Affine(self.source, self.slope * slope, self.offset * slope + offset)


def find_thresholds(entry: Entry) -> dict[str, Thresholds]:
    """The thresholds of each input, by name."""
    graph = import_jaxpr(entry.jaxpr)
    finder = _ThresholdFinder(dict(zip(graph.inputs[len(entry.inputs) :], entry.parameters.arrays)))
    inputs = dict(zip(entry.inputs, graph.inputs))
    finder.forms |= {inputs[name]: [_Affine(name)] for name in entry.own_inputs.types}
    with np.errstate(all="ignore"):
        finder.visit(graph)
    return {name: finder.found[name] for name in entry.own_inputs.types}


def _of_inputs(forms: Iterable[_Affine]) -> list[_Affine]:
    return [form for form in forms if isinstance(form.source, str)]


class _ThresholdFinder:
    """Walks a graph, keeping the affine `forms` of its values, and fills `found` by input."""

    def __init__(self, weights: dict[Value, Tree]) -> None:
        self._arrays = weights
        self.forms: dict[Value, list[_Affine]] = {}
        self.found: defaultdict[str, Thresholds] = defaultdict(Thresholds)

    def _forms_of(self, *values: Value) -> list[_Affine]:
        forms = []
        for x in values:
            is_constant = x.const is not None or x in self._arrays
            forms += [_Affine(x)] if is_constant else self.forms.get(x, [])
        return forms

    def _constants(self, forms: Iterable[_Affine]) -> list[float]:
        """A sorted sample of the finite values of those forms that come from constants."""
        found: set[float] = set()
        for source, slope, offset in forms:
            if isinstance(source, str):
                continue
            array: Tree = self._arrays.get(source, source.const)
            if array.size and source.dtype.kind != "c" and not compat.key_impl(array):
                indices = np.linspace(0, array.size - 1, min(array.size, _MAX_POINTS)).astype(int)
                found.update(np.asarray(array).flat[indices].astype(np.float64) * slope + offset)
        return sorted(filter(math.isfinite, found))

    def _add_thresholds(self, forms: Iterable[_Affine], numbers: Sequence[float]) -> None:
        """Record the inputs' values at which these forms equal one of `numbers`."""
        for name, slope, offset in _of_inputs(forms):
            points = ((number - offset) / slope for number in numbers) if slope else ()
            self.found[str(name)].points.update(filter(math.isfinite, points))

    def _bind(self, values: Iterable[Value], forms: Iterable[Iterable[_Affine]]) -> None:
        for value, own in zip(values, forms):
            inputs_first = sorted(dict.fromkeys(own), key=lambda x: not isinstance(x.source, str))
            self.forms[value] = inputs_first[:_MAX_FORMS]

    def visit(self, graph: Graph) -> None:
        for node in graph.nodes:
            for region in node.regions:
                self._bind(region.inputs, map(self._forms_of, node.inputs))
                self.visit(region)
            if node.regions:
                bodies = node.regions if node.op == "cond" else node.regions[-1:]
                results = zip(*(body.outputs for body in bodies))
                self._bind(node.outputs, (self._forms_of(*choices) for choices in results))
                continue
            if _of_inputs(forms := self._forms_of(*node.inputs)):
                if node.op in _COMPARISONS:
                    self._add_thresholds(forms, self._constants(forms))
                self._add_tables(node)
            self._bind(node.outputs, itertools.repeat(self._result_forms(node)))

    def _add_tables(self, node: Node) -> None:
        for index, length in _indices(node):
            forms = _of_inputs(self._forms_of(index))
            self._add_thresholds(forms, [0, length - 1] if dims.is_static(length) else [0])
            for name, slope, offset in forms:
                if (slope, offset) == (1, 0) and length != 1:
                    self.found[str(name)].table_lengths.append(length)

    def _result_forms(self, node: Node) -> list[_Affine]:
        op, inputs = node.op, node.inputs
        if op == "iota" and dims.is_static(length := node.output.shape[node.params["dimension"]]):
            steps = np.linspace(0, length - 1, min(length, _MAX_POINTS)).round()
            return [_Affine(Value(steps.shape, dtypes.FLOAT64, const=steps))]
        if op in ("gather", "dynamic_slice", "pad"):
            return self._forms_of(inputs[0])
        if op in ("select_n", "select"):
            return self._forms_of(*inputs[1:])
        if op == "dynamic_update_slice":
            return self._forms_of(*inputs[:2])
        if op in _KEEPS_VALUES:
            return self._forms_of(*inputs)
        if op in ("neg", "abs"):
            return [x.then(-1) for x in self._forms_of(*inputs)] + self._forms_of(*inputs) * (
                op == "abs"
            )
        if op == "reduce_sum":
            count = math.prod(dims.for_one_example(inputs[0].shape[i]) for i in node.params["axes"])
            return [form.then(count) for form in self._forms_of(*inputs)]
        return self._arithmetic(node) if op in ("add", "sub", "mul", "div") else []

    def _arithmetic(self, node: Node) -> list[_Affine]:
        """The forms of `a op b`. Of two constants, the larger is followed, as it is the table."""
        op, sides = node.op, [self._forms_of(x) for x in node.inputs]
        if op == "sub":
            op, sides = "add", [sides[0], [form.then(-1) for form in sides[1]]]

        def priority(forms: Sequence[_Affine]) -> float:
            shapes = (x.source.shape for x in forms if isinstance(x.source, Value))
            return math.inf if _of_inputs(forms) else max(map(dims.static_size, shapes), default=0)

        main, other = sides if op == "div" else sorted(sides, key=priority, reverse=True)
        if not main or _of_inputs(other) or not (numbers := self._constants(other)):
            return _of_inputs(main + other) if op == "add" else []
        ends = dict.fromkeys([numbers[0], numbers[-1]])
        if op == "add":
            return [form.then(1, end) for form in main for end in ends]
        return [form.then(1 / end if op == "div" else end) for form in main for end in ends if end]


def _indices(node: Node) -> Iterator[tuple[Value, Dim]]:
    """Yield each operand that is an index, with the number of positions that it can address."""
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
