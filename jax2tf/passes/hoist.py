"""Work that a scan need not do at every step: projecting its inputs, and stacking outputs."""

import functools
import math

from jax2tf import dims
from jax2tf.ir.builder import Builder, Rewrites, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import match
from jax2tf.ir.target import Target

SINK_FENCES = Rewrites()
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


def hoisting(target: Target) -> Rewrites:
    """The rewrite that hoists projections, unless the target compiles and has no fence.

    Without a fence, XLA fuses the read of a row into each user, and stops vectorising.
    """
    rewrites, fenced = Rewrites(), target.has("fence")
    if fenced or not target.compiled:
        rewrites.on("scan")(functools.partial(_hoist_projections, fenced))
    return rewrites


def _hoist_projections(fenced: bool, b: Builder, node: Node) -> list[Value] | None:
    """scan(f(dot(row, w)), xs) -> scan(f(row), dot(xs, w))."""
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

    def step(b: Builder, values: list[Value]) -> list[Value]:
        own, projected = values[: len(body.inputs)], values[len(body.inputs) :]
        return b.inline(rest, own + [b.op("fence", x) if fenced else x for x in projected])

    region = b.region(types_of(rest.inputs), step, loop=True)
    return b.add("scan", node.inputs + stacked, types_of(node.outputs), node.params, [region])


@SINK_FENCES.on("add")
def sink_fence(b: Builder, node: Node) -> Value | None:
    """fence(row) + y -> fence(row + y), so that each step writes one array and not two."""
    found = match(("add", ("fence", "row"), "other"), node.output)
    if not found or found["row"].shape != node.output.shape:
        return None
    return b.op("fence", b.op("add", found["row"], found["other"]))


@LAST_STEP.on("slice")
def read_final_state(b: Builder, node: Node) -> Value | None:
    """scan(...).stacked[-1] -> scan(...).state, where the step outputs its new state."""
    stacked = node.inputs[0]
    if not (scan := stacked.made_by("scan")):
        return None
    (body,), carried = scan.regions, scan.params["num_carry"]
    row = body.outputs[scan.outputs.index(stacked)]
    last = 0 if scan.params["reverse"] else stacked.shape[0] - 1
    if stacked in scan.outputs[:carried] or row not in body.outputs[:carried]:
        return None
    if node.output.shape != (1, *stacked.shape[1:]) or node.params["start_indices"][0] != last:
        return None
    return b.reshape(scan.outputs[body.outputs.index(row)], node.output.shape)
