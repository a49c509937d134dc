"""Rewrites float subgraphs to a chosen precision, in the forms that LiteRT's kernels take."""

import math
from collections.abc import Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.quantised_constants import (
    INT4,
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
from jax2tf.backends.tflite.integer_kernels import (
    KEEP_SCALE,
    SHARE_SCALE,
    IntegerKernels,
    as_quantised,
    can_pool,
)
from jax2tf.backends.tflite.opcodes import (
    ACTIVATION,
    BIAS_INDEX,
    COMPARISONS,
    fits_constant_reshape,
    static_sizes,
)
from jax2tf.dims import Shape
from jax2tf.ir.graph import Node
from jax2tf.quantise.curves import Curve
from jax2tf.quantise.recipe import INT8, INT16
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser

_FILLING = ("FILL", "BROADCAST_TO", "RESHAPE")
_UNIT_SCALE = QuantisationParameters(np.ones(1, np.float32))


def apply_precision(entry_point: EntryPoint, precision: QuantisedGraphs) -> None:
    """Rewrite an entry point and its nested subgraphs in place."""
    main = entry_point.subgraph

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


class _SubgraphQuantiser:
    """Writes a subgraph's operators anew, with QUANTIZE and DEQUANTIZE where precisions meet."""

    def __init__(self, subgraph: Subgraph, precision: QuantisedGraphs) -> None:
        self._subgraph, self._precision = subgraph, precision
        self._operators: list[Operator] = []
        # By a tensor of the float subgraph: its quantised forms, the one that an integer kernel
        # gives in its place, and what a DEQUANTIZE has made of that or of a narrow constant.
        self._quantised: dict[tuple[Tensor, Quantiser], Tensor] = {}
        self._replaced: dict[Tensor, Tensor] = {}
        self._dequantised: dict[Tensor, Tensor] = {}
        self._node: Node | None = None
        self._producers = subgraph.producers()
        self._by_value = {x.value: x for x in (*subgraph.inputs, *self._producers)}

    def run(
        self, input_quantisers: Mapping[int, Quantiser], output_quantisers: Mapping[int, Quantiser]
    ) -> None:
        """The quantisers are those of the inputs and outputs that are quantised, by position."""
        subgraph = self._subgraph
        for place, quantiser in input_quantisers.items():
            x = subgraph.inputs[place]
            subgraph.inputs[place] = self._replaced[x] = quantised = quantised_like(x, quantiser)
            quantised.name, x.name = x.name, ""
        for operator in subgraph.operators:
            self._node = operator.node
            self._rewrite(operator)
        for place, y in enumerate(subgraph.outputs):
            if wanted := output_quantisers.get(place):
                subgraph.outputs[place] = quantised = self._as_integers(y, wanted.dtype, wanted)
                quantised.name, y.name = y.name or quantised.name, ""
            else:
                subgraph.outputs[place] = self._as_floats(y)
        subgraph.operators = self._operators
        subgraph.prune()

    def _rewrite(self, operator: Operator) -> None:
        node, precision = operator.node, self._precision
        layer = precision.layers.get(node) if node else None
        (x, *_), y = operator.operands, operator.outputs[0]
        has_floats = any(each.dtype == dtypes.FLOAT32 for each in (*operator.operands, y))
        if y.value and y.value in precision.curves:
            self._replaced[y] = self._follow_curve(y, precision.curves[y.value])
        elif operator.opcode in ("WHILE", "IF"):
            self._call_regions(operator)
        elif operator.opcode == "SHAPE":
            operator.inputs = [self._replaced.get(x, x)]
            self._operators.append(operator)
        elif has_floats and node in precision.integer and node.output not in precision.curves:
            self._compute_on_integers(operator, precision.integer[node], layer)
        elif precision.is_integer_only and (source := self._copied(operator)):
            self._replaced[y] = self._kernels.reshape(source, y.shape, like=source)
        elif (
            precision.is_integer_only
            and operator.opcode in ("NEG", "SELECT_V2")
            and y.dtype == dtypes.INT32
        ):
            self._kernels.on_indices(operator)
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

    def _copied(self, operator: Operator) -> Tensor | None:
        """The quantised tensor of which the operator gives an output of its own, if it does.

        SELECT only voids an output after a failed check, for LiteRT.js, which takes no int8 one.
        """
        place = {"RESHAPE": 0, "SELECT": 2}.get(operator.opcode)
        if place is None or operator.operands[place].shape != operator.outputs[0].shape:
            return None
        return self._replaced.get(operator.operands[place])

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

    @property
    def _kernels(self) -> IntegerKernels:
        return IntegerKernels(self._operators, self._node)

    def _calibrated_quantiser(self, x: Tensor, dtype: np.dtype) -> Quantiser:
        ranges, node = self._precision.ranges, self._node
        # One tensor can stand for several values, as before and after a cast between halves.
        values = [x.value] if x.value and x.value in ranges else node.inputs if node else []
        lows, highs = zip(*(ranges[value][dtype] for value in values if value in ranges))
        return Quantiser.for_range(min(lows), max(highs), dtype)

    def _filler(self, x: Tensor) -> Tensor | None:
        """The float constant that `x` is only a copy or a broadcast of."""
        producer = self._producers.get(x)
        if x.dtype != dtypes.FLOAT32 or not producer or producer.opcode not in _FILLING:
            return None
        source = producer.operands[producer.opcode == "FILL"]
        return source if source.data is not None else self._filler(source)

    def _as_integers(self, x: Tensor, dtype: np.dtype, wanted: Quantiser | None = None) -> Tensor:
        if x.data is not None:
            return quantised_like(x, wanted) if wanted else as_quantised(x, dtype)
        if x not in self._replaced and (filler := self._filler(x)):
            producer, wanted = (
                self._producers[x],
                wanted or quantiser_of(as_quantised(filler, dtype)),
            )
            inputs = self._operands(producer, dtype, wanted)
            return self._kernels.compute(producer, inputs, wanted)[0]
        source = self._replaced.get(x)
        if source and source.dtype == dtype and wanted in (None, quantiser_of(source)):
            return source
        wanted = wanted or self._calibrated_quantiser(x, dtype)
        if (x, wanted) not in self._quantised:
            self._quantised[x, wanted] = self._kernels.requantise(source or x, wanted)
            self._quantised[x, wanted].value = x.value
        return self._quantised[x, wanted]

    def _operands(
        self, operator: Operator, dtype: np.dtype, shared: Quantiser | None = None
    ) -> list[Tensor]:
        return [
            self._as_integers(x, dtype, shared) if x.dtype == dtypes.FLOAT32 else x
            for x in operator.operands
        ]

    def _compute_on_integers(
        self, operator: Operator, dtype: np.dtype, layer: QuantisedLayer | None
    ) -> None:
        opcode, (x, *others) = operator.opcode, operator.operands
        if opcode.startswith(("REDUCE_M", "ARG_M")) and not can_pool(x, others[0]):
            dtype = INT8
        if opcode.startswith("ARG_M"):
            self._kernels.arg_extreme(operator, self._as_integers(x, dtype))
        elif opcode in COMPARISONS:
            self._compare(operator, dtype)
        else:
            for y, result in zip(operator.outputs, self._integer_results(operator, dtype, layer)):
                self._replaced[y], result.value = result, result.value or y.value

    def _integer_results(
        self, operator: Operator, dtype: np.dtype, layer: QuantisedLayer | None
    ) -> list[Tensor]:
        opcode, (x, *others), y = operator.opcode, operator.operands, operator.outputs[0]
        is_kept = opcode in KEEP_SCALE and x in self._replaced and self._replaced[x].dtype == dtype
        wanted = (
            quantiser_of(self._replaced[x]) if is_kept else self._calibrated_quantiser(y, dtype)
        )
        kernels = self._kernels
        if layer and opcode in BIAS_INDEX:
            inputs = [
                self._as_integers(each, dtype)
                if each and each.dtype == dtypes.FLOAT32 and each.data is None
                else each
                for each in operator.inputs
            ]
            return [kernels.layer(opcode, inputs, y.shape, wanted, layer, operator.attributes)]
        if opcode == "CAST":
            return [kernels.from_whole_numbers(x, wanted)]
        if opcode == "GATHER" and dtype == INT16:
            table = x if x.data is not None else self._as_integers(x, dtype)
            return [kernels.gather(operator, table, wanted)]
        if opcode == "DIV":  # By a constant.
            operator.opcode, operator.inputs[1] = "MUL", constant(1 / np.asarray(others[0].data))
        if opcode == "BATCH_MATMUL":  # XNNPACK takes a constant only with a zero point of 0.
            operator.inputs = [
                each if each.data is None else as_quantised(each, dtype, symmetric=True)
                for each in operator.operands
            ]
        # The value that pads an array has to be on its scale.
        is_shared = opcode in SHARE_SCALE or opcode == "PADV2"
        operands = self._operands(operator, dtype, wanted if is_shared else None)
        return kernels.compute(operator, operands, wanted)

    def _compare(self, operator: Operator, dtype: np.dtype) -> None:
        """Two computed values are brought to a scale that holds both. A constant stays exact."""
        computed = [x for x in operator.operands if x.data is None]
        shared = self._calibrated_quantiser(operator.outputs[0], dtype)
        if len(computed) == 1:
            shared = quantiser_of(self._as_integers(computed[0], dtype))
        operands = [
            self._as_integers(x, dtype, shared) if x in computed else x for x in operator.operands
        ]
        self._kernels.compare(operator, operands, shared)

    def _follow_curve(self, y: Tensor, curve: Curve) -> Tensor:
        value = curve.argument
        while value not in self._by_value:  # A cast between floats has no tensor of its own.
            assert value.node is not None
            value = value.node.inputs[0]
        x = self._as_integers(self._by_value[value], INT16)
        return self._kernels.curve(x, curve, self._calibrated_quantiser(y, INT16))

    def _call_regions(self, operator: Operator) -> None:
        """Rewrite a loop or a branch, whose regions take all operands but a branch's first."""
        is_loop, carried = operator.opcode == "WHILE", self._precision.carried
        # A loop's further results, which have no value, are what it reads from outside.
        own = [y.value for y in operator.outputs if y.value]
        results = {place: carried[value] for place, value in enumerate(own) if value in carried}
        arguments: dict[int, Quantiser] = {}
        for place, x in enumerate(operator.operands[not is_loop :]):
            if is_loop and place < len(own):
                x = self._as_integers(x, to.dtype, to) if (to := results.get(place)) else x
            elif self._precision.is_integer_only:
                x = self._as_integers(x, INT16) if self._filler(x) else self._replaced.get(x, x)
            if x is not operator.inputs[place + (not is_loop)]:
                arguments[place] = quantiser_of(x)
            operator.inputs[place + (not is_loop)] = self._as_floats(x)
        results = arguments if is_loop else results
        for name, region in operator.attributes.items():
            assert isinstance(region, Subgraph)
            outputs = {} if name == "condSubgraphIndex" else results
            _SubgraphQuantiser(region, self._precision).run(arguments, outputs)
        for place, quantiser in results.items():
            y = operator.outputs[place]
            operator.outputs[place] = self._replaced[y] = quantised_like(y, quantiser)
        self._operators.append(operator)
