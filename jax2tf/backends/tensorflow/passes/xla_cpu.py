"""Rewrites that XLA runs faster on a CPU. They may not suit a GPU, so they are timed."""

import functools
import itertools

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.fold import is_own_constant

_FOR_CPU = Rewrites()
_MOST_TAPS = 49
_MOST_ROWS = 16
_FEWEST_WEIGHTS = 2**14


def rewrite_for_xla_cpu(graph: Graph) -> Graph:
    """Apply these rewrites to a graph that is legal under XLA. It stays legal."""
    return rewrite(graph, _FOR_CPU)


def has_cpu_form(graph: Graph) -> bool:
    """Whether `rewrite_for_xla_cpu` would change the graph."""
    return any(_is_small_depthwise(n) or _is_pointwise(n) or _has_few_rows(n) for n in graph.walk())


def _is_small_depthwise(node: Node) -> bool:
    # Half floats would be rounded after every term.
    if node.op != "depthwise_conv2d" or node.output.dtype not in dtypes.FLOATS:
        return False
    x, weights = node.inputs
    if not dims.is_static(*x.shape[1:], *weights.shape):
        return False
    height, width, _, multiplier = weights.shape
    return bool(multiplier == 1 and height * width <= _MOST_TAPS)


@_FOR_CPU.on("depthwise_conv2d")
def expand_depthwise_conv(b: Builder, node: Node) -> Value | None:
    """depthwise_conv2d(x, w) -> the sum of slice(x) * w[i, j] over the window.

    XLA makes that one vectorised loop with the bias and activation; its own is ten times slower.
    """
    if not _is_small_depthwise(node):
        return None
    (x, weights), shape = node.inputs, node.output.shape
    strides, dilations = node.params["strides"], node.params["dilations"]
    padding, phases = [], []
    for axis, (stride, dilation) in enumerate(zip(strides, dilations), 1):
        reach = (weights.shape[axis - 1] - 1) * dilation
        missing = max((shape[axis] - 1) * stride + reach + 1 - x.shape[axis], 0)
        # A whole number of strides, so that a strided read is a plain slice of a reshape.
        periods = max(shape[axis] + reach // stride, -(-(x.shape[axis] + missing // 2) // stride))
        padding.append((missing // 2, periods * stride - x.shape[axis] - missing // 2))
        phases += [periods, stride]
    if any(map(any, padding)):
        x = b.pad(x, [(0, 0), *padding, (0, 0)])
    # Without the fence, XLA computes the padded input again for every term.
    x = b.reshape(b.op("fence", x), (shape[0], *phases, shape[3]))
    terms = []
    for row, column in itertools.product(*map(range, weights.shape[:2])):
        down, across = (divmod(i * d, s) for i, d, s in zip((row, column), dilations, strides))
        pixels = b.slice(x, (0, *down, *across, 0), (shape[0], shape[1], 1, shape[2], 1, shape[3]))
        tap = b.slice(weights, (row, column, 0, 0), (1, 1, shape[3], 1))
        terms.append(b.op("mul", b.reshape(pixels, shape), b.reshape(tap, (1, 1, 1, shape[3]))))
    return functools.reduce(functools.partial(b.op, "add"), terms)


def _is_pointwise(node: Node) -> bool:
    if node.op != "conv2d" or node.params["strides"] != (1, 1):
        return False
    x, weights = node.inputs
    return weights.shape[:3] == (1, 1, x.shape[3]) and x.shape[:3] == node.output.shape[:3]


@_FOR_CPU.on("conv2d")
def pointwise_conv_to_matmul(b: Builder, node: Node) -> Value | None:
    """conv2d(x, w[1, 1]) -> reshape(matmul(reshape(x), w))."""
    if not _is_pointwise(node):
        return None
    x, weights = node.inputs
    rows = x.shape[0] * x.shape[1] * x.shape[2]
    result = b.matmul(b.reshape(x, (rows, x.shape[3])), b.reshape(weights, weights.shape[2:]))
    return b.reshape(result, node.output.shape)


def _has_few_rows(node: Node) -> bool:
    """Whether it is a matmul of a few rows with large weights, as in a step of decoding."""
    if node.op != "matmul" or node.output.ndim != 2 or any(node.params.values()):
        return False
    weights, rows = node.inputs[1], node.output.shape[0]
    if not is_own_constant(weights) or dims.static_size(weights.shape) < _FEWEST_WEIGHTS:
        return False
    return (
        len(dims.variables([rows])) < 2 and rows != 1 and dims.for_one_example(rows) <= _MOST_ROWS
    )


@_FOR_CPU.on("matmul")
def move_weights_left(b: Builder, node: Node) -> Value | None:
    """matmul(x, w) -> transpose(matmul(w.T, x.T)): XLA repacks its right operand at each call."""
    if not _has_few_rows(node):
        return None
    x, weights = node.inputs
    turned = b.constant(np.transpose(np.asarray(weights.const)))
    result = b.matmul(turned, x, transpose_b=True)
    # Without the fence, XLA swaps the operands back.
    return b.transpose(b.op("fence", result), (1, 0))
