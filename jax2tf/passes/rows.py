"""Following one axis of a value through the graph, to see what each of its rows reaches."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence

from jax import lax

from jax2tf import dims
from jax2tf.dims import Dim
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.axes import dot_axes


class NoAxis(enum.Enum):
    """Why a value that depends on the rows has no axis for them."""

    # The rows have been summed over, so that each reaches every element.
    MIXED = enum.auto()
    # They have been rearranged, or have met an op that is not followed.
    LOST = enum.auto()


# The axis that holds the rows. A reshape may have merged it with the axes after it.
RowAxis = int | NoAxis
_ALONG_AN_AXIS = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"}


class RowTracker:
    """Finds the rows' axis in each value that depends on them. A node that `stops` loses it."""

    def __init__(
        self, start: Value, axis: RowAxis, stops: Callable[[Node, Mapping[Value, RowAxis]], bool]
    ) -> None:
        self.count: Dim = start.shape[axis] if isinstance(axis, int) else 1
        self.axes: dict[Value, RowAxis] = {start: axis}
        self._stops = stops

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if any(x in self.axes for x in node.operands()):
                for result, row_axis in zip(node.outputs, self._results(node)):
                    if row_axis is not None:
                        self.axes[result] = row_axis

    def _results(self, node: Node) -> Sequence[RowAxis | None]:
        if self._stops(node, self.axes):
            return [NoAxis.LOST] * len(node.outputs)
        if node.op == "scan":
            return self._scanned(node)
        if node.op == "if":
            return list(map(_merged, *map(self._through, node.regions)))
        found = [
            _result_axis(node, position, row_axis, self.count)
            if isinstance(row_axis, int)
            else row_axis
            for position, x in enumerate(node.inputs)
            if (row_axis := self.axes.get(x)) is not None
        ]
        return [NoAxis.LOST if node.regions else _merged(*found)] * len(node.outputs)

    def _through(self, region: Graph) -> list[RowAxis | None]:
        self.follow(region.nodes)
        return [self.axes.get(y) for y in region.outputs]

    def _scanned(self, node: Node) -> Sequence[RowAxis | None]:
        (body,), carried = node.regions, node.params["num_carry"]
        given = [self.axes.get(x) for x in node.inputs]
        state, sliced = given[:carried], [_shifted(row_axis, -1) for row_axis in given[carried:]]
        while True:
            self.axes |= {x: at for x, at in zip(body.inputs, state + sliced) if at is not None}
            results = self._through(body)
            if (joined := list(map(_merged, state, results))) == state:
                return state + [_shifted(row_axis, 1) for row_axis in results[carried:]]
            state = joined


def _shifted(row_axis: RowAxis | None, by: int) -> RowAxis | None:
    if not isinstance(row_axis, int):
        return row_axis
    return row_axis + by if row_axis + by >= 0 else NoAxis.LOST


def _merged(*axes: RowAxis | None) -> RowAxis | None:
    found = set(axes) - {None}
    if NoAxis.LOST in found or len(found - {NoAxis.MIXED}) > 1:
        return NoAxis.LOST
    return NoAxis.MIXED if NoAxis.MIXED in found else next(iter(found), None)


def _result_axis(node: Node, position: int, axis: int, count: Dim) -> RowAxis:
    """Where an axis of the operand at `position` stands in the node's results."""
    op, params, shape, result = node.op, node.params, node.inputs[position].shape, node.output.shape
    if op in ops.ELEMENTWISE or op in ("broadcast", "fence", "sharding_constraint"):
        return axis
    if op == "transpose":
        return list(params["permutation"]).index(axis)
    if op == "reshape":
        before = math.prod(shape[:axis])
        new = (i for i, n in enumerate(result) if n != 1 and math.prod(result[:i]) == before)
        return next((i for i in new if _is_multiple(result[i], count)), NoAxis.LOST)
    if op in ops.REDUCTIONS or op in ("argmax", "argmin"):
        axes = params["axes"]
        return NoAxis.MIXED if axis in axes else axis - sum(other < axis for other in axes)
    if op == "dot_general":
        kept = (i for i, axes in enumerate(dot_axes(node)) if axes.get(position) == axis)
        return next(kept, NoAxis.MIXED)
    if op == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        is_batch = (position, axis, params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
        return numbers.out_spec[0] if is_batch else NoAxis.MIXED
    if op == "gather":
        return _gathered(node, position, axis)
    is_whole = axis < len(result) and result[axis] == shape[axis]
    return axis if is_whole and _keeps_axis(node, axis) else NoAxis.LOST


def _is_multiple(size: Dim, count: Dim) -> bool:
    return dims.is_static(rest := size % count) and rest == 0


def _keeps_axis(node: Node, axis: int) -> bool:
    """Whether the op leaves each index of an axis, whose size it keeps, where it is."""
    op, params = node.op, node.params
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if op == "pad":
        return not any(params["padding_config"][axis])
    if op == "rev":
        return axis not in params["dimensions"]
    if op == "sort":
        return bool(axis != params["dimension"])
    if op == "softmax" or op in _ALONG_AN_AXIS:
        return bool(axis != params.get("axis", -1) % node.output.ndim)
    return op in ("slice", "split", "concatenate", "dynamic_slice", "dynamic_update_slice")


def _gathered(node: Node, position: int, axis: int) -> RowAxis:
    numbers: lax.GatherDimensionNumbers = node.params["dimension_numbers"]
    x, indices = node.inputs
    by_index = [i for i in range(node.output.ndim) if i not in numbers.offset_dims]
    if position == 1:
        return by_index[axis] if axis < indices.ndim - 1 else NoAxis.LOST
    if axis in numbers.operand_batching_dims:
        twin = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return by_index[twin]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if axis in dropped or node.params["slice_sizes"][axis] != x.shape[axis]:
        return NoAxis.LOST
    return numbers.offset_dims[axis - sum(other < axis for other in dropped)]
