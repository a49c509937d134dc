"""Static quantisation: which nodes compute on integers, and the ranges of their values."""

from collections.abc import Callable, Collection, Iterable, Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.quantise.calibrate import Histogram
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import INT8, INT16

# These round their results anew. The others move values, or are fused into the kernel before them.
REQUANTISING = frozenset(
    "add sub mul matmul gelu hard_swish logistic tanh softmax mean concatenate".split()  # noqa: SIM905
)
# Once channels are equalised, any of them may be the next to pass what the examples showed.
_MARGIN_IF_RESCALED = 1.6


def _float_operands(node: Node) -> list[Value]:
    return [x for x in node.inputs if x.const is None and dtypes.is_float(x.dtype)]


class IntegerNodes:
    """Chooses the nodes between integer layers that compute on integers too."""

    def __init__(self, graphs: Iterable[Graph], policy: Policy) -> None:
        self._graphs, self._policy = list(map(prune, graphs)), policy
        nodes = (node for graph in self._graphs for node in graph.walk())
        self._sole_users = {x: node for node in nodes for x in node.inputs if x.uses == 1}
        self.ranges: dict[Value, dict[np.dtype, tuple[float, float]]] = {}

    def fused_results(self, node: Node) -> list[Value]:
        """A node's result, and that after each bias and activation which its kernel takes in."""
        values = [node.output]
        while (user := self._sole_users.get(values[-1])) and user.op in self._policy.fused_ops:
            values.append(user.output)
        return values

    def values_around(self, node: Node) -> list[Value]:
        """The values that need a range for this node to compute on integers."""
        return [*_float_operands(node), *node.outputs, *self.fused_results(node)]

    def has_ranges(self, node: Node) -> bool:
        return all(x in self.ranges for x in self.values_around(node))

    def set_range(self, x: Value, histogram: Histogram, *, is_port: bool) -> None:
        """Give a value the range that covers this histogram, and any range that it has."""
        margin = _MARGIN_IF_RESCALED if x.ndim == 2 and x.made_by("mul") else 1
        for dtype in (INT8, INT16) if histogram.is_quantisable else ():
            # One pixel matters little, and one token or one logit may decide all.
            low, high = histogram.range(256**dtype.itemsize, may_clip=x.ndim == 4 and not is_port)
            self.widen(x, {dtype: (margin * low, margin * high)})

    def widen(self, x: Value, spans: Mapping[np.dtype, tuple[float, float]]) -> None:
        own = self.ranges.setdefault(x, {})
        for dtype, (low, high) in spans.items():
            before = own.get(dtype, (0.0, 0.0))
            own[dtype] = min(low, before[0]), max(high, before[1])

    def select(
        self, layers: Mapping[Node, np.dtype], allowed: Callable[[Node], bool]
    ) -> dict[Node, np.dtype]:
        """These layers and what lies between them, with the dtype in which each computes."""
        nodes: dict[Node, np.dtype] = {}
        quantised: dict[Value, np.dtype] = {}
        for node in (node for graph in self._graphs for node in graph.walk()):
            operands = _float_operands(node)
            inherited = next((quantised[x] for x in operands if x in quantised), None)
            if (dtype := layers.get(node, inherited)) is None or not operands or not allowed(node):
                continue
            has_kernel = node.op in self._policy.integer_ops[dtype]
            if node in layers or (has_kernel and self._follows(node, quantised)):
                nodes[node] = dtype
                quantised.update(dict.fromkeys(node.outputs, dtype))
        # Rounding on the way to a float op would gain nothing.
        wanted: set[Value] = set()
        for node in reversed(list(nodes)):
            if node in layers or not wanted.isdisjoint(node.outputs):
                wanted.update(node.inputs)
            elif node.op not in self._policy.fused_ops or node.inputs[0].node not in layers:
                del nodes[node]
        return nodes

    def _follows(self, node: Node, quantised: Collection[Value]) -> bool:
        """Whether a node that is no layer should use integers. Norms and masks stay in floats."""
        first, *others = node.inputs
        if node.op == "pad_edges":
            is_zero = others[0].const is not None and not any(others[0].const.tobytes())
            return is_zero and first in quantised
        if node.op == "bias_add":
            return first in quantised and others[0].const is not None
        # Over other axes than an image's, a mean is part of a norm.
        if node.op == "mean" and (first.ndim, tuple(node.params["axes"])) != (4, (1, 2)):
            return False
        # A residual connection, one side of which may be in floats.
        if node.op == "add" and first.ndim == 4 and first.shape == others[0].shape:
            return len(_float_operands(node)) == 2
        prefers_floats = node.op in self._policy.float_if_possible
        return not prefers_floats and all(x in quantised for x in node.inputs)
