"""Several steps of a short scan in each iteration, which reads and writes their rows at once."""

from jax2tf import dims
from jax2tf.ir.builder import Builder, Rewrites, types_of
from jax2tf.ir.graph import Node, Value
from jax2tf.passes.loops import steps_in_turn
from jax2tf.passes.merge_random import ON_KEYS

CHUNKS = Rewrites()
_FEWEST_STEPS, _MOST_STEPS, _FEWEST_ITERATIONS = 3, 32, 4
_MOST_NODES = 400
# Each of these becomes about a hundred ops.
_LONG = ON_KEYS | {"threefry2x32"}


@CHUNKS.on("scan")
def several_steps_at_once(b: Builder, scan: Node) -> list[Value] | None:
    (body,), carried, length = scan.regions, scan.params["num_carry"], scan.params["length"]
    stacks = scan.inputs[carried:] + scan.outputs[carried:]
    if not dims.is_static(length) or any(n.regions or n.op in _LONG for n in body.nodes):
        return None
    if scan.effect or not stacks or any(dims.may_be_empty(x.shape) for x in stacks):
        return None
    most = min(_MOST_STEPS, _MOST_NODES // (len(body.nodes) + 1), length // _FEWEST_ITERATIONS)
    count = next((n for n in range(most, _FEWEST_STEPS - 1, -1) if length % n == 0), None)
    # A body that splits its rows or joins its results may be one that this has made.
    splits = any(
        node.op == "split" and node.inputs[0] in body.inputs[carried:] for node in body.nodes
    )
    if count is None or splits or any(x.made_by("concatenate") for x in body.outputs[carried:]):
        return None

    def joined(row: Value) -> dims.Shape:
        return (count * row.shape[0], *row.shape[1:]) if row.shape else (count,)

    def parts(b: Builder, chunk: Value, row: Value) -> list[Value]:
        shape = row.shape or (1,)
        shape = shape if dims.is_static(shape[0]) else (1, *shape)
        found = b.add(
            "split", [chunk], [(shape, row.dtype)] * count, {"sizes": shape[:1] * count, "axis": 0}
        )
        return [b.reshape(x, row.shape) for x in found]

    def chunk_shape(row: Value) -> dims.Shape:
        return joined(row) if dims.is_static(*row.shape[:1]) else (count, *row.shape)

    def steps(b: Builder, values: list[Value]) -> list[Value]:
        rows = [parts(b, *pair) for pair in zip(values[carried:], body.inputs[carried:])]
        by_step = [[each[i] for each in rows] for i in range(count)]
        state, written = steps_in_turn(b, scan, values[:carried], by_step)
        for ys in written:
            pieces = [y if y.shape else b.reshape(y, (1,)) for y in ys]
            state.append(b.op("concatenate", *pieces, shape=joined(ys[0]), dimension=0))
        return state

    iterations = length // count
    taken = [(chunk_shape(row), row.dtype) for row in body.inputs[carried:]]
    types = types_of(body.inputs[:carried])
    results = b.add(
        "scan",
        scan.inputs[:carried]
        + [
            b.reshape(x, (iterations, *shape))
            for x, (shape, _) in zip(scan.inputs[carried:], taken)
        ],
        types + [((iterations, *joined(y)), y.dtype) for y in body.outputs[carried:]],
        scan.params | {"length": iterations},
        [b.region(types + taken, steps, loop=True)],
    )
    return [b.reshape(y, old.shape) for y, old in zip(results, scan.outputs)]
