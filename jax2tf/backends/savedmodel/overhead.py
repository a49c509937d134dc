"""Telling when a plain graph spends its time on starting ops, which a compiler would spare."""

import math
from collections.abc import Iterator

from jax2tf import dims
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node
from jax2tf.ir.pattern import match, scalar

# In nanoseconds on one core: starting an op, an element of its result, and a multiply-add.
_START, _ELEMENT, _MULTIPLY_ADD = 1000, 0.4, 0.1
_STEPS_IF_UNKNOWN = 20
_FEWEST_OPS, _LEAST_GAIN = 2000, 3


def _trip_count(loop: Node) -> float:
    found = match(("lt", "count", "limit"), loop.regions[0].outputs[0])
    limit = scalar(found["limit"]) if found and found["limit"].dtype.kind == "i" else None
    return _STEPS_IF_UNKNOWN if limit is None else max(limit, 0)


def _cost(graph: Graph) -> tuple[float, float]:
    """The ops that are started, and the nanoseconds of their arithmetic, for one example."""
    count = work = 0.0
    for node in graph.nodes:
        times = _trip_count(node) if node.op == "while" else 1 / max(len(node.regions), 1)
        for inner_count, inner_work in map(_cost, node.regions):
            count, work = count + times * inner_count, work + times * inner_work
        size = sum(dims.for_one_example(math.prod(y.shape)) for y in node.outputs)
        if node.op in ops.LINEAR_OPS:
            shape = node.inputs[1].shape
            summed = (
                shape[-1 if node.params["transpose_b"] else -2]
                if node.op == "matmul"
                else math.prod(shape[:-1])
            )
            work += _MULTIPLY_ADD * size * dims.for_one_example(summed)
        in_place = node.op in ("reshape", "set_rows") or node.regions
        count, work = count + 1, work + (0 if in_place else _ELEMENT * size)
    return count, work


def advice(name: str, graph: Graph) -> Iterator[str]:
    """A warning, if XLA would likely run the graph several times faster."""
    count, work = _cost(graph)
    if count >= _FEWEST_OPS and count * _START > _LEAST_GAIN * work:
        yield (
            f"{name} runs about {float(f'{count:.1g}'):,.0f} small ops a call, and would likely be "
            'several times faster with jit_compile=True; jit_compile="auto" times both'
        )
