"""Which nodes compute on codes with fixed scales."""

from collections.abc import Callable, Collection, Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.graph import Graph, Node, Value

# These round their results anew. The others move codes, or are part of the kernel before them.
ROUNDING = frozenset(
    "add sub mul matmul gelu hard_swish logistic tanh softmax mean concatenate".split()  # noqa: SIM905
)
# Exact results matter more there than speed, unless the hardware has no floats.
_ONLY_IF_NEEDED = ("softmax", "matmul")


def live_floats(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.const is None and dtypes.is_float(x.dtype)]


def sole_users(graph: Graph) -> dict[Value, Node]:
    return {x: node for node in graph.walk() for x in node.inputs if x.uses == 1}


def fused_results(node: Node, users: Mapping[Value, Node]) -> list[Value]:
    """Its result, and that after each bias and activation which its kernel takes in."""
    values = [node.output]
    while (user := users.get(values[-1])) and user.op in ("bias_add", "relu", "relu6"):
        values.append(user.output)
    return values


def on_codes(
    graph: Graph,
    layers: Mapping[Node, np.dtype],
    followers: Mapping[np.dtype, Collection[str]],
    allowed: Callable[[Node], bool],
    everywhere: np.dtype | None = None,
) -> dict[Node, np.dtype]:
    """The layers, and what lies between them. Norms, masks and softmax stay in floats.

    `everywhere` is for hardware without floats: all that has a kernel for these codes uses it.
    """
    nodes: dict[Node, np.dtype] = {}
    coded: dict[Value, np.dtype] = {}
    for node in graph.walk():
        kinds = [coded[x] for x in live_floats(node) if x in coded] + [everywhere]
        dtype = layers.get(node, kinds[0])
        if dtype is None or not live_floats(node) or not allowed(node):
            continue
        follows = node.op in followers[dtype] and _follows(node, coded, everywhere is not None)
        if node in layers or follows:
            nodes[node] = dtype
            coded.update(dict.fromkeys(node.outputs, dtype))
    if everywhere is not None:
        return nodes
    # Rounding on the way to a float op would gain nothing.
    wanted: set[Value] = set()
    for node in reversed(list(nodes)):
        if node in layers or not wanted.isdisjoint(node.outputs):
            wanted.update(node.inputs)
        elif node.op not in ("bias_add", "relu", "relu6") or node.inputs[0].node not in layers:
            del nodes[node]
    return nodes


def _follows(node: Node, coded: Collection[Value], everywhere: bool) -> bool:
    first, *others = node.inputs
    if node.op == "pad_edges":
        is_zero = others[0].const is not None and not any(others[0].const.tobytes())
        return is_zero and (everywhere or first in coded)
    if everywhere:
        constants = [x.const for x in node.inputs if x.const is not None]
        is_layer = node.op == "matmul" and constants
        return not is_layer and all(np.abs(x).max(initial=0) < 1e4 for x in constants)
    if node.op == "bias_add":
        return first in coded and others[0].const is not None
    # Over other axes than an image's, a mean is part of a norm.
    if node.op == "mean" and (first.ndim, tuple(node.params["axes"])) != (4, (1, 2)):
        return False
    # A residual connection, one side of which has been kept wide.
    if node.op == "add" and first.ndim == 4 and first.shape == others[0].shape:
        return len(live_floats(node)) == 2
    return node.op not in _ONLY_IF_NEEDED and all(x in coded for x in node.inputs)
