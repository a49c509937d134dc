"""Long sums of floats, as sums of short ones.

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

LONGEST = 2**12
# A product's kernel keeps several running sums.
_LONGEST_PRODUCT = 2**14


def split_long_sums(graph: Graph, in_matmuls: bool) -> Graph:
    """`in_matmuls` splits those of two computed arrays too, which slows training."""
    ops = {"reduce_sum", "mean", "cumsum", *["dot_general"] * in_matmuls}
    if not any(node.op in ops and _is_long(node) for node in graph.walk()):
        return graph
    # Those that it makes are short, though with a dynamic size that cannot be seen.
    is_splitting = False
    rewrites = Rewrites(CLEANUP)

    @rewrites.on(*ops)
    def split(b: Builder, node: Node) -> Value | None:
        nonlocal is_splitting
        if is_splitting or not _is_long(node):
            return None
        is_splitting = True
        try:
            return {"cumsum": _running_sum, "dot_general": _product}.get(node.op, _sum)(b, node)
        finally:
            is_splitting = False

    return rewrite(graph, rewrites)


def _summed_axes(node: Node) -> Sequence[int]:
    if node.op == "dot_general":
        return node.params["dimension_numbers"][0][0]
    return [node.params["axis"]] if node.op == "cumsum" else node.params["axes"]


def _may_exceed(length: Dim, limit: int, x: Value) -> bool:
    """An array that is square in a dynamic size, as attention's scores are, keeps that small."""
    return not dims.at_least(limit, length) and (
        dims.is_static(length) or sum(size == length for size in x.shape) < 2
    )


def _is_long(node: Node) -> bool:
    x, axes = node.inputs[0], _summed_axes(node)
    if not dtypes.is_float(x.dtype) or node.output.dtype == dtypes.FLOAT64:
        return False
    length = math.prod(x.shape[axis] for axis in axes)
    if node.op != "dot_general":
        return _may_exceed(length, LONGEST, x)
    # Weights have both signs, and attention's are at most 1 in all.
    sources = (look_through(y, "reshape", "transpose", "convert_element_type") for y in node.inputs)
    is_weighted = any(y.const is not None for y in node.inputs)
    if len(axes) != 1 or is_weighted or any(y.made_by("softmax") for y in sources):
        return False
    return all(_may_exceed(length, _LONGEST_PRODUCT, y) for y in node.inputs)


def _in_blocks(b: Builder, x: Value, axis: int, *, few: bool = False) -> Value:
    """With the axis split into blocks and their elements, and padded with zeros to fill them."""
    length = x.shape[axis]
    size = (length + LONGEST - 1) // LONGEST
    if few:
        size = LONGEST if dims.is_static(length) else min_dim(length, LONGEST)
    if dims.is_static(length):  # A divisor spares the padding.
        size = next((n for n in range(size, 2 * size) if length % n == 0), size)
    size = size if dims.at_least(size, 1) else max_dim(size, 1)
    count = (length + size - 1) // size
    if count * size != length:
        padding = tuple((0, count * size - length if i == axis else 0) for i in range(x.ndim))
        shape = (*x.shape[:axis], count * size, *x.shape[axis + 1 :])
        x = b.op("pad_edges", x, b.constant(0, x.dtype), shape=shape, padding=padding)
    return b.reshape(x, (*x.shape[:axis], count, size, *x.shape[axis + 1 :]))


def _reduced(b: Builder, x: Value, axis: int) -> Value:
    return b.op("reduce_sum", x, shape=(*x.shape[:axis], *x.shape[axis + 1 :]), axes=(axis,))


def _widened(b: Builder, x: Value) -> Value:
    return b.convert(x, dtypes.FLOAT32)


def _sum(b: Builder, node: Node) -> Value:
    x, axes = _widened(b, node.inputs[0]), sorted(node.params["axes"])
    count = math.prod(x.shape[axis] for axis in axes)
    for axis in reversed(axes):
        if _may_exceed(x.shape[axis], LONGEST, node.inputs[0]):
            x = _reduced(b, _in_blocks(b, x, axis), axis + 1)
        x = _reduced(b, x, axis)
    if node.op == "mean":
        x = b.op("div", x, b.constant(count, x.dtype))
    return b.convert(x, node.output.dtype)


def _running_sum(b: Builder, node: Node) -> Value:
    """Each block's own running sum, plus the totals of the blocks before it."""
    (x,), axis, reverse = node.inputs, node.params["axis"], node.params["reverse"]
    blocks = _in_blocks(b, _widened(b, x), axis)
    inner = b.op("cumsum", blocks, axis=axis + 1, reverse=reverse)
    totals = _reduced(b, blocks, axis + 1)
    edges = tuple(((0, 1) if reverse else (1, 0)) if i == axis else (0, 0) for i in range(x.ndim))
    longer = tuple(size + (i == axis) for i, size in enumerate(totals.shape))
    padded = b.op("pad_edges", totals, b.constant(0, totals.dtype), shape=longer, padding=edges)
    others = b.slice(padded, [int(reverse and i == axis) for i in range(x.ndim)], totals.shape)
    before = b.op("cumsum", others, axis=axis, reverse=reverse)
    count, size = blocks.shape[axis : axis + 2]
    whole = b.op("add", inner, b.reshape(before, (*x.shape[:axis], count, 1, *x.shape[axis + 1 :])))
    whole = b.reshape(whole, (*x.shape[:axis], count * size, *x.shape[axis + 1 :]))
    return b.convert(b.slice(whole, [0] * x.ndim, x.shape), x.dtype)


def _product(b: Builder, node: Node) -> Value:
    """The blocks become a further batch axis. They are few, as each has a result of its own."""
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
    return b.convert(_reduced(b, _widened(b, parts), 0), node.output.dtype)
