"""Computing an op in a wider dtype where the runtime has no kernel for its own."""

from collections.abc import Collection

import ml_dtypes
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder
from jax2tf.ir.extensions import WIDENED_FOR_USERS
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target

_WIDTH_AWARE = {"cast", "convert_element_type", "nextafter", "reduce_precision"}
_ACCUMULATING = {"reduce_window_sum", "cumlogsumexp", "average_window"}
# On narrow floats their results need no rounding.
_EXACT = ops.MOVES | frozenset(
    """neg abs sign floor ceil round rem max min maximum minimum clamp relu relu6 largest smallest
    max_pool top take_rows extreme_rows""".split()  # noqa: SIM905
)


def _wider_dtype(node: Node) -> np.dtype | None:
    if node.op in _WIDTH_AWARE or not (node.inputs or node.outputs):
        return None
    dtype = ops.computation_dtype(node)
    has_kernel = node.op in ops.TYPED or node.op in WIDENED_FOR_USERS
    if dtypes.is_float(dtype):
        computes = has_kernel or node.op in ops.ELEMENTWISE or node.op in _ACCUMULATING
        return dtypes.FLOAT32 if computes and dtype.itemsize < 4 else None
    if not has_kernel:
        return None
    if dtype == dtypes.BOOL or (dtypes.is_integer(dtype) and dtypes.bits(dtype) < 32):
        return dtypes.INT32
    if dtypes.is_unsigned(dtype) and node.op in ops.MOVES | ops.WRAPPING | ops.ORDERED:
        return dtypes.signed(dtype)
    return None


def widen(
    b: Builder, node: Node, target: Target, unrounded: dict[Value, Value]
) -> list[Value] | None:
    """op(x) -> cast(op(cast(x))). None if there is no wider dtype for the node.

    `unrounded` gains each bfloat16 result, with the float32 one that it was rounded from.
    """
    if (wide := _wider_dtype(node)) is None:
        return None
    narrow = ops.computation_dtype(node)
    # Flipping the top bit maps the order of unsigned integers onto that of signed ones.
    flips = node.op in ops.ORDERED and narrow.kind == "u" and narrow.itemsize == wide.itemsize

    def flipped(x: Value) -> Value:
        return b.op("add", x, b.constant(np.iinfo(wide).min, wide)) if flips else x

    def widened(x: Value) -> Value:
        if dtypes.is_float(narrow):
            return b.op("cast", x, dtype=wide)
        return flipped(b.convert(x, wide))

    def narrowed(x: Value) -> Value:
        if dtypes.is_float(narrow):
            is_carried = narrow in target.carriers and node.op not in _EXACT
            result = b.op("narrow_result" if is_carried else "cast", x, dtype=narrow)
            if narrow == ml_dtypes.bfloat16:
                unrounded[result] = x
            return result
        if node.op in ("largest", "smallest") and dims.may_be_empty(node.inputs[0].shape):
            # The extreme of nothing is the wide type's limit, which would wrap around.
            limit = b.constant(dtypes.extreme(narrow, highest=node.op == "smallest"), wide)
            x = x if flips else b.op("minimum" if node.op == "smallest" else "maximum", x, limit)
        return b.convert(flipped(x), narrow)

    inputs = [widened(x) if ops.is_data_operand(node, i) else x for i, x in enumerate(node.inputs)]
    is_data = [ops.is_data_result(node, i) for i in range(len(node.outputs))]
    results = [(y.shape, wide if data else y.dtype) for y, data in zip(node.outputs, is_data)]
    return [narrowed(y) if data else y for y, data in zip(b.copy(node, inputs, results), is_data)]


def skip_rounding(b: Builder, node: Node, unrounded: dict[Value, Value]) -> Value | None:
    """convert(cast(y to bfloat16) to float32) -> y, for a widened op's `y`, as XLA does it."""
    if node.op != "convert_element_type" or node.output.dtype != dtypes.FLOAT32:
        return None
    view = node.inputs[0].made_by("reshape")
    wide = unrounded.get((view or node).inputs[0])
    return wide and b.reshape(wide, node.output.shape)


def round_inputs(graph: Graph, positions: Collection[int]) -> Graph:
    """Round the narrow float inputs at these positions, which callers pass as float32."""
    if not positions:
        return graph
    b = Builder()
    inputs = [b.input(x.shape, x.dtype) for x in graph.inputs]
    rounded = [
        b.convert(b.op("cast", x, dtype=dtypes.FLOAT32), x.dtype) if position in positions else x
        for position, x in enumerate(inputs)
    ]
    return b.finish(inputs, b.inline(graph, rounded))
