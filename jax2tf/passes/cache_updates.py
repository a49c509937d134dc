"""Removing all work of a cache's full size from its update.

However a model spells it, the update becomes one `dynamic_update_slice` of the graph's input, which
a runtime does in place where the caller gives it one buffer as that input and as the output.
"""

import functools
import math
from collections.abc import Iterator, Sequence

import numpy as np
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.decompose import decompositions, with_params
from jax2tf.decompose.common import replace_axis
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import look_through, match, operand_orders, scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.target import Target
from jax2tf.passes.canonical import filled
from jax2tf.passes.factors import Factor, Factored
from jax2tf.passes.legalise import DecompositionInliner
from jax2tf.passes.simplify import CLEANUP, concatenate_before_reshape
from jax2tf.passes.take_early import axis_before, can_take_early, is_computed_table, take_early

IN_PLACE = Rewrites()
# In positions. Below this, reading all of a cache costs less than finding the part in use.
SMALLEST_CACHE = 128
_UPDATE, _VIEWS = "dynamic_update_slice", ("reshape", "transpose")
_SCATTERS = ("scatter", "scatter-add")


def is_updated_cache(x: Value) -> bool:
    """Whether rows were written into `x`, or blended into it and kept beside their use here."""
    is_blended = x.made_by("select", "add") is not None and x.uses > 1
    return is_blended or x.made_by(_UPDATE, *_SCATTERS) is not None


def _is_cache(x: Value) -> bool:
    """Whether it is a long input, perhaps viewed, updated, or stacked with others."""
    source = look_through(x, *_VIEWS, _UPDATE, *_SCATTERS, "concatenate")
    is_input = source.node is None and source.const is None
    return is_input and dims.is_static(*x.shape, *source.shape) and _is_long(source)


def _is_long(x: Value) -> bool:
    return x.ndim > 1 and dims.at_least(max(x.shape), SMALLEST_CACHE)


def may_have_caches(graph: Graph) -> bool:
    """Whether the graph has a long input, and the ops of a softmax and of an update."""
    has_input = any(dims.is_static(*x.shape) and _is_long(x) for x in graph.inputs)
    return has_input and graph.holds("reduce_max") and graph.holds(_UPDATE, *_SCATTERS, "eq")


def update_in_place(graph: Graph, target: Target) -> Graph:
    if not may_have_caches(graph):
        return graph
    inliner, own = DecompositionInliner(), Rewrites()

    def decomposed(b: Builder, node: Node) -> list[Value] | None:
        function = next(decompositions(node, target))
        return inliner.inline(b, node, with_params(function, node, target))

    @own.on(*_SCATTERS)
    def scatter_one_slice(b: Builder, node: Node) -> list[Value] | None:
        """scatter(cache, one index, rows) -> dynamic_update_slice(cache, rows or the old ones)."""
        cache, indices, _ = node.inputs
        is_one = dims.static_size(indices.shape[:-1]) == 1
        return decomposed(b, node) if is_one and _is_cache(cache) else None

    @own.on("gather")
    def gather_by_taking(b: Builder, node: Node) -> list[Value] | None:
        """gather(a computed table) -> take(table), which then moves before what computes it."""
        return decomposed(b, node) if _is_long_table(node) else None

    own.on("select", "add")(functools.partial(update_one_hot, is_finite=target.moderate_caches))
    # That rewrite would merge the axis of a stack with the next one.
    return rewrite(graph, Rewrites(CLEANUP.without(concatenate_before_reshape), IN_PLACE, own))


def _ints(b: Builder, *numbers: int) -> list[Value]:
    return [b.constant(number, np.int32) for number in numbers]


def _clipped(b: Builder, index: Value, highest: int) -> Value:
    low, high = _ints(b, 0, highest)
    return b.op("min", b.op("max", index, low), high)


def _updated(b: Builder, cache: Value, rows: Value, starts: Sequence[Value]) -> Value:
    return b.op(_UPDATE, cache, rows, *starts, shape=cache.shape)


def _sliced(b: Builder, x: Value, starts: Sequence[Value], shape: dims.Shape) -> Value:
    return b.op("dynamic_slice", x, *starts, shape=shape, slice_sizes=shape)


def _block(node: Node) -> tuple[dims.Shape, list[Value]]:
    """The shape and the starts of what a dynamic slice reads, or an update writes."""
    if node.op == _UPDATE:
        return node.inputs[1].shape, node.inputs[2:]
    return node.output.shape, node.inputs[1:]


def _is_plain(node: Node) -> bool:
    """Whether a dynamic slice or an update has static shapes, and int32 starts."""
    shape, starts = _block(node)
    return dims.is_static(*shape) and all(x.dtype == dtypes.INT32 for x in starts)


# ---- Views ----


@IN_PLACE.on(_UPDATE, "dynamic_slice")
def update_before_view(b: Builder, node: Node) -> Value | None:
    """update(view(cache), rows) -> view(update(cache, rows viewed back)); a slice likewise."""
    x, (shape, starts) = node.inputs[0], _block(node)
    if not (view := x.made_by(*_VIEWS)) or not _is_cache(x) or not _is_plain(node):
        return None
    cache = view.inputs[0]
    sizes, places = list(cache.shape), _ints(b, *[0] * cache.ndim)
    for axis in (axis for axis in range(x.ndim) if shape[axis] != x.shape[axis]):
        if (before := axis_before(view, axis)) is None:
            return None
        sizes[before], places[before] = shape[axis], starts[axis]
    if node.op != _UPDATE:
        moved = _sliced(b, cache, places, tuple(sizes))
    elif view.op == "reshape":
        moved = _updated(b, cache, b.reshape(node.inputs[1], sizes), places)
    else:
        rows = b.transpose(node.inputs[1], np.argsort(view.params["permutation"]))
        moved = _updated(b, cache, rows, places)
    return b.copy(view, [moved], [(node.output.shape, x.dtype)])[0]


# ---- Other spellings of an update ----


def _counted_axis(x: Factored) -> list[Factor] | None:
    """The factors along which `x` counts from 0, if it does."""
    x = x.before_views()
    if iota := x.value.made_by("iota"):
        return [*x.axes[iota.params["dimension"]]]
    numbers = x.value.const
    if numbers is not None and np.array_equal(numbers.ravel(), np.arange(numbers.size)):
        return [*x.factors]
    return None


def _one_hot(hot: Factored, whole: Factored) -> tuple[int, Value] | None:
    """The axis of `whole` and the one index on it at which `hot` may be other than zero."""
    while cast := (hot := hot.before_views()).value.made_by("convert_element_type"):
        hot = hot.operand(cast.inputs[0])
    test = hot.value.made_by("eq")
    for places, index in (test.inputs, test.inputs[::-1]) if test else ():
        axis, index = _counted_axis(hot.operand(places)), hot.operand(index).before_views().value
        is_scalar = dims.static_size(index.shape) == 1 and index.dtype == dtypes.INT32
        if is_scalar and axis and axis in whole.axes:
            return list(whole.axes).index(axis), index
    return None


def _one_hot_updates(
    node: Node, is_finite: bool
) -> Iterator[tuple[Value, tuple[int, Value] | None]]:
    """Each value that the node may leave as it is, and the one row in which it then does not."""
    whole = Factored.of(node.output)
    if node.op == "select":
        yield node.inputs[2], _one_hot(whole.operand(node.inputs[0]), whole)
    # The arithmetic leaves the other rows as they are only if all numbers are finite.
    for old, added in operand_orders(node) if is_finite and node.op == "add" else ():
        for hot in product.inputs if (product := added.made_by("mul")) else ():
            row = _one_hot(whole.operand(hot), whole)
            yield old, row
            for cache, factor in operand_orders(kept) if (kept := old.made_by("mul")) else ():
                cold = whole.operand(factor).before_views()
                if found := match(("sub", 1.0, "hot"), cold.value):
                    yield cache, row if row == _one_hot(cold.operand(found["hot"]), whole) else None


def update_one_hot(b: Builder, node: Node, *, is_finite: bool) -> Value | None:
    """select(iota == i, row, cache), or cache + one_hot(i) * row -> update(cache, its row i)."""
    y = node.output
    for cache, place in _one_hot_updates(node, is_finite) if dims.is_static(*y.shape) else ():
        if place and cache.shape == y.shape and _is_cache(cache):
            axis, index = place
            index = _clipped(b, b.reshape(index, ()), y.shape[axis] - 1)
            row = take_early(b, y, b.reshape(index, (1,)), axis)
            return _updated(b, cache, row, replace_axis(_ints(b, *[0] * y.ndim), axis, index))
    return None


@IN_PLACE.on("iota")
def count_to_one(b: Builder, node: Node) -> Value | None:
    """iota along an axis of size 1 -> zeros, as for the index of a batch of one."""
    return filled(b, node.output) if node.output.shape[node.params["dimension"]] == 1 else None


def _first_of_run(indices: Value) -> Value | None:
    """`first`, if the indices are `first + arange(n)`, and none is negative."""
    x = look_through(indices, "reshape")
    if found := match(("select", ("lt", "index", 0.0), "wrapped", "index"), x):
        x = look_through(found["index"], "reshape")
    add = x.made_by("add")
    if not add or x.dtype != dtypes.INT32 or range_of(x).low < 0:
        return None
    whole = Factored.of(x)
    for first, offsets in (add.inputs, add.inputs[::-1]):
        if math.prod(first.shape) == 1 and _counted_axis(whole.operand(offsets)) == whole.factors:
            return first
    return None


@IN_PLACE.on("scatter")
def scatter_consecutive_rows(b: Builder, node: Node) -> Value | None:
    """scatter(cache, first + arange(n), rows) -> update(cache, the rows that fit or old ones)."""
    (cache, indices, rows), numbers = node.inputs, node.params["dimension_numbers"]
    if not _is_cache(cache) or not dims.is_static(*rows.shape) or node.params["update_jaxpr"]:
        return None
    inserted = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (axis for axis in range(cache.ndim) if axis not in inserted)
    sources = {axis: [place] for axis, place in zip(windows, numbers.update_window_dims)}
    starts, runs = _ints(b, *[0] * cache.ndim), []
    for column, axis in enumerate(numbers.scatter_dims_to_operand_dims):
        own = b.slice(indices, (*[0] * (indices.ndim - 1), column), (*indices.shape[:-1], 1))
        if axis not in inserted:
            return None
        if first := _first_of_run(own):
            runs.append((axis, b.reshape(first, ())))
        elif (number := scalar(own)) is not None and 0 <= number < cache.shape[axis]:
            starts[axis] = b.constant(number, np.int32)
        else:
            return None
    is_batched = any(cache.shape[axis] != 1 for axis in numbers.operand_batching_dims)
    if len(runs) != 1 or is_batched or node.params["mode"] == lax.GatherScatterMode.CLIP:
        return None
    ((axis, first),), count = runs, math.prod(indices.shape[:-1])
    if count > cache.shape[axis]:
        return None
    sources[axis] = [i for i in range(rows.ndim) if i not in numbers.update_window_dims]
    groups = [sources.get(each, []) for each in range(cache.ndim)]
    shape = tuple(math.prod(rows.shape[i] for i in group) for group in groups)
    rows = b.reshape(b.transpose(rows, (i for group in groups for i in group)), shape)

    # Rows beyond the end are dropped, where an update would move back until all of them fit.
    starts[axis] = _clipped(b, first, cache.shape[axis] - count)
    shifted = b.op("add", b.constant(range(count), np.int32), b.op("sub", starts[axis], first))
    rows = b.op("take", rows, _clipped(b, shifted, count - 1), shape=shape, axis=axis)
    is_new = b.op("ge", shifted, b.constant(0, np.int32))
    is_new = b.reshape(is_new, replace_axis((1,) * cache.ndim, axis, count))
    rows = b.op("select", is_new, rows, _sliced(b, cache, starts, shape))
    return _updated(b, cache, rows, starts)


# ---- Masks and rotations that are computed for all positions ----


def _is_long_table(node: Node) -> bool:
    """Whether the node reads a small part of a long table that the graph computes."""
    table = node.inputs[0]
    if not is_computed_table(table) or not _is_long(table):
        return False
    return 2 * dims.static_size(node.output.shape) <= dims.static_size(table.shape)


@IN_PLACE.on("take")
def take_from_table_early(b: Builder, node: Node) -> Value | None:
    """take(op(iota), rows) -> op(rows)."""
    (table, rows), axis = node.inputs, node.params["axis"]
    is_worth_it = rows.ndim == 1 and _is_long_table(node) and can_take_early(table, axis)
    return take_early(b, table, rows, axis) if is_worth_it else None


@IN_PLACE.on("dynamic_slice")
def slice_table_early(b: Builder, node: Node) -> Value | None:
    """dynamic_slice(op(iota), start) -> op(start + arange(n))."""
    if not _is_long_table(node) or not _is_plain(node):
        return None
    x, (shape, starts) = node.inputs[0], _block(node)
    for axis in sorted(range(x.ndim), key=lambda axis: starts[axis].const is None):
        if (count := shape[axis]) != x.shape[axis]:
            first = _clipped(b, starts[axis], x.shape[axis] - count)
            rows = b.op("add", first, b.op("range", shape=(count,), dtype=np.int32))
            x = take_early(b, x, rows, axis)
    return x
