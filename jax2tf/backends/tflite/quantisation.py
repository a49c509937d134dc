"""Rewrites float subgraphs to a chosen precision, in the forms that LiteRT's kernels take."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.quantised_constants import (
    INT4,
    INT8,
    INT16,
    integer_weights_and_bias,
    narrowed_constant,
    quantised_like,
    quantised_weights,
    quantiser_of,
)
from jax2tf.backends.common.subgraph import (
    Attribute,
    EntryPoint,
    Operator,
    QuantisationParameters,
    Subgraph,
    Tensor,
    constant,
)
from jax2tf.backends.tflite.opcodes import (
    ACTIVATION,
    BIAS_INDEX,
    POOLS,
    fits_constant_reshape,
    group,
    static_sizes,
)
from jax2tf.dims import Shape
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser

# The kernels whose results have the operand's scale, and those that prescribe one.
_KEEP_SCALE = POOLS | group("RESHAPE TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V PAD PADV2")
_FIXED_QUANTISERS = {
    **{(opcode, INT8): Quantiser(1 / 256, -128, INT8) for opcode in ("LOGISTIC", "SOFTMAX")},
    ("TANH", INT8): Quantiser(1 / 128, 0, INT8),
    **{(opcode, INT16): Quantiser(2**-15, 0, INT16) for opcode in ("LOGISTIC", "SOFTMAX", "TANH")},
}
_MULTIPLYING = {*BIAS_INDEX, "MUL", "BATCH_MATMUL"}
# A kernel multiplies its exact result by the ratio of that result's scale to its output's. From
# 128 on, some kernels refuse the model; at larger ratios others overflow or abort the process.
_LARGEST_RESCALE = 100
_UNIT_SCALE = QuantisationParameters(np.ones(1, np.float32))


def apply_precision(entry_point: EntryPoint, precision: QuantisedGraphs) -> None:
    """Rewrite an entry point and its nested subgraphs in place."""
    main = entry_point.subgraph
    for inner in list(main.nested()):
        _SubgraphQuantiser(inner, precision).run({}, {})

    def quantisers(side: str, names: list[str]) -> dict[int, Quantiser]:
        by_name = precision.ports.get((main.name, side), {})
        return {names.index(name): quantiser for name, quantiser in by_name.items()}

    _SubgraphQuantiser(main, precision).run(
        quantisers("inputs", entry_point.input_names),
        quantisers("outputs", entry_point.output_names),
    )


def _fits_float16(scales: np.ndarray) -> bool:
    return np.array_equal(scales, scales.astype(np.float16))


def _has_dense_kernel(matrix: QuantisedMatrix) -> bool:
    """Whether FULLY_CONNECTED takes these weights. Without XNNPACK, int4 needs four rows."""
    return matrix.bits == 8 or (len(matrix.values) >= 4 and _fits_float16(matrix.scales))


def _limit_rescale(quantiser: Quantiser, opcode: str, inputs: Sequence[Tensor | None]) -> Quantiser:
    """The quantiser for an operator's result, made coarser if it is far finer than the operands'.

    That costs no accuracy, since the exact result already moves in much larger steps.
    """
    scales = [float(x.quantisation.scales.max()) for x in inputs if x and x.quantisation]
    step = scales[0] * scales[1] if opcode in _MULTIPLYING else max(scales)
    if opcode == "MEAN" or step <= _LARGEST_RESCALE * quantiser.scale:  # A mean has finer steps.
        return quantiser
    return quantiser._replace(scale=float(np.float32(step / _LARGEST_RESCALE)))


class _SubgraphQuantiser:
    """Writes a subgraph's operators anew, with QUANTIZE and DEQUANTIZE where precisions meet."""

    def __init__(self, subgraph: Subgraph, precision: QuantisedGraphs) -> None:
        self._subgraph, self._precision = subgraph, precision
        self._operators: list[Operator] = []
        # By a tensor of the float subgraph: its quantised forms, the one that an integer kernel
        # gives in its place, and what a DEQUANTIZE has made of that or of a narrow constant.
        self._quantised: dict[tuple[Tensor, np.dtype], Tensor] = {}
        self._replaced: dict[Tensor, Tensor] = {}
        self._dequantised: dict[Tensor, Tensor] = {}

    def run(
        self, input_quantisers: Mapping[int, Quantiser], output_quantisers: Mapping[int, Quantiser]
    ) -> None:
        """The quantisers are those of the inputs and outputs that are quantised, by position."""
        subgraph = self._subgraph
        for place, quantiser in input_quantisers.items():
            x = subgraph.inputs[place]
            subgraph.inputs[place] = quantised = self._replace(x, quantiser)
            quantised.name, x.name = x.name, ""
        for self._operator in subgraph.operators:
            self._rewrite(self._operator)
        for place, y in enumerate(subgraph.outputs):
            if wanted := output_quantisers.get(place):
                subgraph.outputs[place] = quantised = self._as_integers(y, wanted.dtype, wanted)
                quantised.name, y.name = y.name, ""
            else:
                subgraph.outputs[place] = self._as_floats(y)
        subgraph.operators = self._operators

    def _rewrite(self, operator: Operator) -> None:
        node, precision = operator.node, self._precision
        layer = precision.layers.get(node) if node else None
        if node in precision.integer and operator.outputs[0].dtype == dtypes.FLOAT32:
            self._compute_on_integers(operator, precision.integer[node], layer)
        elif layer and operator.opcode == "GATHER":
            self._look_up(operator, layer.weights)
        else:
            if layer and operator.opcode in BIAS_INDEX:
                operator.inputs[1] = self._weights_for_float_data(operator, layer)
            operator.inputs = [x and self._as_floats(x) for x in operator.inputs]
            self._operators.append(operator)
            has_int4 = any(x.dtype == INT4 for x in operator.operands)
            if has_int4 and ACTIVATION in operator.attributes:
                self._unfuse_activation(operator)

    def _add(
        self, opcode: str, inputs: list[Tensor | None], output: Tensor, **attributes: Attribute
    ) -> Tensor:
        self._operators.append(Operator(opcode, inputs, [output], attributes))
        return output

    def _reshape(self, x: Tensor, shape: Shape) -> Tensor:
        sizes = constant(static_sizes(shape), np.int32)
        return self._add("RESHAPE", [x, sizes], Tensor(shape, x.dtype))

    # ---- Narrow weights under float arithmetic ----

    def _dequantise(self, x: Tensor) -> Tensor:
        """XNNPACK does this to a constant only once, when it loads the model."""
        return self._add("DEQUANTIZE", [x], Tensor(x.shape, dtypes.FLOAT32))

    def _dequantise_blocks(self, matrix: QuantisedMatrix) -> Tensor:
        """A row of floats per block. It serves any scales and block size, which no kernel does."""
        values = matrix.values.reshape(matrix.scales.size, -1)
        dtype = INT4 if matrix.bits == 4 else INT8
        floats = self._dequantise(Tensor(values.shape, dtype, values, None, _UNIT_SCALE))
        scales = constant(matrix.scales.reshape(-1, 1))
        return self._add("MUL", [floats, scales], Tensor(values.shape, floats.dtype))

    def _as_floats(self, x: Tensor) -> Tensor:
        if x not in self._dequantised:
            if x in self._replaced:
                self._dequantised[x] = self._add("DEQUANTIZE", [self._replaced[x]], x)
            elif x.data is not None and x.value in self._precision.constants:
                stored = narrowed_constant(x, self._precision.constants[x.value])
                self._dequantised[x] = self._dequantise(stored)
        return self._dequantised.get(x, x)

    def _weights_for_float_data(self, operator: Operator, layer: QuantisedLayer) -> Tensor:
        """Quantised weights where a kernel quantises its input as it runs; else expanded ones."""
        (x, weights, *_), opcode, matrix = operator.operands, operator.opcode, layer.weights
        stored = quantised_weights(matrix, weights, channels_last=opcode == "DEPTHWISE_CONV_2D")
        if layer.is_dynamic and opcode == "FULLY_CONNECTED" and _has_dense_kernel(matrix):
            if matrix.bits == 4:  # Always as blocks, since LiteRT 2.3 misreads a scale per row.
                stored.quantisation = QuantisationParameters(matrix.scales)
            operator.attributes["asymmetricQuantizeInputs"] = True
            return stored
        # XNNPACK has no such kernel for the other convolutions.
        if layer.is_dynamic and opcode == "CONV_2D" and x.shape[-1] == weights.shape[-1]:
            return stored
        if matrix.scales.shape[1] == 1:
            return self._dequantise(stored)
        floats = self._dequantise_blocks(matrix)
        if opcode == "DEPTHWISE_CONV_2D":
            rows = self._reshape(floats, matrix.values.shape)
            columns = Tensor(rows.shape[::-1], rows.dtype)
            floats = self._add("TRANSPOSE", [rows, constant([1, 0], np.int32)], columns)
        return self._reshape(floats, weights.shape)

    def _unfuse_activation(self, layer: Operator) -> None:
        """Make it a separate operator: up to LiteRT 2.3, the builtin int4 kernel mishandles it."""
        (result,), opcode = layer.outputs, str(layer.attributes.pop(ACTIVATION))
        layer.outputs = [Tensor(result.shape, result.dtype)]
        self._operators.append(Operator(opcode, [*layer.outputs], [result], node=layer.node))

    def _look_up(self, gather: Operator, matrix: QuantisedMatrix) -> None:
        """Gather rows of a quantised table, and their scales, and multiply those.

        No kernel applies the scales, since LiteRT 1.3 ignores those of blocks without an error.
        """
        (table, rows), (result,) = gather.operands, gather.outputs
        stored, blocks = quantised_weights(matrix, table), matrix.scales.shape[1]
        stored.quantisation = _UNIT_SCALE  # WebGPU misreads a table that has no scale.
        if blocks == 1 and matrix.bits == 8:
            by_row = constant(matrix.scales.reshape(-1, *[1] * (len(table.shape) - 1)))
            self._add("MUL", [self._rows(stored, rows), self._rows(by_row, rows)], result)
            return
        count = math.prod(rows.shape)
        ids = self._add("RESHAPE", [rows, constant([-1], np.int32)], Tensor((count,), rows.dtype))
        in_blocks = (count, blocks, matrix.values.shape[1] // blocks)
        values, scales = self._reshape(self._rows(stored, ids), in_blocks), matrix.scales[..., None]
        # In float16 they share their buffer with a tied layer's.
        halves = Tensor(scales.shape, np.dtype(np.float16), scales)
        floats = self._dequantise(halves) if _fits_float16(scales) else constant(scales)
        factors = self._rows(floats, ids)
        found = self._add("MUL", [values, factors], Tensor(in_blocks, result.dtype))
        self._add("RESHAPE", [found, self._shape_of_rows(rows, result.shape)], result)

    def _rows(self, table: Tensor, rows: Tensor) -> Tensor:
        """Rows of a table, as floats."""
        found = Tensor((*rows.shape, *table.shape[1:]), dtypes.FLOAT32)
        if table.dtype == INT4:
            return self._add("EMBEDDING_LOOKUP", [rows, table], found)
        found.dtype, found.quantisation = table.dtype, table.quantisation
        self._add("GATHER", [table, rows], found)
        return self._dequantise(found) if found.quantisation else found

    def _shape_of_rows(self, rows: Tensor, shape: Shape) -> Tensor:
        """The operand that reshapes to `shape`, which starts with the shape of `rows`."""
        if fits_constant_reshape(shape):
            return constant(static_sizes(shape), np.int32)
        leading, rank = Tensor((len(rows.shape),), dtypes.INT32), len(rows.shape)
        self._add("SHAPE", [rows], leading, outType=dtypes.INT32)
        whole = Tensor((len(shape),), dtypes.INT32)
        return self._add("CONCATENATION", [leading, constant(shape[rank:], np.int32)], whole)

    # ---- Integer arithmetic ----

    def _replace(self, x: Tensor, quantiser: Quantiser) -> Tensor:
        """A quantised tensor that is given or computed in place of `x`."""
        self._quantised[x, quantiser.dtype] = self._replaced[x] = quantised_like(x, quantiser)
        return self._replaced[x]

    def _calibrated_quantiser(self, x: Tensor, dtype: np.dtype) -> Quantiser:
        ranges, node = self._precision.ranges, self._operator.node
        assert node is not None
        # One tensor can stand for several values, as before and after a cast between halves.
        values = [x.value] if x.value and x.value in ranges else node.inputs
        lows, highs = zip(*(ranges[value] for value in values if value in ranges))
        return Quantiser.for_range(min(lows), max(highs), dtype)

    def _as_integers(self, x: Tensor, dtype: np.dtype, wanted: Quantiser | None = None) -> Tensor:
        if x.data is not None:
            low, high = float(x.data.min()), float(x.data.max())
            return quantised_like(x, wanted or Quantiser.for_range(low, high, dtype))
        if (x, dtype) not in self._quantised:
            result = quantised_like(x, wanted or self._calibrated_quantiser(x, dtype))
            self._quantised[x, dtype] = self._add("QUANTIZE", [self._as_floats(x)], result)
        quantised = self._quantised[x, dtype]
        if wanted is None or quantiser_of(quantised) == wanted:
            return quantised
        return self._add("QUANTIZE", [quantised], quantised_like(x, wanted))

    def _compute_on_integers(
        self, operator: Operator, dtype: np.dtype, layer: QuantisedLayer | None
    ) -> None:
        opcode, result = operator.opcode, operator.outputs[0]
        shared = self._calibrated_quantiser(result, dtype) if opcode == "CONCATENATION" else None
        layer = layer if opcode in BIAS_INDEX else None
        inputs = [
            self._as_integers(x, dtype, shared)
            if x and x.dtype == dtypes.FLOAT32 and not (layer and x.data is not None)
            else x
            for x in operator.inputs
        ]
        input_quantiser = next(quantiser_of(x) for x in inputs if x and x.quantisation)
        if layer:
            bias, channels_last = BIAS_INDEX[opcode], opcode == "DEPTHWISE_CONV_2D"
            matrix, inputs[bias] = integer_weights_and_bias(layer, inputs[bias], input_quantiser)
            inputs[1] = quantised_weights(matrix, operator.operands[1], channels_last=channels_last)
        if opcode == "PADV2":  # The padding value has to be on the data's scale.
            inputs[2] = self._as_integers(operator.operands[2], dtype, input_quantiser)
        if dtype == INT16 and opcode in ("ADD", "SUB"):
            operator.attributes["potScaleInt16"] = False
        quantiser = (
            input_quantiser if opcode in _KEEP_SCALE else _FIXED_QUANTISERS.get((opcode, dtype))
        )
        quantiser = quantiser or _limit_rescale(
            self._calibrated_quantiser(result, dtype), opcode, inputs
        )
        operator.inputs = inputs
        operator.outputs = [self._replace(y, quantiser) for y in operator.outputs]
        self._operators.append(operator)
