"""Following one axis of a value through the graph, to see what each of its rows reaches."""

import enum
import math
from collections.abc import Callable, Mapping, Sequence

from jax2tf import dims
from jax2tf.dims import Dim
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value


class Spread(enum.Enum):
    # The rows have been summed over, so that each reaches every element.
    MIXED = enum.auto()
    # They have been rearranged, or have met an op that is not followed.
    LOST = enum.auto()


# The axis that the rows now are, or lead where a reshape has joined it with those after it.
Place = int | Spread
Places = dict[Value, Place]
_ALONG_AN_AXIS = {"cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp", "top_k"}


class Rows:
    """The place of the rows in each value that depends on them. A node that `stops` loses them."""

    def __init__(
        self, start: Value, axis: Place, stops: Callable[[Node, Mapping[Value, Place]], bool]
    ) -> None:
        self.count: Dim = start.shape[axis] if isinstance(axis, int) else 1
        self.places: Places = {start: axis}
        self._stops = stops

    def follow(self, nodes: Sequence[Node]) -> None:
        for node in nodes:
            if any(x in self.places for x in node.operands()):
                for result, place in zip(node.outputs, self._results(node)):
                    if place is not None:
                        self.places[result] = place

    def _results(self, node: Node) -> Sequence[Place | None]:
        if self._stops(node, self.places):
            return [Spread.LOST] * len(node.outputs)
        if node.op == "scan":
            return self._scanned(node)
        if node.op == "if":
            return list(map(_joined, *map(self._through, node.regions)))
        found = [
            _moved(node, position, place, self.count) if isinstance(place, int) else place
            for position, x in enumerate(node.inputs)
            if (place := self.places.get(x)) is not None
        ]
        return [Spread.LOST if node.regions else _joined(*found)] * len(node.outputs)

    def _through(self, region: Graph) -> list[Place | None]:
        self.follow(region.nodes)
        return [self.places.get(y) for y in region.outputs]

    def _scanned(self, node: Node) -> Sequence[Place | None]:
        (body,), carried = node.regions, node.params["num_carry"]
        given = [self.places.get(x) for x in node.inputs]
        state, sliced = given[:carried], [_shifted(place, -1) for place in given[carried:]]
        while True:
            self.places |= {x: at for x, at in zip(body.inputs, state + sliced) if at is not None}
            results = self._through(body)
            if (joined := list(map(_joined, state, results))) == state:
                return state + [_shifted(place, 1) for place in results[carried:]]
            state = joined


def _shifted(place: Place | None, by: int) -> Place | None:
    if not isinstance(place, int):
        return place
    return place + by if place + by >= 0 else Spread.LOST


def _joined(*places: Place | None) -> Place | None:
    found = set(places) - {None}
    if Spread.LOST in found or len(found - {Spread.MIXED}) > 1:
        return Spread.LOST
    return Spread.MIXED if Spread.MIXED in found else next(iter(found), None)


def _moved(node: Node, position: int, axis: int, count: Dim) -> Place:
    """Where an axis of the operand at `position` stands in the node's results."""
    op, params, shape, result = node.op, node.params, node.inputs[position].shape, node.output.shape
    if op in ops.ELEMENTWISE or op in ("broadcast", "fence", "sharding_constraint"):
        return axis
    if op == "transpose":
        return list(params["permutation"]).index(axis)
    if op == "reshape":
        before = math.prod(shape[:axis])
        new = (i for i, n in enumerate(result) if n != 1 and math.prod(result[:i]) == before)
        return next((i for i in new if _is_multiple(result[i], count)), Spread.LOST)
    if op in ops.REDUCTIONS or op in ("argmax", "argmin"):
        axes = params["axes"]
        return Spread.MIXED if axis in axes else axis - sum(other < axis for other in axes)
    if op == "dot_general":
        summed, batch = params["dimension_numbers"]
        if axis in batch[position]:
            return list(batch[position]).index(axis)
        free = [
            (side, other)
            for side, x in enumerate(node.inputs)
            for other in range(x.ndim)
            if other not in (*summed[side], *batch[side])
        ]
        is_summed = axis in summed[position]
        return Spread.MIXED if is_summed else len(batch[0]) + free.index((position, axis))
    if op == "conv_general_dilated":
        numbers = params["dimension_numbers"]
        is_batch = (position, axis, params["batch_group_count"]) == (0, numbers.lhs_spec[0], 1)
        return numbers.out_spec[0] if is_batch else Spread.MIXED
    if op == "gather":
        return _gathered(node, position, axis)
    is_whole = axis < len(result) and result[axis] == shape[axis]
    return axis if is_whole and _leaves_alone(node, axis) else Spread.LOST


def _is_multiple(size: Dim, count: Dim) -> bool:
    return dims.is_static(rest := size % count) and rest == 0


def _leaves_alone(node: Node, axis: int) -> bool:
    """For an axis that has the same size in the result."""
    op, params = node.op, node.params
    if "window_dimensions" in params:
        return params["window_dimensions"][axis] == 1 and not any(params["padding"][axis])
    if op == "pad":
        return not any(params["padding_config"][axis])
    if op == "rev":
        return axis not in params["dimensions"]
    if op == "sort":
        return axis != params["dimension"]
    if op == "softmax" or op in _ALONG_AN_AXIS:
        return axis != params.get("axis", -1) % node.output.ndim
    return op in ("slice", "split", "concatenate", "dynamic_slice", "dynamic_update_slice")


def _gathered(node: Node, position: int, axis: int) -> Place:
    numbers, (x, indices) = node.params["dimension_numbers"], node.inputs
    by_index = [i for i in range(node.output.ndim) if i not in numbers.offset_dims]
    if position == 1:
        return by_index[axis] if axis < indices.ndim - 1 else Spread.LOST
    if axis in numbers.operand_batching_dims:
        twin = numbers.start_indices_batching_dims[numbers.operand_batching_dims.index(axis)]
        return by_index[twin]
    dropped = (*numbers.collapsed_slice_dims, *numbers.operand_batching_dims)
    if axis in dropped or node.params["slice_sizes"][axis] != x.shape[axis]:
        return Spread.LOST
    return numbers.offset_dims[axis - sum(other < axis for other in dropped)]
