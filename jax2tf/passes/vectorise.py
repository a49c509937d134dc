"""Computing before a scan, for all its steps at once, what does not depend on its state.

A runtime that interprets a graph spends its time on starting small ops: drawing each step's noise,
or its gates. A key or a counter in the state is first run through a loop of its own.
"""

import math
from collections.abc import Collection, Sequence

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import match
from jax2tf.passes.merge_random import ON_KEYS, REARRANGING

VECTORISE_SCANS = Rewrites()
# In elements for one example: of one step's value, beyond which its op is worth starting; and of
# all steps', which are held at once.
_LARGEST_STEP, _LARGEST_STACK = 2**14, 2**20
_FEWEST_STEPS = 4
_OPS_IN_RANDOM = 100
# Reading a step's row is an op too.
_FEWEST_SAVED = 3


def _can_stack(node: Node, length: int) -> bool:
    sizes = [dims.for_one_example(math.prod(x.shape)) for x in node.outputs]
    if node.effect or max(sizes, default=0) > min(_LARGEST_STEP, _LARGEST_STACK / length):
        return False
    if node.op in ON_KEYS:  # Other generators draw otherwise for many keys than for each.
        return "threefry" in str(getattr(node.params.get("impl"), "name", ""))
    if node.op == "bitcast_convert_type":
        return node.inputs[0].shape == node.output.shape
    if node.op == "dot_general":
        return not node.params["dimension_numbers"][0][0]
    return node.op in ops.ELEMENTWISE or node.op in ops.REDUCTIONS or node.op in REARRANGING


def _vectorised(b: Builder, node: Node, stacks: dict[Value, Value], length: Dim) -> list[Value]:
    """Add the node with a leading axis of steps. `stacks` holds the operands that have one."""
    rank = node.output.ndim

    def operand(x: Value) -> Value:
        is_aligned = node.op in ops.ELEMENTWISE or node.op == "broadcast"
        if x in stacks and is_aligned and not x.shape:
            return b.reshape(stacks[x], (length, *[1] * rank))
        if x in stacks:
            return stacks[x]
        if is_aligned:
            return b.reshape(x, (1, *x.shape)) if x.shape else x
        return b.broadcast(b.reshape(x, (1, *x.shape)), (length, *x.shape))

    params = dict(node.params)
    if node.op == "dot_general":
        _, batch = params["dimension_numbers"]
        params["dimension_numbers"] = ((), ()), tuple((0, *(a + 1 for a in axes)) for axes in batch)
    elif node.op not in ops.ELEMENTWISE and node.op not in ON_KEYS:
        firsts = {"start_indices": 0, "limit_indices": length, "strides": 1}
        params |= {key: (first, *params[key]) for key, first in firsts.items() if key in params}
        params |= {key: params[key] + 1 for key in ("axis", "dimension") if key in params}
        if "axes" in params:
            params["axes"] = tuple(axis + 1 for axis in params["axes"])
        if "permutation" in params:
            params["permutation"] = (0, *(axis + 1 for axis in params["permutation"]))
    results = [((length, *y.shape), y.dtype) for y in node.outputs]
    primitive = node.primitive if node.op in ops.ELEMENTWISE else None
    return b.add(node.op, list(map(operand, node.inputs)), results, params, primitive=primitive)


def _computable_from(body: Graph, rows: Collection[Value], length: int) -> list[Node]:
    """The body's nodes that depend only on `rows` and on values from outside the loop."""
    own = {*body.inputs, *(y for node in body.nodes for y in node.outputs)}
    known, found = set(rows), []
    for node in body.nodes:
        varying = [x for x in node.inputs if x in own]
        if varying and known.issuperset(varying) and _can_stack(node, length):
            known.update(node.outputs)
            found.append(node)
    return found


def _keys_and_counters(body: Graph, carried: int, length: int) -> list[int]:
    """The positions of the integers in the state that depend on nothing else in it."""
    positions = []
    for position, (old, new) in enumerate(zip(body.inputs[:carried], body.outputs)):
        if dtypes.is_integer(old.dtype) and old is not new:
            made = (y for node in _computable_from(body, [old], length) for y in node.outputs)
            if new in made:
                positions.append(position)
    return positions


def _state_at_each_step(b: Builder, scan: Node, position: int) -> Value:
    (body,), length, first = scan.regions, scan.params["length"], scan.inputs[position]
    old, new = body.inputs[position], body.outputs[position]
    if old.dtype == dtypes.INT32 and not old.shape and match(("add", "n", 1.0), new, {"n": old}):
        steps = b.constant(range(length)[:: -1 if scan.params["reverse"] else 1], old.dtype)
        return b.op("add", steps, first)
    alone = Graph([old], _computable_from(body, [old], length), [new, old])
    region = b.region([(old.shape, old.dtype)], lambda b, xs: b.inline(alone, xs), loop=True)
    results = [(old.shape, old.dtype), ((length, *old.shape), old.dtype)]
    return b.add("scan", [first], results, scan.params | {"num_carry": 1}, [region])[1]


def _op_count(nodes: Sequence[Node]) -> int:
    return sum(_OPS_IN_RANDOM if node.op in ON_KEYS else node.op != "reshape" for node in nodes)


@VECTORISE_SCANS.on("scan")
def vectorise_scan(b: Builder, scan: Node) -> list[Value] | None:
    """scan(step(state, f(row)), xs) -> scan(step(state, row), vmap(f)(xs))."""
    (body,), carried, length = scan.regions, scan.params["num_carry"], scan.params["length"]
    if not dims.is_static(length) or length < _FEWEST_STEPS:
        return None
    positions = _keys_and_counters(body, carried, length)
    rows = dict(zip(body.inputs[carried:], scan.inputs[carried:]))
    early = _computable_from(
        body, [*rows, *(body.inputs[position] for position in positions)], length
    )
    kept = [position for position in range(len(body.outputs)) if position not in positions]
    rest = Graph(
        [], [node for node in body.nodes if node not in early], [body.outputs[i] for i in kept]
    )
    made = [
        *body.inputs[carried:],
        *(body.inputs[i] for i in positions),
        *(y for n in early for y in n.outputs),
    ]
    read = set(rest.operands())
    passed = [x for x in made if x in read]
    chains = [n for i in positions for n in _computable_from(body, [body.inputs[i]], length)]
    again = _op_count([node for node in chains if node.op == "random_split"][: len(positions)])
    if len(rest.nodes) == 0 or _op_count(early) - again - len(passed) + len(rows) < _FEWEST_SAVED:
        return None

    stacks = rows | {
        body.inputs[position]: _state_at_each_step(b, scan, position) for position in positions
    }
    for node in early:
        b.source = node.source
        stacks.update(zip(node.outputs, _vectorised(b, node, stacks, length)))
    b.source = scan.source
    state = [position for position in kept if position < carried]
    rest.inputs = [body.inputs[position] for position in state] + passed
    types = types_of(rest.inputs)
    results = b.add(
        "scan",
        [scan.inputs[position] for position in state] + [stacks[x] for x in passed],
        [(scan.outputs[position].shape, scan.outputs[position].dtype) for position in kept],
        scan.params | {"num_carry": len(state)},
        [b.region(types, lambda b, xs: b.inline(rest, xs), loop=True)],
    )
    outputs = dict(zip(kept, results))
    last = b.constant(0 if scan.params["reverse"] else length - 1, dtypes.INT32)
    for position in positions:
        new = body.outputs[position]
        outputs[position] = b.op("take", stacks[new], last, shape=new.shape, axis=0)
    return [outputs[position] for position in range(len(scan.outputs))]
