"""Storing quantised weights, and the operators that turn them into floats.

Weights that an integer kernel reads go through DequantizeLinear, which ONNX Runtime fuses into
that kernel. All others go through Cast and Mul, which it folds as it loads the model; it would run
a DequantizeLinear on every call.
"""

from collections import Counter

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.quantised_constants import INT4
from jax2tf.backends.common.subgraph import Operator, Tensor, constant
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.policy import INT4_OPSET
from jax2tf.ir.graph import Graph, Node
from jax2tf.quantise.recipe import INT8
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix

UINT8 = np.dtype(np.uint8)
# What uint8 adds to the values and the zero point of int8.
UINT8_OFFSET = 128


def to_floats(ctx: OnnxEmitter, x: Tensor, scales: Tensor, zero_point: int = 0) -> Tensor:
    """(x - zero_point) * scales, in operators that no runtime takes for quantisation."""
    x = ctx.cast(x, scales.dtype)
    if zero_point:
        x = ctx.step("Sub", x, constant(zero_point, x.dtype), shape=x.shape)
    return ctx.step("Mul", x, scales, shape=x.shape)


def dequantise(ctx: OnnxEmitter, x: Tensor, *parameters: Tensor, **attributes: int) -> Tensor:
    return ctx.step(
        "DequantizeLinear", x, *parameters, shape=x.shape, dtype=dtypes.FLOAT32, **attributes
    )


def _has_blocks(matrix: QuantisedMatrix) -> bool:
    return matrix.bits == 4 or matrix.scales.shape[1] > 1


def _layout(layer: Operator, matrix: QuantisedMatrix) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """A layer's weights as [out, *window, in], and the order in which it takes those axes."""
    window = layer.operands[1].shape[2:]
    shape, last = matrix.values.reshape(len(matrix.values), *window, -1).shape, len(window) + 1
    channels = (0, last) if layer.opcode == "Conv" else (last, 0)
    return shape, (*channels, *range(1, last))


def _layers_on_kernels(region: Graph, precision: QuantisedGraphs) -> set[Node]:
    """The region's own layers that ONNX Runtime can compute on integers."""
    layers = {node: precision.layers[node] for node in region.nodes if node in precision.layers}
    readers = Counter(id(layer.weights) for node, layer in layers.items() if node.op == "matmul")

    def has_kernel(node: Node, layer: QuantisedLayer) -> bool:
        if node in precision.integer:
            return node.op != "conv2d_transpose"
        # It does not fuse int4 weights that two layers read.
        is_fusable = layer.weights.bits == 8 or readers[id(layer.weights)] == 1
        return node.op == "matmul" and layer.is_dynamic and is_fusable

    return {x for x in layers if x.output.dtype == dtypes.FLOAT32 and has_kernel(x, layers[x])}


class QuantisedWeights:
    """Gives each matrix one stored form, which all its uses in all signatures share."""

    def __init__(self, precision: QuantisedGraphs) -> None:
        # The layers that an integer kernel computes.
        self.on_kernels: set[Node] = set()
        # The ids of the matrices that are stored as uint8, and with a row for each output.
        self._unsigned, self._by_rows = set[int](), set[int]()
        for graph in precision.graphs.values():
            for region in graph.regions():
                self.on_kernels |= _layers_on_kernels(region, precision)
                for node in filter(precision.layers.__contains__, region.nodes):
                    matrix = precision.layers[node].weights
                    self._choose_form(node, matrix, is_nested=region is not graph)

    def _choose_form(self, node: Node, matrix: QuantisedMatrix, *, is_nested: bool) -> None:
        if node not in self.on_kernels:
            if _has_blocks(matrix) or node.op in ("take", "take_rows"):
                self._by_rows.add(id(matrix))
        elif matrix.bits == 8:
            # On x86 without VNNI, the kernels for uint8 times int8 saturate at 16 bits.
            self._unsigned.add(id(matrix))
        elif is_nested:
            # ONNX Runtime fails to fuse int4 from an outer graph; a folded Transpose is local.
            self._by_rows.add(id(matrix))

    def for_kernel(self, ctx: OnnxEmitter, layer: Operator, matrix: QuantisedMatrix) -> Tensor:
        """The layer's weights, from a DequantizeLinear with a scale per channel or per block."""
        values = self._in_layout(ctx, layer, matrix, is_unsigned=matrix.bits == 8)
        if matrix.bits == 8:
            zero_points = constant(np.full(len(matrix.values), UINT8_OFFSET, UINT8))
            axis = int(layer.opcode != "Conv")
            return dequantise(ctx, values, constant(matrix.scales[:, 0]), zero_points, axis=axis)
        scales = self._transposed(ctx, matrix, _compact(matrix.scales), (1, 0))
        size = values.shape[0] // scales.shape[0]
        return dequantise(ctx, values, ctx.cast(scales, dtypes.FLOAT32), axis=0, block_size=size)

    def expanded(self, ctx: OnnxEmitter, layer: Operator, matrix: QuantisedMatrix) -> Tensor:
        """The layer's weights, for float arithmetic."""
        (shape, order), dtype = _layout(layer, matrix), layer.outputs[0].dtype
        if _has_blocks(matrix):
            return ctx.transpose(self.rows(ctx, matrix, None, shape[1:], dtype), order)
        is_unsigned = id(matrix) in self._unsigned
        values = self._in_layout(ctx, layer, matrix, is_unsigned=is_unsigned)
        scales = matrix.scales.reshape(-1, *[1] * (len(shape) - 1 - order.index(0)))
        return to_floats(ctx, values, constant(scales, dtype), UINT8_OFFSET * is_unsigned)

    def rows(
        self,
        ctx: OnnxEmitter,
        matrix: QuantisedMatrix,
        indices: Tensor | None,
        row_shape: tuple[int, ...],
        dtype: np.dtype,
    ) -> Tensor:
        """The rows at `indices`, or all rows, as floats. Only those are dequantised."""

        def in_blocks(x: Tensor) -> Tensor:
            block = (matrix.scales.shape[1], x.shape[1] // matrix.scales.shape[1])
            x = _reshape(ctx, x, 1, block)
            return ctx.step("Gather", x, indices, shape=(*indices.shape, *block)) if indices else x

        is_unsigned = id(matrix) in self._unsigned
        values = _integers(matrix, ctx.target.opset, is_unsigned=is_unsigned)
        values = ctx.cast(values, INT8) if values.dtype == INT4 else values  # Gather has no int4.
        scales = in_blocks(ctx.cast(_compact(matrix.scales), dtypes.FLOAT32))
        floats = to_floats(ctx, in_blocks(values), scales, UINT8_OFFSET * is_unsigned)
        return ctx.cast(_reshape(ctx, floats, len(floats.shape) - 2, row_shape), dtype)

    def _in_layout(
        self, ctx: OnnxEmitter, layer: Operator, matrix: QuantisedMatrix, *, is_unsigned: bool
    ) -> Tensor:
        shape, order = _layout(layer, matrix)
        values = _integers(matrix, ctx.target.opset, is_unsigned=is_unsigned)
        return self._transposed(ctx, matrix, ctx.reshape(values, shape), order)

    def _transposed(
        self, ctx: OnnxEmitter, matrix: QuantisedMatrix, x: Tensor, order: tuple[int, ...]
    ) -> Tensor:
        """A part of the matrix, transposed in the file, or as it loads if other uses read rows."""
        stored = ctx.transpose(x, order)
        if id(matrix) not in self._by_rows:
            return stored
        return ctx.step("Transpose", x, shape=stored.shape, perm=order)


def _integers(matrix: QuantisedMatrix, opset: int, *, is_unsigned: bool) -> Tensor:
    if is_unsigned:
        return constant(matrix.values.view(UINT8) ^ UINT8_OFFSET)
    dtype = INT4 if matrix.bits == 4 and opset >= INT4_OPSET else INT8
    return Tensor(matrix.values.shape, dtype, matrix.values)


def _compact(scales: np.ndarray) -> Tensor:
    """Scales in float16, if that holds them exactly."""
    with np.errstate(over="ignore"):
        halves = scales.astype(np.float16)
    return constant(halves if np.array_equal(halves, scales) else scales)


def _reshape(ctx: OnnxEmitter, x: Tensor, kept: int, sizes: tuple[int, ...]) -> Tensor:
    """Reshape all but the first `kept` axes, with an operator even if `x` is a constant."""
    return ctx.step("Reshape", x, ctx.vector([0] * kept + [*sizes]), shape=x.shape[:kept] + sizes)
