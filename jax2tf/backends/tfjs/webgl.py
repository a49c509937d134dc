"""Guards against what TF.js's WebGL backend would get wrong without an error.

It holds integers in floats, so a call fails there if one that has to be exact reaches 2^24. And
its division gives 1 for any two equal numbers, zeros and infinities included.
"""

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.frontend.entry import Entry
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import look_through, scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target
from jax2tf.passes.canonical import CANONICAL

RULES = Table()
_LARGEST_EXACT = 2**24
_INTEGERS = {dtypes.INT32, dtypes.UINT32}
# From exact operands, their result may be too large.
_GROWING = frozenset(
    """add sub mul square integer_pow pow shift_left shift_right_logical reduce_sum reduce_prod
    cumsum cumprod reduce_window_sum dot_general conv_general_dilated scatter-add scatter-sub
    scatter-mul convert_element_type bitcast_convert_type""".split()  # noqa: SIM905
)
# An operand that is large and a little off leaves their result so too.
_PASS_ROUNDING_ON = ops.MOVES | frozenset(
    """max min clamp neg abs reduce_max reduce_min pad gather dynamic_slice
    dynamic_update_slice""".split()  # noqa: SIM905
)
# Their operands from this place on are indices, and one of 2^24 is out of range, rounded or not.
_FIRST_INDEX = {"gather": 1, "dynamic_slice": 1, "dynamic_update_slice": 2}


def _may_be_undefined(node: Node, target: Target) -> bool:
    ranges = list(map(range_of, node.inputs))
    return all(x.low <= 0 <= x.high for x in ranges) or not any(x.is_bounded for x in ranges)


@RULES.add("div", when=_may_be_undefined)
def divide(ctx: RuleContext, x: Tensor, y: Tensor) -> Tensor:
    """Give NaN for 0 / 0 and inf / inf, by scaling `x` with `1 / |y|` where `y` is 0 or inf."""
    size = tf.abs(y)
    # On wasm, Select is fast only on operands of one shape.
    ones = tf.raw_ops.Fill(dims=ctx.vector(ctx.node.inputs[1].shape), value=1.0)
    factor = tf.where(tf.equal(size + size, size), 1 / size, ones)
    return x * factor / y


def with_integer_checks(graph: Graph) -> Graph:
    """Add a check after each integer that may be large and has to be exact."""
    if not any(x.dtype in _INTEGERS and x.const is None for x in graph.operands()):
        return graph
    graph = rewrite(graph, Rewrites(CANONICAL))
    exact, data = _needed_exactly(graph), _made_from_data(graph)
    for region in graph.regions():
        nodes = []
        for node in region.nodes:
            nodes.append(node)
            if _may_grow(node, data, region is not graph) and node.output in exact:
                nodes += _check(node.output, f"the result of {node.op} at {node.source}")
        region.nodes = nodes
    inputs = [x for x in graph.inputs if x.dtype in _INTEGERS and x in exact]
    # Inside the graph a uint32 is two halves, which are exact.
    outputs = [y for y in graph.outputs if y.dtype == dtypes.UINT32 and y.const is None]
    graph.nodes[:0] = [node for x in inputs for node in _check(x, "an input")]
    graph.nodes += [node for y in outputs for node in _check(y, "an output")]
    return graph


def _needed_exactly(graph: Graph) -> set[Value]:
    """The values whose rounding would change an output."""
    exact = {y for region in graph.regions() for y in region.outputs}
    for node in reversed(list(graph.walk())):
        if node.op in _PASS_ROUNDING_ON or node.op in ("add", "sub"):
            if exact.intersection(node.outputs):
                exact.update(node.inputs[: _FIRST_INDEX.get(node.op)])
        elif not _tolerates_rounding(node):
            exact.update(node.inputs)
    return exact


def _tolerates_rounding(node: Node) -> bool:
    """Whether its result is the same when a large operand is rounded."""
    if node.op in ops.COMPARISONS:
        return any(range_of(x).magnitude < _LARGEST_EXACT or _is_size(x) for x in node.inputs)
    if node.op == "shift_right_arithmetic":
        return bool(scalar(node.inputs[1]) == 31)
    return node.op == "convert_element_type" and not dtypes.is_integer(node.output.dtype)


def _is_size(x: Value) -> bool:
    x = look_through(x, "reshape", "broadcast", "convert_element_type")
    return bool(x.made_by("dim_as_value", "iota"))


def _made_from_data(graph: Graph) -> set[Value]:
    """The values that depend on an input's elements, and not only on sizes and constants."""
    data = {x for region in graph.regions() for x in region.inputs}
    for node in graph.walk():
        if node.regions or data.intersection(node.inputs):
            data.update(node.outputs)
    return data


def _may_grow(node: Node, data: set[Value], in_region: bool) -> bool:
    """Whether the node may give an int32 of 2^24 or more. A loop's counter is taken not to."""
    if node.op not in _GROWING or node.output.dtype != dtypes.INT32:
        return False
    if node.output not in data and not any(map(_has_large_integers, node.inputs)):
        return False
    is_counter = in_region and node.op in ("add", "sub") and scalar(node.inputs[1]) == 1
    return not is_counter and range_of(node.output).magnitude >= _LARGEST_EXACT


def _check(x: Value, what: str) -> list[Node]:
    """Nodes that fail unless `(x + 1) - (x - 1)` is 2, which in floats holds only below 2^24."""
    b = Builder()
    b.source, one = x.node.source if x.node else "", b.constant(1, np.int32)
    # Unlike a sum, this always runs on the GPU, and so keeps the rest there.
    x = b.op("floor_div", b.convert(x, dtypes.INT32), one)
    gap = b.op("sub", b.op("add", x, one), b.op("sub", x, one))
    rounded = b.op("ne", gap, b.constant(2, np.int32))
    failed = b.op("reduce_or", rounded, shape=(), axes=tuple(range(x.ndim))) if x.ndim else rounded
    message = f"{what} is an integer of 2^24 or more, which WebGL rounds; use the wasm backend"
    b.add(
        "check", [failed, b.constant(0, np.int32)], [], {"messages": ((0, message),)}, effect=True
    )
    return b.nodes


def warnings(entry: Entry) -> list[str]:
    """Warn of integers on which a call is likely to fail on WebGL."""
    found = [
        f"on the WebGL backend a call fails if '{name}' holds 2^24 or more; for a PRNG key, pass "
        "in that of a small seed and return none, or run the model on the wasm backend"
        for name, (_, dtype) in (entry.inputs | entry.outputs).items()
        if dtype == np.uint32
    ]
    for node in entry.frozen_graph().walk():
        if any(map(_has_large_integers, node.inputs)):
            found.append(
                f"{node.op} at {node.source} computes with integers above 2^24, on which a call "
                "fails on the WebGL backend; run the model on the wasm backend"
            )
            break
    return found


def _has_large_integers(x: Value) -> bool:
    if x.const is None or x.dtype != np.int32:
        return False
    n = np.abs(x.const.astype(np.int64))
    # Powers of two and their predecessors are limits, which ordinary code compares with.
    return bool(np.any((n > _LARGEST_EXACT) & (n & (n - 1) != 0) & (n & (n + 1) != 0)))
