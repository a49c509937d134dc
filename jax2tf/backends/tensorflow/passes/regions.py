"""Marking subgraphs of a legal graph for XLA, while convolutions keep their own kernels."""

import itertools

from jax2tf.ir.graph import Graph, Node, Value

_OWN_KERNEL = {"conv2d", "conv3d", "depthwise_conv2d", "conv2d_transpose", "max_pool", "avg_pool"}
# TensorFlow fuses these into the convolution that they follow.
_FUSED_TAIL = {"bias_add", "relu", "relu6"}
# Fewer ops than this do not repay the call.
_SHORTEST_REGION = 3


def compile_between_convolutions(graph: Graph) -> Graph:
    """a, b, conv, c, d -> compiled(a, b), conv, compiled(c, d)."""
    kept: set[Node] = set()
    for node in graph.nodes:
        inner = [node, *(n for region in node.regions for n in region.walk())]
        follows = node.op in _FUSED_TAIL and node.inputs[0].node in kept
        if follows or node.effect or any(n.op in _OWN_KERNEL for n in inner):
            kept.add(node)
    last_use: dict[Value, int] = dict.fromkeys(graph.outputs, len(graph.nodes))
    for position, node in reversed(list(enumerate(graph.nodes))):
        for value in node.operands():
            last_use.setdefault(value, position)
    nodes: list[Node] = []
    end = 0
    for own_kernels, group in itertools.groupby(graph.nodes, kept.__contains__):
        run = list(group)
        end += len(run)
        work = sum(_SHORTEST_REGION if n.regions else n.op != "reshape" for n in run)
        if own_kernels or work < _SHORTEST_REGION:
            nodes += run
        else:
            results = [v for node in run for v in node.outputs if last_use.get(v, -1) >= end]
            nodes.append(Node("compiled", [], {}, results, (Graph([], run, results),)))
    return Graph(graph.inputs, nodes, graph.outputs)
