"""Rewrites that turn stacks of experts' weights into dense layers and tables, which int4 needs."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.quantise.weights import is_large

UNSTACK_EXPERTS = Rewrites()
_MOST_EXPERTS = 256


def _stack(x: Value) -> np.ndarray | None:
    """The array of a constant that is a stack of matrices, each large enough to quantise."""
    if x.const is None or x.ndim < 3 or not x.const.size or not dtypes.is_float(x.dtype):
        return None
    return x.const if is_large(x.const[(0,) * (x.ndim - 2)]) else None


@UNSTACK_EXPERTS.on("matmul")
def split_batched_matmul(b: Builder, node: Node) -> Value | None:
    """One dense layer for each expert: matmul(x, w) -> stack(matmul(x[e], w[e]) for each e)."""
    (x, w), result = node.inputs, node.output
    if (stack := _stack(w)) is None or x.const is not None or x.shape[:-2] != w.shape[:-2]:
        return None
    if (count := math.prod(stack.shape[:-2])) > _MOST_EXPERTS:
        return None
    x = b.reshape(x, (count, *x.shape[-2:]))
    x = b.transpose(x, (0, 2, 1)) if node.params["transpose_a"] else x
    parts = []
    for e, matrix in enumerate(stack.reshape(count, *stack.shape[-2:])):
        rows = b.reshape(b.slice(x, (e, 0, 0), (1, *x.shape[1:])), x.shape[1:])
        y = b.matmul(rows, b.constant(matrix, like=w), transpose_b=node.params["transpose_b"])
        parts.append(b.reshape(y, (1, *y.shape)))
    joined = b.op("concatenate", *parts, shape=(count, *result.shape[-2:]), dimension=0)
    return b.reshape(joined, result.shape)


@UNSTACK_EXPERTS.on("matmul")
def move_experts_right(b: Builder, node: Node) -> Value | None:
    """matmul(w, x) -> transpose(matmul(transpose(x), transpose(w)))."""
    (w, x), rank = node.inputs, node.output.ndim
    if _stack(w) is None or x.const is not None or x.shape[:-2] != w.shape[:-2]:
        return None
    swapped = b.matmul(x, w, not node.params["transpose_b"], not node.params["transpose_a"])
    return b.transpose(swapped, (*range(rank - 2), rank - 1, rank - 2))


@UNSTACK_EXPERTS.on("take")
def flatten_routed_table(b: Builder, node: Node) -> Value | None:
    """Look experts up in a matrix: take(w[E, K, N], i) -> reshape(take(w[E, K * N], i))."""
    w, indices = node.inputs
    if (stack := _stack(w)) is None or node.params["axis"] != 0:
        return None
    table = b.constant(stack.reshape(len(stack), -1), like=w)
    rows = b.op("take", table, indices, shape=(*indices.shape, table.shape[1]), axis=0)
    return b.reshape(rows, node.output.shape)


@UNSTACK_EXPERTS.on("slice")
def fold_expert_slice(b: Builder, node: Node) -> Value | None:
    """Give an expert that Python code picks its own constant: slice(w, e) -> w[e]."""
    (w,), starts = node.inputs, node.params["start_indices"]
    if (stack := _stack(w)) is None or node.output.shape != (1, *w.shape[1:]):
        return None
    return b.constant(stack[starts[0]][None], like=w) if dims.is_static(*starts) else None
