"""Unrolling loops with short bodies, for runtimes that spend ten ops' time on each iteration.

A scan of static length also reads and writes the rows of its unrolled steps at once. Any other
counted loop is unrolled once it is legal, with a second loop for the steps that are left over.
"""

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites, rewrite, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import scalar
from jax2tf.passes.loops import drop_dead_state, inline_steps, match_counter
from jax2tf.passes.merge_random import ON_KEYS

_UNROLL_SCANS = Rewrites()
_FEWEST_STEPS, _FEWEST_ITERATIONS = 3, 4
# For an unrolled body.
_MOST_SCAN_STEPS, _MOST_SCAN_NODES = 32, 400
_MOST_WHILE_STEPS, _MOST_WHILE_NODES = 10, 200
# Each of these becomes about a hundred ops.
_RANDOM = ON_KEYS | {"threefry2x32"}


def _largest_divisor(length: int, least: int, most: int) -> int | None:
    return next((n for n in range(most, least - 1, -1) if length % n == 0), None)


def unroll_scans(graph: Graph) -> Graph:
    return drop_dead_state(rewrite(graph, _UNROLL_SCANS)) if graph.holds("scan") else graph


@_UNROLL_SCANS.on("scan")
def unroll_scan(b: Builder, scan: Node) -> list[Value] | None:
    """scan(step, xs[n]) -> scan(concatenate(k steps on split(chunk)), xs[n / k, k])."""
    (body,), carried, length = scan.regions, scan.params["num_carry"], scan.params["length"]
    rows, stacks = body.inputs[carried:], scan.inputs[carried:] + scan.outputs[carried:]
    if not dims.is_static(length) or any(n.regions or n.op in _RANDOM for n in body.nodes):
        return None
    if scan.effect or not stacks or any(dims.may_be_empty(x.shape) for x in stacks):
        return None
    most = min(_MOST_SCAN_STEPS, _MOST_SCAN_NODES // (len(body.nodes) + 1))
    count = _largest_divisor(length, _FEWEST_STEPS, min(most, length // _FEWEST_ITERATIONS))
    # A body that splits its rows or joins its results may be one that this has made.
    splits = any(node.op == "split" and node.inputs[0] in rows for node in body.nodes)
    if count is None or splits or any(x.made_by("concatenate") for x in body.outputs[carried:]):
        return None

    def joined(row: dims.Shape) -> dims.Shape:
        return (count * row[0], *row[1:]) if row else (count,)

    def part_shape(row: Value) -> dims.Shape:
        """The sizes of a split have to be static."""
        return row.shape if row.shape and dims.is_static(row.shape[0]) else (1, *row.shape)

    def steps(b: Builder, values: list[Value]) -> list[Value]:
        parts = [
            [b.reshape(x, row.shape) for x in b.split(chunk, part_shape(row)[:1] * count)]
            for chunk, row in zip(values[carried:], rows)
        ]
        by_step = [[each[i] for each in parts] for i in range(count)]
        state, written = inline_steps(b, scan, values[:carried], by_step)
        return state + [
            b.concatenate([b.reshape(y, y.shape or (1,)) for y in ys]) for ys in written
        ]

    iterations, state = length // count, types_of(body.inputs[:carried])
    chunks = [(joined(part_shape(row)), row.dtype) for row in rows]
    inputs = [b.reshape(x, (iterations, *chunk)) for x, (chunk, _) in zip(stacks, chunks)]
    results = b.add(
        "scan",
        scan.inputs[:carried] + inputs,
        state + [((iterations, *joined(y.shape)), y.dtype) for y in body.outputs[carried:]],
        scan.params | {"length": iterations},
        [b.region(state + chunks, steps, loop=True)],
    )
    return [b.reshape(y, old.shape) for y, old in zip(results, scan.outputs)]


def unroll_short_loops(graph: Graph) -> None:
    """while(i < n, step) -> while(i < n - k + 1, k steps), then while(i < n, step). In place.

    The graph has to be legal, so that a body's length is its real one.
    """
    for region in reversed(graph.regions()):
        region.nodes = [new for node in region.nodes for new in _unroll_while(node)]


def _unroll_while(node: Node) -> list[Node]:
    if node.op != "while" or node.effect or not (counter := match_counter(node)):
        return [node]
    (condition, body), (position, limit) = node.regions, counter
    if len(condition.nodes) != 1 or limit.dtype != dtypes.INT32 or len(body.regions()) > 1:
        return [node]
    start, stop = scalar(node.inputs[position]), scalar(limit)
    length = None if start is None or stop is None else int(stop - start)
    count = min(_MOST_WHILE_STEPS, _MOST_WHILE_NODES // len(body.nodes))
    if length is not None:
        count = min(count, length // _FEWEST_ITERATIONS)
        count = _largest_divisor(length, count // 2 + 1, count) or count
    if count < _FEWEST_STEPS:
        return [node]

    def steps(b: Builder, state: list[Value]) -> list[Value]:
        for _ in range(count):
            state = b.inline(body, state)
        return state

    # Short of the limit by so much that every step of the last iteration is still within it.
    b, types = Builder(), types_of(node.outputs)
    if length is None or stop is None:  # The subtraction must not wrap around.
        floor = b.constant(np.iinfo(np.int32).min + count - 1, np.int32)
        early = b.op("sub", b.op("maximum", limit, floor), b.constant(count - 1, np.int32))
    else:
        early = b.constant(stop - (count - 1), np.int32)
    regions = [
        b.region(types, lambda b, state: [b.op("lt", state[position], early)], loop=True),
        b.region(types, steps, loop=True),
    ]
    if length and length % count == 0:
        node.regions = tuple(regions)
    else:
        node.inputs = b.add("while", node.inputs, types, {}, regions)
    return [*b.nodes, node]
