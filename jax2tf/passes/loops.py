"""Loops: dropping the state that they do not need, and turning `scan` into `while`."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.canonical import filled


def _needed(region: Graph, roots: Sequence[Value]) -> set[Value]:
    needed = set(roots)
    for node in reversed(region.nodes):
        if node.effect or not needed.isdisjoint(node.outputs):
            needed.update(node.inputs, *(inner.operands() for inner in node.regions))
    return needed


def drop_dead_state(graph: Graph) -> None:
    """Remove, in place, results of loops and branches that nothing depends on."""
    used = set(graph.outputs)
    for node in reversed(graph.nodes):
        if not node.effect and used.isdisjoint(node.outputs):
            continue
        if node.op in ("scan", "while"):
            _trim_loop(node, used)
        elif node.op == "if":
            keep = [i for i, value in enumerate(node.outputs) if value in used]
            for holder in (node, *node.regions):
                holder.outputs = [holder.outputs[i] for i in keep]  # type: ignore[attr-defined]
        for region in node.regions:
            drop_dead_state(region)
            used |= _needed(region, region.outputs)
        used.update(node.inputs)


def _trim_loop(node: Node, used: set[Value]) -> None:
    *condition, body = node.regions
    carried = node.params.get("num_carry", len(node.inputs))
    results = {i for i, value in enumerate(node.outputs) if value in used}
    for region in condition:
        needed = _needed(region, region.outputs)
        results |= {i for i, value in enumerate(region.inputs) if value in needed}
    while True:
        needed = _needed(body, [body.outputs[i] for i in results])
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


def scan_as_while(b: Builder, node: Node) -> list[Value]:
    """Each step reads its row of the inputs, and writes its row of the outputs in place."""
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
    types = [(value.shape, value.dtype) for value in initial]
    regions = [
        b.region(types, lambda b, values: [b.op("lt", values[0], steps)], loop=True),
        b.region(types, step, loop=True),
    ]
    return b.add("while", initial, types, {}, regions)[1:]
