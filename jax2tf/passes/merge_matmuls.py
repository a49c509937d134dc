"""Merging the matmuls of one input with several constant matrices, such as Q, K and V."""

from collections import defaultdict

import numpy as np

from jax2tf.ir.arrays import interned
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target
from jax2tf.passes.fold import is_own_constant, joined_origin

_ACTIVATIONS = ("relu", "relu6", "gelu")


def merge_matmuls(graph: Graph, target: Target, *, in_region: bool = False) -> Graph:
    """matmul(x, a), matmul(x, b) -> split(matmul(x, concatenate(a, b))), with their biases.

    In place. The use counts have to be current.
    """
    follower = {node.inputs[0]: node for node in graph.nodes if node.inputs}
    siblings: defaultdict[tuple[Value, bool], list[list[Node]]] = defaultdict(list)
    for node in graph.nodes:
        for region in node.regions:
            merge_matmuls(region, target, in_region=True)
        if node.op != "matmul" or node.output.ndim != 2 or any(node.params.values()):
            continue
        weights = node.inputs[1]
        if not is_own_constant(weights) or not target.merging_pays(weights, in_region):
            continue
        chain = [node]
        bias = follower.get(node.output) if node.output.uses == 1 else None
        if bias and bias.op == "bias_add" and bias.inputs[1].const is not None:
            chain.append(bias)
        after = follower.get(chain[-1].output)
        # An activation is fused into the kernel, which saves more than merging would.
        if not (after and after.op in _ACTIVATIONS):
            siblings[node.inputs[0], len(chain) > 1].append(chain)
    replacements: dict[Node, list[Node]] = {}
    for chains in siblings.values():
        if len(chains) > 1:
            replacements |= {node: [] for chain in chains for node in chain}
            replacements[chains[0][0]] = _merged(chains)
    graph.nodes = [new for node in graph.nodes for new in replacements.get(node, [node])]
    return graph


def _merged(chains: list[list[Node]]) -> list[Node]:
    first, results = chains[0][0], [chain[-1].output for chain in chains]
    sizes = tuple(result.shape[1] for result in results)
    x, nodes = first.inputs[0], []
    for step in zip(*chains):
        joined = interned(np.concatenate([np.asarray(node.inputs[1].const) for node in step], -1))
        origin = joined_origin([node.inputs[1] for node in step])
        inputs = [x, Value(joined.shape, joined.dtype, const=joined, origin=origin)]
        x = Value((first.output.shape[0], sum(sizes)), first.output.dtype)
        nodes.append(Node(step[0].op, inputs, step[0].params, [x], source=first.source))
    split = Node("split", [x], {"sizes": sizes, "axis": 1}, results, source=first.source)
    return [*nodes, split]
