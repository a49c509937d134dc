"""A guard on the first layers' inputs, so that the layers after them may use fast kernels.

Fused activations and pooling kernels drop NaN, and quantised layers drop infinity too. So:

    y = head(relu(conv(x)))    becomes    y = head(relu(conv(x))) - alarm(x)

`alarm(x)` has a number for each row of `x`: NaN if the row holds a NaN, an infinity or a value so
large that a layer may overflow, and else 0. What follows `conv` is then taken to be finite. In a
float model, a guard is set only where it changes nothing but the outputs' rows that JAX spoils too.
"""

import math
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import ops, ranges
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Graph, Node, Range, Value, prune
from jax2tf.ir.pattern import scalar
from jax2tf.ir.target import Arithmetic, Target
from jax2tf.passes.rows import Place, Rows, Spread

_LAYERS = ("dot_general", "conv_general_dilated")
# Those for which a guard pays.
_FAST_IF_FINITE = ("max", "min", "clamp", "reduce_window_max")
# What a quantised layer's input is taken to stay below, so that its square is finite too.
_QUANTISED = Range(-(2.0**32), 2.0**32)
_MOST_STEPS = 64
Ranges = dict[Value, Range]


class _Guard(NamedTuple):
    value: Value
    axis: Place
    rows: Rows
    # The nodes that may take the value to be finite, since the alarm covers their results.
    users: set[Node]


def guard_inputs(graph: Graph, target: Target) -> Graph:
    """Sets the guards and the ranges that follow from them, in place."""
    found: Ranges = {}
    if target.arithmetic is Arithmetic.FLOAT:
        guards = _guards_that_pay(graph) if target.assume_finite else []
        for node in graph.nodes:
            _advance(found, node, _trusted(node, guards))
    else:
        guards = _guards_of_raw_inputs(graph) if target.arithmetic is Arithmetic.QUANTISED else []
        for node in (node for region in graph.regions() for node in region.nodes):
            _advance(found, node, dict.fromkeys(_layer_input(node), _QUANTISED))
    for value, known in found.items():
        value.range = known.within(value.range)
    return _with_alarms(graph, guards) if guards else graph


def _moderate(value: Value) -> Range:
    return Range(-ranges.moderate(value.dtype), ranges.moderate(value.dtype))


def _layer_input(node: Node) -> list[Value]:
    """The float operand of a product with weights, if the node is one."""
    live = [x for x in node.inputs if _depends_on_data(x)] if node.op in _LAYERS else []
    return live if len(live) == 1 and dtypes.is_float(live[0].dtype) else []


def _depends_on_data(value: Value) -> bool:
    """False for a constant, and for what follows from constants and sizes in a few steps."""
    pending = [value]
    for each in pending:
        if each.const is None:
            if not each.node or each.node.regions or len(pending) > _MOST_STEPS:
                return True
            pending += each.node.inputs
    return False


def _trusted(node: Node, guards: Collection[_Guard]) -> Ranges:
    return {guard.value: _moderate(guard.value) for guard in guards if node in guard.users}


def _advance(found: Ranges, node: Node, trusted: Ranges) -> None:
    """Adds the ranges of a node's results; `trusted` narrows those of its operands."""
    sources = ranges.sources(node)
    operands = [(found.get(x) or ranges.range_of(x)).within(trusted.get(x)) for x in sources]
    found |= {y: ranges.transfer(y, operands) for y in node.outputs}


def _guards_that_pay(graph: Graph) -> list[_Guard]:
    if not any(node.op in _FAST_IF_FINITE for node in graph.nodes):
        return []
    # A NaN that arises from finite inputs has to give JAX's answer, which a guard would not.
    if_finite = {x: _moderate(x) for x in graph.inputs if dtypes.is_float(x.dtype)}
    found: Ranges = {}
    guards: list[_Guard] = []
    tried: set[Value] = set()
    for index, node in enumerate(graph.nodes):
        for x in _layer_input(node):
            if x not in tried and not _is_moderate(x, found) and _is_moderate(x, if_finite):
                tried.add(x)
                guard = _guard(x, graph.nodes[index:])
                guards += [guard] * _spoils_only_its_rows(guard, graph)
        _advance(if_finite, node, {})
        _advance(found, node, _trusted(node, guards))
    fast = [n.output for n in graph.nodes if n.op in _FAST_IF_FINITE and not found[n.output].nan]
    return [guard for guard in guards if any(y in guard.rows.places for y in fast)]


def _is_moderate(value: Value, found: Ranges) -> bool:
    known = found.get(value) or ranges.range_of(value)
    return not known.nan and 0 < ranges.moderate(value.dtype) >= known.magnitude


def _guard(value: Value, nodes: Sequence[Node], *, exact: bool = True) -> _Guard:
    """Its rows lie along the first axis that `nodes[0]` keeps apart."""

    def stops(node: Node, places: Mapping[Value, Place]) -> bool:
        return exact and _may_clean(node, places)

    axis: Place = Spread.MIXED
    for candidate in reversed([i for i, size in enumerate(value.shape) if size != 1]):
        (trial := Rows(value, candidate, stops)).follow(nodes[:1])
        if any(isinstance(trial.places.get(y), int) for y in nodes[0].outputs):
            axis = candidate
    guard = _Guard(value, axis, Rows(value, axis, stops), {nodes[0]})
    places = guard.rows.places
    for node in nodes:
        places.pop(value, None)
        # Its other uses count only where they meet a layer's result, as a residual does.
        is_covered = value in _layer_input(node) or any(x in places for x in node.inputs)
        if node is nodes[0] or (value in node.inputs and is_covered):
            guard.users.add(node)
            places[value] = axis
        guard.rows.follow([node])
    places.pop(value, None)
    return guard


def _may_clean(node: Node, places: Mapping[Value, Place]) -> bool:
    """Whether the node tests for NaN or infinity, or picks elements whatever they hold."""
    if node.op in ("select", "if"):
        return node.inputs[0] not in places
    if node.op in ("gather", "dynamic_slice"):
        return any(x not in places and _depends_on_data(x) for x in node.inputs[1:])
    if node.op in ops.COMPARISONS:
        x, y = node.inputs
        return x is y or any(abs(scalar(side) or 0) == math.inf for side in (x, y))
    return node.op == "is_finite"


def _spoils_only_its_rows(guard: _Guard, graph: Graph) -> bool:
    places = guard.rows.places
    # A check, a print or a loop's condition would see numbers where JAX has NaN.
    watchers = (node for node in graph.walk() if node.effect or node.op == "while")
    if any(x in places for node in watchers for x in node.operands()):
        return False
    reached = [y for y in graph.outputs if y in places]
    return all(dtypes.is_float(y.dtype) and _row_axis(y, guard) != Spread.LOST for y in reached)


def _row_axis(value: Value, guard: _Guard) -> Place:
    place = guard.rows.places[value]
    is_joined = isinstance(place, int) and value.shape[place] != guard.rows.count
    return Spread.LOST if is_joined else place


def _guards_of_raw_inputs(graph: Graph) -> list[_Guard]:
    """For a quantised model: wherever a float input reaches its first layer."""
    raw = {x for x in graph.inputs if dtypes.is_float(x.dtype)}
    guards: dict[Value, _Guard] = {}
    for index, node in enumerate(graph.nodes):
        inner = [each for region in node.regions for each in region.walk()]
        has_layers = any(map(_layer_input, inner))
        met = [x for x in node.operands() if x in raw]
        for x in met if has_layers or _layer_input(node) else ():
            if x not in guards and not ranges.range_of(x).is_finite:
                guards[x] = _guard(x, graph.nodes[index:], exact=False)
        if met and not has_layers and node.op not in _LAYERS:
            raw.update(y for y in node.outputs if dtypes.is_float(y.dtype))
    return list(guards.values())


def _with_alarms(graph: Graph, guards: Collection[_Guard]) -> Graph:
    decisions, b = set(_decisions(graph)), Builder()

    def spoiled(value: Value) -> Value:
        result = value
        for guard in guards if dtypes.is_float(value.dtype) else ():
            if value in guard.rows.places:
                b.source = value.node.source if value.node else ""
                result = _spoil(b, result, _row_axis(value, guard), guard)
        return result

    # The builder adds to this list too.
    nodes = b.finish([], []).nodes
    for node in graph.nodes:
        if node in decisions:
            node.inputs = list(map(spoiled, node.inputs))
            for y in node.outputs:
                y.range = None
        nodes.append(node)
    return prune(b.finish(graph.inputs, list(map(spoiled, graph.outputs))))


def _decisions(graph: Graph) -> Iterator[Node]:
    """The nodes, such as an argmax, that turn floats into what becomes an output without NaN."""
    wanted = {y for y in graph.outputs if not dtypes.is_float(y.dtype)}
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(x for x in node.inputs if not dtypes.is_float(x.dtype))
            yield node


def _spoil(b: Builder, value: Value, place: Place, guard: _Guard) -> Value:
    """`value`, with NaN in the rows that set off the alarm."""
    x, axis = guard.value, guard.axis
    x = x if x.dtype in dtypes.FLOATS else b.convert(x, dtypes.FLOAT32)
    # The square overflows beyond a moderate value. A delegate that computes in float16 takes the
    # factor for 0, where a large factor would set off the alarm on every input.
    factor = math.sqrt(np.finfo(x.dtype).max) / ranges.moderate(x.dtype)
    squares = b.op("square", b.op("mul", x, b.constant(factor, x.dtype)))
    kept = [axis] if isinstance(place, int) and isinstance(axis, int) else []
    axes = tuple(other for other in range(x.ndim) if other not in kept)
    total = b.op("reduce_sum", squares, shape=tuple(x.shape[i] for i in kept), axes=axes)
    shape = [size if i == place else 1 for i, size in enumerate(value.shape)] if kept else []
    alarm = b.reshape(b.op("sub", total, total), shape)
    return b.op("sub", value, b.convert(alarm, value.dtype))
