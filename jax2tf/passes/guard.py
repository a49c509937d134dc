"""A guard on the first layers' inputs, so that the layers after them may use fast kernels.

Fused activations and pooling kernels drop NaN, and quantised layers drop infinity too. So:

    y = head(relu(conv(x)))    becomes    y = head(relu(conv(x))) - nan_if_bad(x)

`nan_if_bad(x)` has a number for each row of `x`: NaN if the row holds a NaN, an infinity or a value
so large that a layer may overflow, and else 0. What follows `conv` is then assumed finite. In a
float model, a guard is set only where it changes nothing but those rows of the outputs.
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
from jax2tf.passes.rows import NoAxis, RowAxis, RowTracker

_LAYERS = ("dot_general", "conv_general_dilated")
# Those for which a guard pays.
_FAST_IF_FINITE = ("max", "min", "clamp", "reduce_window_max")
# What a quantised layer's input is taken to stay below, so that its square is finite too.
_QUANTISED = Range(-(2.0**32), 2.0**32)
_MOST_STEPS = 64
Ranges = dict[Value, Range]


class _Guard(NamedTuple):
    value: Value
    axis: RowAxis
    rows: RowTracker
    # The nodes that may take the value to be finite, since the guard covers their results.
    users: set[Node]


def guard_inputs(graph: Graph, target: Target) -> Graph:
    """Add the guards, and give each value the range that follows from them, in place."""
    found: Ranges = {}
    if target.arithmetic is Arithmetic.FLOAT:
        fast = _FAST_IF_FINITE + _LAYERS * target.saturates if target.assume_finite else ()
        is_wanted = any(node.op in fast for node in graph.nodes)
        guards, found = (
            _useful_guards(graph, fast) if is_wanted else ([], _ranges_behind([], graph))
        )
    else:
        guards = _guards_of_raw_inputs(graph) if target.arithmetic is Arithmetic.QUANTISED else []
        for node in (node for region in graph.regions() for node in region.nodes):
            _add_ranges(found, node, dict.fromkeys(_layer_input(node), _QUANTISED))
    for value, known in found.items():
        value.range = known.within(value.range)
    return _add_guards(graph, guards) if guards else graph


def _moderate(value: Value) -> Range:
    return Range(-ranges.moderate(value.dtype), ranges.moderate(value.dtype))


def _layer_input(node: Node) -> list[Value]:
    """The float operand of a matmul or a convolution with weights, if the node is one."""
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


def _add_ranges(found: Ranges, node: Node, trusted: Ranges) -> None:
    """Add the ranges of a node's results; `trusted` narrows those of its operands."""
    sources = ranges.sources(node)
    operands = [(found.get(x) or ranges.range_of(x)).within(trusted.get(x)) for x in sources]
    found |= {y: ranges.transfer(y, operands) for y in node.outputs}


def _ranges_behind(guards: Collection[_Guard], graph: Graph) -> Ranges:
    found: Ranges = {}
    for node in graph.nodes:
        _add_ranges(found, node, _trusted(node, guards))
    return found


def _useful_guards(graph: Graph, fast_ops: Collection[str]) -> tuple[list[_Guard], Ranges]:
    """The guards that let one of these ops use a fast kernel, and the ranges behind them."""
    # A NaN that arises from finite inputs has to give JAX's answer, which a guard would not.
    # These ranges are computed only as far as the last candidate, which is usually the first layer.
    if_finite = {x: _moderate(x) for x in graph.inputs if dtypes.is_float(x.dtype)}
    reached = 0
    found: Ranges = {}
    guards: list[_Guard] = []
    tried: set[Value] = set()
    for index, node in enumerate(graph.nodes):
        for x in _layer_input(node):
            if x in tried or _is_moderate(x, found):
                continue
            tried.add(x)
            for earlier in graph.nodes[reached:index]:
                _add_ranges(if_finite, earlier, {})
            reached = index
            if _is_moderate(x, if_finite):
                guard = _guard(x, graph.nodes[index:])
                guards += [guard] if _affects_only_its_rows(guard, graph) else []
        _add_ranges(found, node, _trusted(node, guards))
    fast = [n.output for n in graph.nodes if n.op in fast_ops and not found[n.output].nan]
    useful = [guard for guard in guards if any(y in guard.rows.axes for y in fast)]
    return useful, found if len(useful) == len(guards) else _ranges_behind(useful, graph)


def is_bounded_on_moderate_inputs(value: Value, nodes: Sequence[Node]) -> bool:
    """Whether a result of these nodes can be infinite only if an input of the graph is huge."""
    operands = [value, *(x for node in nodes for x in node.inputs)]
    inputs = (x for x in operands if not x.node and x.const is None and x.depth == 0)
    found = {x: _moderate(x) for x in inputs if dtypes.is_float(x.dtype)}
    for node in nodes:
        _add_ranges(found, node, {})
        found |= {y: found[y].within(y.range) for y in node.outputs}
    return (found.get(value) or ranges.range_of(value)).is_bounded


def _is_moderate(value: Value, found: Ranges) -> bool:
    known = found.get(value) or ranges.range_of(value)
    return not known.nan and 0 < ranges.moderate(value.dtype) >= known.magnitude


def _guard(value: Value, nodes: Sequence[Node], *, exact: bool = True) -> _Guard:
    """A guard on an operand of `nodes[0]`, with rows along the first axis that this keeps."""

    def stops(node: Node, axes: Mapping[Value, RowAxis]) -> bool:
        return exact and _may_remove_nan(node, axes)

    axis: RowAxis = NoAxis.MIXED
    for candidate in reversed([i for i, size in enumerate(value.shape) if size != 1]):
        (trial := RowTracker(value, candidate, stops)).follow(nodes[:1])
        if any(isinstance(trial.axes.get(y), int) for y in nodes[0].outputs):
            axis = candidate
    guard = _Guard(value, axis, RowTracker(value, axis, stops), {nodes[0]})
    axes = guard.rows.axes
    for node in nodes:
        axes.pop(value, None)
        # Its other uses count only where they meet a layer's result, as a residual does.
        is_covered = value in _layer_input(node) or any(x in axes for x in node.inputs)
        if node is nodes[0] or (value in node.inputs and is_covered):
            guard.users.add(node)
            axes[value] = axis
        guard.rows.follow([node])
    axes.pop(value, None)
    return guard


def _may_remove_nan(node: Node, axes: Mapping[Value, RowAxis]) -> bool:
    """Whether the node tests for NaN or infinity, or picks elements whatever they hold."""
    if node.op in ("select", "if"):
        return node.inputs[0] not in axes
    if node.op in ("gather", "dynamic_slice"):
        return any(x not in axes and _depends_on_data(x) for x in node.inputs[1:])
    if node.op in ops.COMPARISONS:
        x, y = node.inputs
        return x is y or any(abs(scalar(side) or 0) == math.inf for side in (x, y))
    return node.op == "is_finite"


def _affects_only_its_rows(guard: _Guard, graph: Graph) -> bool:
    axes = guard.rows.axes
    # A check, a print or a loop's condition would see numbers where JAX has NaN.
    observers = (node for node in graph.walk() if node.effect or node.op == "while")
    if any(x in axes for node in observers for x in node.operands()):
        return False
    reached = [y for y in graph.outputs if y in axes]
    return all(dtypes.is_float(y.dtype) and _row_axis(y, guard) != NoAxis.LOST for y in reached)


def _row_axis(value: Value, guard: _Guard) -> RowAxis:
    row_axis = guard.rows.axes[value]
    is_joined = isinstance(row_axis, int) and value.shape[row_axis] != guard.rows.count
    return NoAxis.LOST if is_joined else row_axis


def _guards_of_raw_inputs(graph: Graph) -> list[_Guard]:
    """The guards of a quantised model: wherever a float input reaches its first layer."""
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


def _add_guards(graph: Graph, guards: Collection[_Guard]) -> Graph:
    to_integers, b = set(_to_integer_outputs(graph)), Builder()

    def guarded(value: Value) -> Value:
        result = value
        for guard in guards if dtypes.is_float(value.dtype) else ():
            if value in guard.rows.axes:
                b.source = value.node.source if value.node else ""
                result = _propagate_nan(b, result, _row_axis(value, guard), guard)
        return result

    for node in graph.nodes:
        if node in to_integers:
            node.inputs = list(map(guarded, node.inputs))
            for y in node.outputs:
                y.range = None
        b.nodes.append(node)
    return prune(b.finish(graph.inputs, list(map(guarded, graph.outputs))))


def _to_integer_outputs(graph: Graph) -> Iterator[Node]:
    """The nodes, such as an argmax, that turn floats into what becomes an output without NaN."""
    wanted = {y for y in graph.outputs if not dtypes.is_float(y.dtype)}
    for node in reversed(graph.nodes):
        if not wanted.isdisjoint(node.outputs):
            wanted.update(x for x in node.inputs if not dtypes.is_float(x.dtype))
            yield node


def _propagate_nan(b: Builder, value: Value, row_axis: RowAxis, guard: _Guard) -> Value:
    """value -> value - nan_if_bad(the guarded input)."""
    x, axis = guard.value, guard.axis
    x = x if x.dtype in dtypes.FLOATS else b.convert(x, dtypes.FLOAT32)
    # The square overflows beyond a moderate value. A delegate that computes in float16 takes the
    # factor for 0, where a large factor would give NaN for every input.
    factor = math.sqrt(np.finfo(x.dtype).max) / ranges.moderate(x.dtype)
    squares = b.op("square", b.op("mul", x, b.constant(factor, x.dtype)))
    kept = [axis] if isinstance(row_axis, int) and isinstance(axis, int) else []
    total = b.reduce("reduce_sum", squares, [i for i in range(x.ndim) if i not in kept])
    shape = [size if i == row_axis else 1 for i, size in enumerate(value.shape)] if kept else []
    nan_if_bad = b.reshape(b.op("sub", total, total), shape)
    return b.op("sub", value, b.convert(nan_if_bad, value.dtype))
