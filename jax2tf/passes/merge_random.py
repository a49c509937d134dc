"""Merging small, independent random draws into one run of the generator.

A run is about 120 ops however few numbers it gives. In a loop, the split of the key is moved one
step ahead, so that it can join the draws from the split before it.
"""

import math
from collections import defaultdict

from jax2tf import dims, dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, rewrite, types_of
from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.ir.target import Target
from jax2tf.passes.legalise import legalise
from jax2tf.passes.loops import drop_dead_state
from jax2tf.passes.simplify import CLEANUP

_DRAW_EARLY = Rewrites()
REARRANGING = frozenset(
    {"reshape", "broadcast", "transpose", "slice", "concatenate", "split", "stack", "unstack"}
)
ON_KEYS = frozenset({"random_bits", "random_split", "random_fold_in", "raw_bits"})
# In elements. From here on, the generator's time goes on arithmetic and not on starting ops.
_LARGEST_DRAW = 1024
# They cannot fail, so a step that never comes may run them.
_SPECULABLE = ops.ELEMENTWISE | REARRANGING


def merge_random_draws(graph: Graph, target: Target) -> Graph:
    """threefry(a), threefry(b) -> split(threefry(concatenate(a, b)))."""
    if sum(node.op in ON_KEYS for node in graph.walk()) >= 2:
        graph = rewrite(legalise(graph, target, CLEANUP, only=ON_KEYS), _DRAW_EARLY)
        for region in graph.regions():
            _merge_in_region(region)
        graph = rewrite(graph, CLEANUP)
    return prune(drop_dead_state(graph))


def _is_draw(node: Node) -> bool:
    return node.op == "threefry2x32" and 0 < dims.static_size(node.output.shape) <= _LARGEST_DRAW


def _stages(region: Graph) -> dict[Node, int]:
    """For each node, how many draws have to run in turn before it. Effects keep their order."""
    ready: defaultdict[Value, int] = defaultdict(int)
    stages, last_effect = {}, 0
    for node in region.nodes:
        stage = max((ready[x] for x in node.operands()), default=0)
        if node.effect:
            stage = last_effect = max(stage, last_effect)
        stages[node] = stage
        ready.update(dict.fromkeys(node.outputs, stage + _is_draw(node)))
    return stages


def _count_runs(region: Graph) -> int:
    return len({stage for node, stage in _stages(region).items() if _is_draw(node)})


def _merge_in_region(region: Graph) -> None:
    if sum(map(_is_draw, region.nodes)) == _count_runs(region):
        return
    by_stage: defaultdict[int, list[Node]] = defaultdict(list)
    for node, stage in _stages(region).items():
        by_stage[stage].append(node)
    region.nodes = []
    for _, nodes in sorted(by_stage.items()):
        draws = list(filter(_is_draw, nodes))
        region.nodes += [node for node in nodes if not _is_draw(node)]
        region.nodes += _merged(draws) if len(draws) > 1 else draws


def _merged(draws: list[Node]) -> list[Node]:
    b, sizes = Builder(), tuple(math.prod(draw.output.shape) for draw in draws)
    b.source, whole = draws[0].source, (sum(sizes),)

    def joined(index: int) -> Value:
        parts = (b.broadcast(draw.inputs[index], draw.output.shape) for draw in draws)
        return b.concatenate([b.reshape(x, (size,)) for x, size in zip(parts, sizes)])

    words = b.add("threefry2x32", list(map(joined, range(4))), [(whole, dtypes.UINT32)] * 2, {})
    for index, word in enumerate(words):
        for part, draw in zip(b.split(word, sizes), draws):
            b.nodes.append(Node("reshape", [part], {}, [draw.outputs[index]], source=draw.source))
    return b.nodes


def _first_draws(body: Graph) -> Graph:
    """The subgraph of the draws that need only the integers of a loop's state."""
    waiting = {x for x in body.inputs if not dtypes.is_integer(x.dtype)}
    early = Graph(body.inputs, [], [])
    for node in body.nodes:
        is_early = waiting.isdisjoint(node.inputs) and (node.op in _SPECULABLE or _is_draw(node))
        if is_early:
            early.nodes.append(node)
            early.outputs += node.outputs if _is_draw(node) else []
        if not is_early or _is_draw(node):
            waiting.update(node.outputs)
    return early


@_DRAW_EARLY.on("while")
def draw_one_step_ahead(b: Builder, loop: Node) -> list[Value] | None:
    """while(step(draw(key))) -> while(draw(step(words))), with the first draw before the loop."""
    (condition, body), count = loop.regions, len(loop.inputs)
    if _count_runs(body) < 2 or not (early := _first_draws(body)).outputs:
        return None
    moved = {word.node for word in early.outputs}
    rest = Graph(
        body.inputs + early.outputs, [n for n in body.nodes if n not in moved], body.outputs
    )
    types = types_of(rest.inputs)

    def step(b: Builder, values: list[Value]) -> list[Value]:
        state = b.inline(rest, values)
        return state + b.inline(early, state)

    if _count_runs(Builder().region(types, step)) >= _count_runs(body):
        return None
    regions = [
        b.region(types, lambda b, values: b.inline(condition, values[:count]), loop=True),
        b.region(types, step, loop=True),
    ]
    return b.add("while", loop.inputs + b.inline(early, loop.inputs), types, {}, regions)[:count]
