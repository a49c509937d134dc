"""Splitting long sums of floats into sums of blocks.

A kernel that adds n terms one after another can be off by n / 2 units in the last place: the mean
of a 12-megapixel photo comes out as 219 for 200. XLA sums in a tree. So:

    reduce_sum(x[n])    becomes    reduce_sum(reduce_sum(x[n / m, m], axis=1))

where m is the least that leaves 4,096 blocks. Up to 2^24 terms, the error is then below 2^-11 of
the sum of their magnitudes at worst, and in practice a tenth of that.
"""

import math
from collections.abc import Sequence

from jax.core import max_dim, min_dim

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import look_through
from jax2tf.passes.simplify import CLEANUP

_LONGEST_SUM = 2**12
# A matmul's kernel keeps several running sums.
_LONGEST_MATMUL = 2**14


def split_long_sums(graph: Graph, in_matmuls: bool) -> Graph:
    """Split long sums; with `in_matmuls` those of two computed arrays too, which slows training."""
    splits = {"reduce_sum": _split_sum, "mean": _split_sum, "cumsum": _split_cumsum}
    if in_matmuls:
        splits["dot_general"] = _split_matmul
    if not any(node.op in splits and _is_long(node) for node in graph.walk()):
        return graph
    # The sums that it makes are short, though a dynamic dimension may hide that.
    is_splitting = False
    rewrites = Rewrites(CLEANUP)

    @rewrites.on(*splits)
    def split_long_sum(b: Builder, node: Node) -> Value | None:
        nonlocal is_splitting
        if is_splitting or not _is_long(node):
            return None
        is_splitting = True
        try:
            return splits[node.op](b, node)
        finally:
            is_splitting = False

    return rewrite(graph, rewrites)


def _summed_axes(node: Node) -> Sequence[int]:
    if node.op == "dot_general":
        return tuple(node.params["dimension_numbers"][0][0])
    return [node.params["axis"]] if node.op == "cumsum" else node.params["axes"]


def _may_exceed(length: Dim, limit: int, x: Value) -> bool:
    """Whether a length may exceed the limit. One that `x` has twice, as scores do, is small."""
    return not dims.at_least(limit, length) and (
        dims.is_static(length) or sum(size == length for size in x.shape) < 2
    )


def _is_long(node: Node) -> bool:
    x, axes = node.inputs[0], _summed_axes(node)
    if not dtypes.is_float(x.dtype) or node.output.dtype == dtypes.FLOAT64:
        return False
    length = math.prod(x.shape[axis] for axis in axes)
    if node.op != "dot_general":
        return _may_exceed(length, _LONGEST_SUM, x)
    # Weights have both signs, and attention's are at most 1 in all.
    sources = (look_through(y, "reshape", "transpose", "convert_element_type") for y in node.inputs)
    is_weighted = any(y.const is not None for y in node.inputs)
    if len(axes) != 1 or is_weighted or any(y.made_by("softmax") for y in sources):
        return False
    return all(_may_exceed(length, _LONGEST_MATMUL, y) for y in node.inputs)


def _in_blocks(b: Builder, x: Value, axis: int, *, few: bool = False) -> Value:
    """Split an axis into [blocks, elements], padded with zeros. `few` makes the blocks long."""
    length = x.shape[axis]
    size = (length + _LONGEST_SUM - 1) // _LONGEST_SUM
    if few:
        size = _LONGEST_SUM if dims.is_static(length) else min_dim(length, _LONGEST_SUM)
    if dims.is_static(length):  # A divisor spares the padding.
        size = next((n for n in range(size, 2 * size) if length % n == 0), size)
    size = size if dims.at_least(size, 1) else max_dim(size, 1)
    count = (length + size - 1) // size
    if count * size != length:
        x = b.pad(x, [(0, count * size - length if i == axis else 0) for i in range(x.ndim)])
    return b.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _sum_along(b: Builder, x: Value, axis: int) -> Value:
    return b.reduce("reduce_sum", x, [axis])


def _split_sum(b: Builder, node: Node) -> Value:
    """reduce_sum(x) -> reduce_sum(reduce_sum(blocks of x)), one axis at a time."""
    x, axes = b.convert(node.inputs[0], dtypes.FLOAT32), sorted(node.params["axes"])
    count = math.prod(x.shape[axis] for axis in axes)
    for axis in reversed(axes):
        if _may_exceed(x.shape[axis], _LONGEST_SUM, node.inputs[0]):
            x = _sum_along(b, _in_blocks(b, x, axis), axis + 1)
        x = _sum_along(b, x, axis)
    if node.op == "mean":
        x = b.op("div", x, b.constant(count, x.dtype))
    return b.convert(x, node.output.dtype)


def _split_cumsum(b: Builder, node: Node) -> Value:
    """cumsum(x) -> cumsum within each block + cumsum of the totals of the blocks before it."""
    (x,), axis, reverse = node.inputs, node.params["axis"], node.params["reverse"]
    blocks = _in_blocks(b, b.convert(x, dtypes.FLOAT32), axis)
    inner = b.op("cumsum", blocks, axis=axis + 1, reverse=reverse)
    totals = _sum_along(b, blocks, axis + 1)
    edges = tuple(((0, 1) if reverse else (1, 0)) if i == axis else (0, 0) for i in range(x.ndim))
    padded = b.pad(totals, edges)
    others = b.slice(padded, [int(reverse and i == axis) for i in range(x.ndim)], totals.shape)
    before = b.op("cumsum", others, axis=axis, reverse=reverse)
    count, size = blocks.shape[axis : axis + 2]
    whole = b.op("add", inner, b.reshape(before, (*x.shape[:axis], count, 1, *x.shape[axis + 1 :])))
    whole = b.reshape(whole, (*x.shape[:axis], count * size, *x.shape[axis + 1 :]))
    return b.convert(b.slice(whole, [0] * x.ndim, x.shape), x.dtype)


def _split_matmul(b: Builder, node: Node) -> Value:
    """dot(x, y) -> reduce_sum(dot(blocks of x, blocks of y)), with the blocks as a batch axis."""
    summed, batch = node.params["dimension_numbers"]
    operands = [_in_blocks(b, x, axis, few=True) for x, (axis,) in zip(node.inputs, summed)]
    numbers = (
        tuple((axis + 1,) for (axis,) in summed),
        tuple((axis, *(i + (i > axis) for i in own)) for (axis,), own in zip(summed, batch)),
    )
    result = (operands[0].shape[summed[0][0]], *node.output.shape), node.output.dtype
    (parts,) = b.add(
        "dot_general", operands, [result], node.params | {"dimension_numbers": numbers}
    )
    return b.convert(_sum_along(b, b.convert(parts, dtypes.FLOAT32), 0), node.output.dtype)
