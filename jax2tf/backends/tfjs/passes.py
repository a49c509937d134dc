"""Rewrites for TF.js: off its slow wasm kernels, and off those that fail on empty arrays."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tensorflow.op_names import REDUCTIONS
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.passes.empty_arrays import SMALL_INPUTS, pad_and_slice, pad_axes_and_slice
from jax2tf.passes.fold import SMALL

FOR_WASM = Rewrites()
# For a legal graph: earlier, other rewrites would undo these.
NEVER_EMPTY = Rewrites(SMALL_INPUTS)
# On WebGL, Select, Reverse and Cumsum go no higher.
MAX_RANK = 4
# In multiply-adds. A smaller matmul does not repay three more ops.
_MOST_HEADS, _LEAST_WORK = 16, 2**17
_MOST_PARTS = 4


def _typical_size(*values: Value) -> float:
    return sum(dims.for_one_example(math.prod(value.shape)) for value in values)


def _swap_last_axes(b: Builder, x: Value, swap: bool = True) -> Value:
    return b.transpose(x, (*range(x.ndim - 2), x.ndim - 1, x.ndim - 2)) if swap else x


@FOR_WASM.on("matmul", "conv2d_transpose")
def pad_empty_contraction(b: Builder, node: Node) -> Value | None:
    """Pad a summed axis that may be empty: matmul(x, y) -> slice(matmul(pad(x), pad(y))).

    Over an empty axis, these kernels leave in their result whatever its memory held.
    """
    shape = node.inputs[0].shape
    summed = (shape[-2 if node.params["transpose_a"] else -1],) if node.op == "matmul" else shape
    return pad_and_slice(b, node) if dims.may_be_empty(summed) else None


@NEVER_EMPTY.on("top")
def pad_empty_top(b: Builder, node: Node) -> list[Value] | None:
    """Pad rows that may be empty, as the kernel divides by their length: slice(top(pad(x)))."""
    (x,) = node.inputs
    return None if dims.at_least(x.shape[-1], 1) else pad_axes_and_slice(b, node, range(x.ndim))


@NEVER_EMPTY.on("transpose", "arg_extreme", "cumsum", "cumprod", *REDUCTIONS)
def pad_empty_transpose(b: Builder, node: Node) -> list[Value] | None:
    """Pad axes that may be empty: transpose(x) -> slice(transpose(pad(x))).

    Transpose divides by the leading sizes that stay in place, and the other kernels call it first.
    """
    (x,), params = node.inputs, node.params
    last = sorted(params.get("axes", [params["axis"]] if "axis" in params else []))
    kept = [axis for axis in range(x.ndim) if axis not in last]
    order = list(params.get("permutation", kept + last))

    def may_stay(axis: int) -> bool:
        """Whether the axis may keep its place once the kernel has dropped axes of size 1."""
        passing = set(range(axis)) ^ set(order[: order.index(axis)])
        return not any(dims.at_least(x.shape[other], 2) for other in passing)

    if order == sorted(order) or not any(
        may_stay(axis) and not dims.at_least(x.shape[axis], 1) for axis in kept
    ):
        return None
    return pad_axes_and_slice(b, node, range(x.ndim) if node.output.ndim == x.ndim else kept)


@FOR_WASM.on("matmul")
def untranspose_matmul(b: Builder, node: Node) -> Value | None:
    """Make transposes explicit: matmul(x, y, transpose_b) -> matmul(x, transpose(y)).

    Only a single matmul of untransposed matrices goes to XNNPACK; others take 20 times as long.
    """
    (left, right), result = node.inputs, node.output
    flags = node.params["transpose_a"], node.params["transpose_b"]
    if not any(flags) or result.dtype != dtypes.FLOAT32:
        return None
    if dims.for_one_example(math.prod(result.shape[:-2])) != 1:
        return None

    # Either the flagged operands are transposed, or the others and the result are. The second
    # spares a copy of weights that have another use, such as a tied embedding.
    flagged = [x for x, flag in zip(node.inputs, flags) if flag]
    others = [x for x, flag in zip(node.inputs, flags) if not flag]
    if _typical_size(*flagged) <= _typical_size(*others, result):
        return b.matmul(_swap_last_axes(b, left, flags[0]), _swap_last_axes(b, right, flags[1]))
    return _swap_last_axes(
        b, b.matmul(_swap_last_axes(b, right, not flags[1]), _swap_last_axes(b, left, not flags[0]))
    )


@FOR_WASM.on("matmul")
def split_matmul_by_head(b: Builder, node: Node) -> Value | None:
    """Split a batched matmul: matmul(q, k) -> concatenate(matmul(q[h], k[h]) for each head h).

    For one example each part is then a single matmul, which goes to XNNPACK.
    """
    result, flags = node.output, (node.params["transpose_a"], node.params["transpose_b"])
    stack = result.shape[:-2]
    if result.dtype != dtypes.FLOAT32 or not stack or not dims.is_static(heads := stack[-1]):
        return None
    if not 1 < heads <= _MOST_HEADS or dims.for_one_example(math.prod(stack[:-1])) != 1:
        return None
    if any(dims.may_be_empty(x.shape) for x in node.inputs):
        return None
    work = math.prod(node.inputs[0].shape[-2:]) * result.shape[-1]
    if dims.for_one_example(work) < _LEAST_WORK or any(x.const is not None for x in node.inputs):
        return None

    order = (result.ndim - 3, *range(result.ndim - 3), result.ndim - 2, result.ndim - 1)

    def parts(x: Value) -> list[Value]:
        """One slice for each head. Split would copy the whole array for each."""
        x = b.transpose(x, order)
        rows = (b.constant(head, np.int32) for head in range(heads))
        return [b.op("take_rows", x, row, shape=x.shape[1:]) for row in rows]

    operands = (parts(_swap_last_axes(b, x, flag)) for x, flag in zip(node.inputs, flags))
    shape = (*stack[:-1], *result.shape[-2:])
    results = [b.matmul(*pair) for pair in zip(*operands)]
    joined = b.op("concatenate", *results, shape=(heads * shape[0], *shape[1:]), dimension=0)
    return b.transpose(b.reshape(joined, (heads, *shape)), np.argsort(order))


@FOR_WASM.on("split")
def split_by_taking_rows(b: Builder, node: Node) -> list[Value] | None:
    """split(x) -> take_rows(x, i) for each part i, since Split copies the whole array for each."""
    (x,), count, part = node.inputs, len(node.outputs), node.output.shape
    if x.dtype != dtypes.FLOAT32 or node.params["axis"] or len(set(node.params["sizes"])) > 1:
        return None
    if count <= _MOST_PARTS or dims.may_be_empty(x.shape) or _typical_size(x) <= SMALL:
        return None
    row = part[1:] if part[0] == 1 and x.ndim > 1 else part
    if len(row) >= MAX_RANK:
        return None
    rows, indices = b.reshape(x, (count, *row)), (b.constant(i, np.int32) for i in range(count))
    return [b.reshape(b.op("take_rows", rows, i, shape=row), part) for i in indices]


@FOR_WASM.on("take")
def take_whole_rows(b: Builder, node: Node) -> Value | None:
    """Gather along the first axis: take(x, i) -> take_rows(x, i), between transposes if need be.

    GatherNd copies a row at once. GatherV2 locates every element, and takes 20 times as long.
    """
    (x, indices), result, axis = node.inputs, node.output, node.params["axis"]
    if x.dtype != dtypes.FLOAT32 or not 2 <= x.ndim <= MAX_RANK or indices.ndim > 1:
        return None
    # The kernel refuses an empty array, and on WebGL it never frees a tiny one.
    if dims.may_be_empty(x.shape) or _typical_size(x) <= SMALL:
        return None
    if math.prod(x.shape[:axis]) == 1:
        rows = b.reshape(x, x.shape[axis:])
        shape = result.shape[axis:]
        return b.reshape(b.op("take_rows", rows, indices, shape=shape), result.shape)
    # Transposes pay where much of the array is read, as in enlarging an image.
    if not indices.ndim or _typical_size(result) < _typical_size(x):
        return None
    order = [axis, *(other for other in range(x.ndim) if other != axis)]
    shape = tuple(result.shape[i] for i in order)
    rows = b.op("take_rows", b.transpose(x, order), indices, shape=shape)
    return b.transpose(rows, np.argsort(order))


@FOR_WASM.on("gelu")
def gelu_by_sigmoid(b: Builder, node: Node) -> Value | None:
    """gelu(x) = x * (1 + tanh(u)) / 2 -> x * logistic(2 * u), which takes a tenth of the time."""
    (x,) = node.inputs
    if not node.params["approximate"] or x.dtype != dtypes.FLOAT32:
        return None
    slope = 2 * np.sqrt(2 / np.pi)
    bend = b.op("mul", b.op("mul", x, x), b.constant(0.044715 * slope, x.dtype))
    gate = b.op("logistic", b.op("mul", x, b.op("add", bend, b.constant(slope, x.dtype))))
    return b.op("mul", x, gate)
