"""Work that a scan need not do at every step."""

import math

from jax2tf import dims
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Graph, Node, Value

HOIST = Rewrites()
FENCE = Rewrites()
LAST_STEP = Rewrites()
# How much larger than its input a projection may be: all of its steps are then held at once.
_MOST_GROWTH = 32


def _is_projection(node: Node, rows: dict[Value, Value], depth: int) -> bool:
    if node.op != "dot_general" or node.inputs[0] not in rows or node.inputs[1].depth > depth:
        return False
    (row, weights), ((summed, _), (batch, _)) = node.inputs, node.params["dimension_numbers"]
    width = math.prod(row.shape[axis] for axis in summed)
    if batch or not dims.is_static(width, *weights.shape):
        return False
    return bool(math.prod(weights.shape) <= _MOST_GROWTH * width * max(width, _MOST_GROWTH))


@HOIST.on("scan")
def project_before_the_loop(b: Builder, node: Node) -> list[Value] | None:
    (body,), carried = node.regions, node.params["num_carry"]
    rows = dict(zip(body.inputs[carried:], node.inputs[carried:]))
    projections = [inner for inner in body.nodes if _is_projection(inner, rows, b.depth)]
    if not projections:
        return None
    stacked = []
    for inner in projections:
        (summed, weight_axes), batch = inner.params["dimension_numbers"]
        numbers = (tuple(axis + 1 for axis in summed), weight_axes), batch
        stacked += b.add(
            "dot_general",
            [rows[inner.inputs[0]], inner.inputs[1]],
            [((node.params["length"], *inner.output.shape), inner.output.dtype)],
            {**inner.params, "dimension_numbers": numbers},
        )
    rest = Graph(
        body.inputs + [inner.output for inner in projections],
        [inner for inner in body.nodes if inner not in projections],
        body.outputs,
    )
    types = [(value.shape, value.dtype) for value in rest.inputs]
    region = b.region(types, lambda inner, values: inner.inline(rest, values), loop=True)
    results = [(value.shape, value.dtype) for value in node.outputs]
    return b.add("scan", node.inputs + stacked, results, node.params, [region])


@FENCE.on("add")
def sum_of_row_and_product(b: Builder, node: Node) -> Value | None:
    """XLA would fuse the read of a projected row into each user of this, and stop vectorising."""
    terms = [x.node.inputs[0] if x.node and x.node.op == "bias_add" else x for x in node.inputs]
    if not b.depth or not any(x.made_by("matmul") for x in terms):
        return None
    if not any(x.node is None and x.depth == b.depth for x in map(_unsplit, terms)):
        return None
    return b.op("fenced_add", *node.inputs)


def _unsplit(value: Value) -> Value:
    view = value.made_by("reshape", "split")
    return view.inputs[0] if view else value


@LAST_STEP.on("slice")
def only_the_last_step(b: Builder, node: Node) -> Value | None:
    """The last of a scan's stacked outputs, where that is also its final state."""
    stacked = node.inputs[0]
    if not (scan := stacked.made_by("scan")):
        return None
    (body,), carried, place = scan.regions, scan.params["num_carry"], scan.outputs.index(stacked)
    last = 0 if scan.params["reverse"] else stacked.shape[0] - 1
    if place < carried or body.outputs[place] not in body.outputs[:carried]:
        return None
    if node.output.shape != (1, *stacked.shape[1:]) or node.params["start_indices"][0] != last:
        return None
    return b.reshape(scan.outputs[body.outputs.index(body.outputs[place])], node.output.shape)
