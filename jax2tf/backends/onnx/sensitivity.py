"""Where a graph would magnify the small faults of three of ONNX Runtime's kernels.

Sigmoid is exact only to 1e-7 absolutely, Tanh can exceed 1, and Where can turn -0 into 0. None of
that shows in a layer, but a logarithm, a root or a division makes it an infinity or a NaN, and a
model's final probability may be tiny. The rules keep the plain operator everywhere else.
"""

from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.ranges import range_of

# By op, the position of the operand that it is sensitive to.
_TO_SIGN_OF_ZERO = {"div": 1, "rsqrt": 0, "pow": 0, "bitcast_convert_type": 0}
_TO_LAST_DIGITS = _TO_SIGN_OF_ZERO | dict.fromkeys(
    ("log", "sqrt", "asin", "acos", "top", "arg_extreme"), 0
)
_PASSING_ON = ops.ELEMENTWISE | ops.MOVES | {"bias_add"}


class Sensitive(NamedTuple):
    """The nodes whose results are used so."""

    to_last_digits: set[Node]
    to_sign_of_zero: set[Node]


def sensitive_values(graph: Graph) -> Sensitive:
    sources = _sources(graph)

    def operands(users: Mapping[str, int]) -> list[Value]:
        return [node.inputs[users[node.op]] for node in graph.walk() if node.op in users]

    def reaching(pending: list[Value], matters: Callable[[Value], bool]) -> set[Node]:
        found: set[Value] = set()
        while pending:
            if (x := pending.pop()) not in found and dtypes.is_float(x.dtype) and matters(x):
                found.add(x)
                pending += sources[x]
        return {x.node for x in found if x.node}

    returned = reaching([*graph.outputs], lambda x: bool(x.made_by("logistic", "cast", *ops.MOVES)))
    probabilities = {node for node in returned if node.op == "logistic"}
    return Sensitive(
        reaching(operands(_TO_LAST_DIGITS), lambda x: True) | probabilities,
        reaching(operands(_TO_SIGN_OF_ZERO), may_be_minus_zero),
    )


def may_be_minus_zero(x: Value) -> bool:
    if x.const is not None:
        return bool(np.signbit(x.const[x.const == 0]).any())
    return not x.made_by("abs", "square", "exp") and range_of(x).low <= 0 <= range_of(x).high


def _sources(graph: Graph) -> Mapping[Value, list[Value]]:
    """For each value, those that it follows from element by element, also through control flow."""
    sources = defaultdict[Value, list[Value]](list)
    for node in graph.walk():
        for y in node.outputs if node.op in _PASSING_ON else ():
            sources[y] += node.inputs
        for region in node.regions[-1:] if node.op == "while" else node.regions:
            for y, inner in zip(node.outputs, region.outputs):
                sources[y].append(inner)
        for region in node.regions:  # A loop's state comes from before it, or from its last step.
            for pairs in (zip(region.inputs, node.inputs), zip(region.inputs, node.outputs)):
                for inner, outer in pairs:
                    sources[inner].append(outer)
    return sources
