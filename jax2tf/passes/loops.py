"""Loops: removing dead state, lowering `scan` to `while`, and unrolling a scan over layers."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites, types_of
from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.ir.pattern import match
from jax2tf.passes.canonical import filled
from jax2tf.passes.fold import SMALL

STACKED_LAYERS = Rewrites()
_MOST_LAYERS = 128
_PREPARING_WEIGHTS = ("convert_element_type", "reshape", "transpose", "mul")


def _live_values(region: Graph, roots: Sequence[Value]) -> set[Value]:
    needed = set(roots)
    for node in reversed(region.nodes):
        if node.effect or not needed.isdisjoint(node.outputs):
            needed.update(node.operands())
    return needed


def drop_dead_state(graph: Graph) -> Graph:
    """Remove, in place, results of loops and branches that nothing depends on."""
    if not any(node.regions for node in graph.nodes):
        return graph
    _trim_region(graph)
    return prune(graph)


def _trim_region(graph: Graph) -> None:
    used = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not node.effect and used.isdisjoint(node.outputs):
            continue
        if node.op in ("scan", "while"):
            _trim_loop(node, used)
        elif node.op == "if":
            keep = [i for i, value in enumerate(node.outputs) if value in used]
            node.outputs = [node.outputs[i] for i in keep]
            for branch in node.regions:
                branch.outputs = [branch.outputs[i] for i in keep]
        for region in node.regions:
            _trim_region(region)
            used |= _live_values(region, region.outputs)
        used.update(node.inputs)


def _trim_loop(node: Node, used: set[Value]) -> None:
    *condition, body = node.regions
    carried = node.params.get("num_carry", len(node.inputs))
    results = {i for i, value in enumerate(node.outputs) if value in used}
    for region in condition:
        needed = _live_values(region, region.outputs)
        results |= {i for i, value in enumerate(region.inputs) if value in needed}
    while True:
        needed = _live_values(body, [body.outputs[i] for i in results])
        operands = {i for i, value in enumerate(body.inputs) if value in needed}
        if (state := {i for i in operands if i < carried}) <= results:
            break
        results |= state
    operands |= {i for i in results if i < carried}
    node.inputs = [node.inputs[i] for i in sorted(operands)]
    for region in node.regions:
        region.inputs = [region.inputs[i] for i in sorted(operands)]
    node.outputs = [node.outputs[i] for i in sorted(results)]
    body.outputs = [body.outputs[i] for i in sorted(results)]
    if node.op == "scan":
        node.params["num_carry"] = sum(i < carried for i in results)


def match_counter(loop: Node) -> tuple[int, Value] | None:
    """For a `while` that counts up by one to a limit: the counter's position, and the limit."""
    condition, body = loop.regions
    found = match(("lt", "count", "limit"), condition.outputs[0])
    if not found or found["count"] not in condition.inputs:
        return None
    position, limit = condition.inputs.index(found["count"]), found["limit"]
    if limit in condition.inputs:  # `fori_loop` carries its limit in the state.
        carried = condition.inputs.index(limit)
        if body.outputs[carried] is not body.inputs[carried]:
            return None
        limit = loop.inputs[carried]
    counts = match(("add", "count", 1.0), body.outputs[position], {"count": body.inputs[position]})
    return (position, limit) if counts else None


def lower_scan(b: Builder, node: Node) -> list[Value]:
    """scan(step, xs) -> while(i < n, write_row(ys, i, step(take(xs, i))))."""
    length, carried = node.params["length"], node.params["num_carry"]
    (body,) = node.regions
    state, sequences = node.inputs[:carried], node.inputs[carried:]
    buffers = [filled(b, stacked) for stacked in node.outputs[carried:]]
    if length == 0:
        return state + buffers
    steps, last = b.dim(length), b.dim(length - 1)

    def step(b: Builder, values: list[Value]) -> list[Value]:
        count, *rest = values
        index = b.op("sub", last, count) if node.params["reverse"] else count
        rows = [b.op("take", xs, index, shape=xs.shape[1:], axis=0) for xs in sequences]
        results = b.inline(body, rest[:carried] + rows)
        written = [
            b.op("write_row", ys, index, y, shape=ys.shape)
            for ys, y in zip(rest[carried:], results[carried:])
        ]
        return [b.op("add", count, b.constant(1, np.int32)), *results[:carried], *written]

    initial = [b.constant(0, dtypes.INT32), *state, *buffers]
    types = types_of(initial)
    regions = [
        b.region(types, lambda b, values: [b.op("lt", values[0], steps)], loop=True),
        b.region(types, step, loop=True),
    ]
    return b.add("while", initial, types, {}, regions)[1:]


def inline_steps(
    b: Builder, scan: Node, state: list[Value], rows: Sequence[Sequence[Value]]
) -> tuple[list[Value], list[tuple[Value, ...]]]:
    """Inline a scan's body on each step's rows. Returns the state, and each output's rows."""
    order, written = -1 if scan.params["reverse"] else 1, []
    for own in rows[::order]:
        results = b.inline(scan.regions[0], [*state, *own])
        state = results[: len(state)]
        written.append(results[len(state) :])
    return state, list(zip(*written[::order]))


def _is_weight(body: Graph, row: Value) -> bool:
    views = {row}
    for node in body.nodes:
        if node.op in ("dot_general", "conv_general_dilated") and not views.isdisjoint(node.inputs):
            return True
        if node.op in _PREPARING_WEIGHTS and not views.isdisjoint(node.inputs[:1]):
            views.add(node.output)
    return False


@STACKED_LAYERS.on("scan")
def unroll_stacked_layers(b: Builder, node: Node) -> list[Value] | None:
    """scan(layer, constant weights[n]) -> n copies of the layer.

    Each layer's weights become constants, which a runtime packs once and can hold quantised.
    """
    (body,), carried, length = node.regions, node.params["num_carry"], node.params["length"]
    stacks = node.inputs[carried:]
    constant = (row for row, x in zip(body.inputs[carried:], stacks) if x.const is not None)
    has_layers = any(dims.static_size(x.shape) >= SMALL and _is_weight(body, x) for x in constant)
    is_short = dims.is_static(length) and 0 < length <= _MOST_LAYERS
    return unrolled(b, node) if has_layers and is_short else None


def unrolled(b: Builder, node: Node) -> list[Value]:
    """The results of a scan of static length, from a copy of its body for each step."""
    carried, length = node.params["num_carry"], node.params["length"]
    state, stacks = node.inputs[:carried], node.inputs[carried:]

    def row(x: Value, i: int) -> Value:
        if x.const is not None:
            return b.constant(x.const[i], like=x)
        part = b.slice(x, (i, *[0] * (x.ndim - 1)), (1, *x.shape[1:]))
        return b.reshape(part, x.shape[1:])

    state, ys = inline_steps(b, node, state, [[row(x, i) for x in stacks] for i in range(length)])
    return state + [b.concatenate([b.reshape(y, (1, *y.shape)) for y in rows]) for rows in ys]
