"""Removing all work of a cache's full size from its update.

However a model spells it, the update becomes one `dynamic_update_slice` of the graph's input, which
a runtime does in place where the caller gives it one buffer as that input and as the output.
"""

import math
from collections.abc import Iterator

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
from jax2tf.passes.cache_blocks import (
    SCATTERS,
    SMALLEST_CACHE,
    UPDATE,
    VIEWS,
    Block,
    ints,
    is_cache,
    is_long,
)
from jax2tf.passes.factors import Factor, Factored
from jax2tf.passes.legalise import DecompositionInliner
from jax2tf.passes.simplify import CLEANUP, concatenate_before_reshape
from jax2tf.passes.stacked_caches import UNSTACK_CACHES
from jax2tf.passes.take_early import axis_before, can_take_early, is_computed_table, take_early

IN_PLACE = Rewrites()
# An axis, and an index on it.
_Row = tuple[int, Value]


def _may_have_caches(graph: Graph) -> bool:
    """Whether the graph has a long input, and the ops of a softmax and of an update."""
    has_input = any(map(is_long, graph.inputs))
    return has_input and graph.holds("reduce_max") and graph.holds(UPDATE, *SCATTERS, "eq")


def update_in_place(graph: Graph, target: Target) -> Graph:
    if not _may_have_caches(graph):
        return graph
    inliner, own = DecompositionInliner(), Rewrites()

    def decomposed(b: Builder, node: Node) -> list[Value] | None:
        function = next(decompositions(node, target))
        return inliner.inline(b, node, with_params(function, node, target))

    @own.on(*SCATTERS)
    def scatter_one_slice(b: Builder, node: Node) -> list[Value] | None:
        """scatter(cache, one index, rows) -> dynamic_update_slice(cache, rows or the old ones)."""
        cache, indices, _ = node.inputs
        is_one = dims.static_size(indices.shape[:-1]) == 1
        return decomposed(b, node) if is_one and is_cache(cache) else None

    @own.on("gather")
    def gather_by_taking(b: Builder, node: Node) -> list[Value] | None:
        """gather(a computed table) -> take(table), which then moves before what computes it."""
        return decomposed(b, node) if _is_long_table(node) else None

    # That rewrite would merge the axis of a stack with the next one.
    cleanup = CLEANUP.without(concatenate_before_reshape)
    return rewrite(graph, Rewrites(cleanup, UNSTACK_CACHES, IN_PLACE, own))


def _clipped(b: Builder, index: Value, highest: int) -> Value:
    low, high = ints(b, 0, highest)
    return b.op("min", b.op("max", index, low), high)


# ---- Views ----


@IN_PLACE.on(UPDATE, "dynamic_slice")
def update_before_view(b: Builder, node: Node) -> Value | None:
    """update(view(cache), rows) -> view(update(cache, rows viewed back)); a slice likewise."""
    x = node.inputs[0]
    if not (view := x.made_by(*VIEWS)) or not is_cache(x) or not (block := Block.of(b, node)):
        return None
    cache = view.inputs[0]
    sizes, starts = list(cache.shape), ints(b, *[0] * cache.ndim)
    for axis in (axis for axis in range(x.ndim) if block.shape[axis] != x.shape[axis]):
        if (before := axis_before(view, axis)) is None:
            return None
        sizes[before], starts[before] = block.shape[axis], block.starts[axis]
    block = Block(starts, tuple(sizes))
    if node.op == UPDATE:
        order = np.argsort(view.params.get("permutation", range(x.ndim)))
        moved = block.written(b, cache, b.reshape(b.transpose(node.inputs[1], order), sizes))
    else:
        moved = block.read(b, cache)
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


def _one_hot(hot: Factored, whole: Factored) -> _Row | None:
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


def _one_hot_updates(node: Node) -> Iterator[tuple[Value, _Row | None]]:
    """Each value that the node may leave as it is, and the one row in which it then does not."""
    whole = Factored.of(node.output)
    if node.op == "select":
        yield node.inputs[2], _one_hot(whole.operand(node.inputs[0]), whole)
    # The arithmetic leaves the other rows as they are since all numbers are finite.
    for old, added in operand_orders(node) if node.op == "add" else ():
        for hot in product.inputs if (product := added.made_by("mul")) else ():
            row = _one_hot(whole.operand(hot), whole)
            yield old, row
            for cache, factor in operand_orders(kept) if (kept := old.made_by("mul")) else ():
                cold = whole.operand(factor).before_views()
                if found := match(("sub", 1.0, "hot"), cold.value):
                    yield cache, row if row == _one_hot(cold.operand(found["hot"]), whole) else None


@IN_PLACE.on("select", "add")
def update_one_hot(b: Builder, node: Node) -> Value | None:
    """select(iota == i, row, cache), or cache + one_hot(i) * row -> update(cache, its row i)."""
    y = node.output
    for cache, place in _one_hot_updates(node) if dims.is_static(*y.shape) else ():
        if place and cache.shape == y.shape and is_cache(cache):
            axis, index = place
            index = _clipped(b, b.reshape(index, ()), y.shape[axis] - 1)
            row = take_early(b, y, b.reshape(index, (1,)), axis)
            starts = replace_axis(ints(b, *[0] * y.ndim), axis, index)
            return Block(starts, row.shape).written(b, cache, row)
    return None


@IN_PLACE.on("iota")
def fold_short_iota(b: Builder, node: Node) -> Value | None:
    """iota -> constant, so that the index of a layer, or of a batch of one, is known."""
    y, axis = node.output, node.params["dimension"]
    if not dims.is_static(count := y.shape[axis]) or count >= SMALLEST_CACHE:
        return None
    numbers = np.arange(count).reshape(replace_axis((1,) * y.ndim, axis, count))
    return b.broadcast(b.constant(numbers, y.dtype), y.shape)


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
    if not is_cache(cache) or not dims.is_static(*rows.shape) or node.params["update_jaxpr"]:
        return None
    inserted = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    windows = (axis for axis in range(cache.ndim) if axis not in inserted)
    sources = {axis: [place] for axis, place in zip(windows, numbers.update_window_dims)}
    starts, runs = ints(b, *[0] * cache.ndim), []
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
    block = Block(starts, shape)
    return block.written(b, cache, b.op("select", is_new, rows, block.read(b, cache)))


# ---- Masks and rotations that are computed for all positions ----


def _is_long_table(node: Node) -> bool:
    """Whether the node reads a small part of a long table that the graph computes."""
    table = node.inputs[0]
    if not is_computed_table(table) or not is_long(table):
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
    if not _is_long_table(node) or not (block := Block.of(b, node)):
        return None
    x, (starts, shape) = node.inputs[0], block
    for axis in sorted(range(x.ndim), key=lambda axis: starts[axis].const is None):
        if (count := shape[axis]) != x.shape[axis]:
            first = _clipped(b, starts[axis], x.shape[axis] - count)
            rows = b.op("add", first, b.op("range", shape=(count,), dtype=np.int32))
            x = take_early(b, x, rows, axis)
    return x
