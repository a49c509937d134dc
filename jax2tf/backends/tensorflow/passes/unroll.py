"""Several steps of a short loop in each iteration.

TensorFlow's executor spends about as long on going round a loop as on ten small ops.
"""

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.builder import Builder, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import match, scalar

_FEWEST_STEPS, _MOST_STEPS = 3, 10
_MOST_NODES = 200
_FEWEST_ITERATIONS = 4


def unroll_short_loops(graph: Graph) -> None:
    """In place. The graph has to be legal, so that a body's length is its real one."""
    for node in graph.nodes:
        for region in node.regions:
            unroll_short_loops(region)
    graph.nodes = [
        new for node in graph.nodes for new in (_unrolled(node) if node.op == "while" else [node])
    ]


def _counter(loop: Node) -> tuple[int, Value] | None:
    """The place in the state of an int32 that goes up by one, and the limit that ends the loop."""
    condition, body = loop.regions
    found = match(("lt", "count", "limit"), condition.outputs[0])
    if not found or len(condition.nodes) != 1 or found["count"] not in condition.inputs:
        return None
    place, limit = condition.inputs.index(found["count"]), found["limit"]
    if limit in condition.inputs:  # `fori_loop` carries its limit in the state.
        carried = condition.inputs.index(limit)
        if body.outputs[carried] is not body.inputs[carried]:
            return None
        limit = loop.inputs[carried]
    counts = match(("add", "count", 1.0), body.outputs[place], {"count": body.inputs[place]})
    return (place, limit) if counts and limit.dtype == dtypes.INT32 else None


def _steps_at_once(size: int, length: int | None) -> int:
    """Preferably a divisor of the length, which leaves no steps over."""
    most = min(_MOST_STEPS, _MOST_NODES // size)
    if length is None:
        return most
    most = min(most, length // _FEWEST_ITERATIONS)
    return next((steps for steps in range(most, most // 2, -1) if length % steps == 0), most)


def _unrolled(node: Node) -> list[Node]:
    """A loop of several steps at a time, and then the original one for any steps left over."""
    b, body = Builder(), node.regions[1]
    if node.effect or any(inner.regions for inner in body.nodes) or not (found := _counter(node)):
        return [node]
    place, limit = found
    start, stop = scalar(node.inputs[place]), scalar(limit)
    length = None if start is None or stop is None else stop - start
    if (steps := _steps_at_once(len(body.nodes), length)) < _FEWEST_STEPS:
        return [node]

    def several(b: Builder, state: list[Value]) -> list[Value]:
        for _ in range(steps):
            state = b.inline(body, state)
        return state

    # Short of the limit by so much that every step of the last iteration is still within it.
    if length is None:  # The subtraction must not wrap around.
        floor = b.constant(np.iinfo(np.int32).min + steps - 1, np.int32)
        early = b.op("sub", b.op("maximum", limit, floor), b.constant(steps - 1, np.int32))
    else:
        early = b.constant(stop - (steps - 1), np.int32)
    types = types_of(node.outputs)
    regions = [
        b.region(types, lambda b, state: [b.op("lt", state[place], early)], loop=True),
        b.region(types, several, loop=True),
    ]
    if length and length % steps == 0:
        node.regions = tuple(regions)
    else:
        node.inputs = b.add("while", node.inputs, types, {}, regions)
    return [*b.finish([], []).nodes, node]
