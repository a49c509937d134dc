"""Writing a chosen precision into a float subgraph, in the forms that LiteRT's kernels take."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.model import (
    INT4,
    Encoding,
    Operator,
    Option,
    Signature,
    Subgraph,
    Tensor,
    constant,
)
from jax2tf.backends.tflite.rules.layers import BIAS_PLACES
from jax2tf.dims import Shape
from jax2tf.quantise import rounding
from jax2tf.quantise.precision import Layer, Precision
from jax2tf.quantise.recipe import HALF
from jax2tf.quantise.rounding import Grid, QuantisedMatrix

INT8, INT16 = map(np.dtype, ("int8", "int16"))
_IN_BOTH = frozenset(
    """bias_add relu relu6 logistic tanh softmax add sub mul matmul mean max_pool avg_pool
    reshape transpose slice split concatenate pad_edges""".split()  # noqa: SIM905
)
# The ops, beside layers with weights, for which LiteRT has integer kernels.
INTEGER_OPS = {INT8: _IN_BOTH | {"hard_swish", "gelu"}, INT16: _IN_BOTH}
# Their results keep the operand's scale.
_KEEP_SCALE = frozenset(
    """RESHAPE TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V PAD PADV2 MAX_POOL_2D
    AVERAGE_POOL_2D""".split()  # noqa: SIM905
)
_FIXED_GRIDS = {
    **{(code, INT8): Grid(1 / 256, -128, INT8) for code in ("LOGISTIC", "SOFTMAX")},
    ("TANH", INT8): Grid(1 / 128, 0, INT8),
    **{(code, INT16): Grid(2**-15, 0, INT16) for code in ("LOGISTIC", "SOFTMAX", "TANH")},
}
_LARGEST_BIAS = 2**30


def encode(signature: Signature, precision: Precision) -> None:
    """In place, nested subgraphs included."""
    main = signature.subgraph
    for inner in list(main.nested()):
        _Encoder(inner, precision).run({}, {})
    ports = (precision.ports.get((main.name, side), {}) for side in ("inputs", "outputs"))
    sides = zip(ports, (signature.inputs, signature.outputs))
    _Encoder(main, precision).run(
        *({names.index(n): x for n, x in grids.items()} for grids, names in sides)
    )


def _on_grid(like: Tensor, grid: Grid, data: np.ndarray | None = None) -> Tensor:
    encoding = Encoding(np.array([grid.scale], np.float32), grid.zero)
    return Tensor(like.shape, grid.dtype, data, like.value, encoding)


def _grid_of(x: Tensor) -> Grid:
    assert x.encoding is not None
    return Grid(float(x.encoding.scales[0]), x.encoding.zero, x.dtype)


def _stored(coded: QuantisedMatrix, like: Tensor, *, channels_last: bool = False) -> Tensor:
    codes = (coded.codes.T if channels_last else coded.codes).reshape(like.shape)
    scales = coded.scales if coded.scales.shape[1] > 1 else coded.scales[:, 0]
    encoding = Encoding(scales, 0, len(like.shape) - 1 if channels_last else 0)
    return Tensor(like.shape, INT4 if coded.bits == 4 else INT8, codes, encoding=encoding)


class _Encoder:
    def __init__(self, subgraph: Subgraph, precision: Precision) -> None:
        self.subgraph, self.precision = subgraph, precision
        self.operators: list[Operator] = []
        # By the tensor of the float subgraph: its codes, and its floats where those have changed.
        self.codes: dict[tuple[Tensor, np.dtype], Tensor] = {}
        self.floats: dict[Tensor, Tensor] = {}
        self.only_coded: dict[Tensor, Tensor] = {}

    def run(self, inputs: dict[int, Grid], outputs: dict[int, Grid]) -> None:
        """The grids are those of the inputs and outputs that travel as codes, by position."""
        subgraph, precision = self.subgraph, self.precision
        for place, grid in inputs.items():
            x = subgraph.inputs[place]
            subgraph.inputs[place] = self._made_as_codes(x, grid)
            subgraph.inputs[place].name, x.name = x.name, ""
        for self.operator in subgraph.operators:
            operator, node = self.operator, self.operator.node
            layer = precision.layers.get(node) if node else None
            if node in precision.integer and operator.outputs[0].dtype == dtypes.FLOAT32:
                self._on_codes(operator, precision.integer[node], layer)
            elif layer and operator.code == "GATHER":
                self._look_up(operator, layer.weights)
            else:
                if layer and operator.code in BIAS_PLACES:
                    operator.inputs[1] = self._narrow_weights(operator, layer)
                operator.inputs = [x and self._as_floats(x) for x in operator.inputs]
                self.operators.append(operator)
        for place, y in enumerate(subgraph.outputs):
            if place not in outputs:
                subgraph.outputs[place] = self._as_floats(y)
                continue
            subgraph.outputs[place] = coded = self._as_codes(
                y, outputs[place].dtype, outputs[place]
            )
            coded.name, y.name = y.name, ""
        subgraph.operators = self.operators

    def _add(
        self, code: str, inputs: list[Tensor | None], output: Tensor, **options: Option
    ) -> Tensor:
        self.operators.append(Operator(code, inputs, [output], options))
        return output

    def _expanded(self, stored: Tensor) -> Tensor:
        """XNNPACK does this once, when it loads the model."""
        return self._add("DEQUANTIZE", [stored], Tensor(stored.shape, dtypes.FLOAT32))

    def _as_floats(self, x: Tensor) -> Tensor:
        if x in self.floats:
            return self.floats[x]
        if x in self.only_coded:
            self.floats[x] = self._add("DEQUANTIZE", [self.only_coded[x]], x)
        elif x.data is not None and x.value in self.precision.constants:
            if self.precision.constants[x.value] == HALF:
                stored = Tensor(x.shape, np.dtype(np.float16), x.data)
            else:
                coded = rounding.by_channel(x.data.reshape(-1, x.shape[-1]).T)
                stored = _stored(coded, x, channels_last=True)
            self.floats[x] = self._expanded(stored)
        return self.floats.get(x, x)

    def _narrow_weights(self, operator: Operator, layer: Layer) -> Tensor:
        (x, weights, *_), code = operator.inputs, operator.code
        assert x and weights
        stored = _stored(layer.weights, weights, channels_last=code == "DEPTHWISE_CONV_2D")
        if layer.is_dynamic and code == "FULLY_CONNECTED":
            operator.options["asymmetricQuantizeInputs"] = True
            return stored
        # XNNPACK has no such kernel for the other convolutions.
        if layer.is_dynamic and code == "CONV_2D" and x.shape[-1] == weights.shape[-1]:
            return stored
        if layer.weights.scales.shape[1] == 1:
            return self._expanded(stored)
        floats = self._by_blocks(layer.weights)
        if code == "DEPTHWISE_CONV_2D":
            matrix = self._reshaped(floats, layer.weights.codes.shape)
            turned = Tensor(matrix.shape[::-1], matrix.dtype)
            floats = self._add("TRANSPOSE", [matrix, constant([1, 0], np.int32)], turned)
        return self._reshaped(floats, weights.shape)

    def _reshaped(self, x: Tensor, shape: tuple[int, ...]) -> Tensor:
        return self._add("RESHAPE", [x, constant(shape, np.int32)], Tensor(shape, x.dtype))

    def _by_blocks(self, coded: QuantisedMatrix) -> Tensor:
        """With any scales and block size, for which there is no kernel."""
        codes = coded.codes.reshape(coded.scales.size, -1)
        unit = Encoding(np.ones(1, np.float32))
        numbers = self._expanded(
            Tensor(codes.shape, INT4 if coded.bits == 4 else INT8, codes, None, unit)
        )
        scales = constant(coded.scales.reshape(-1, 1))
        return self._add("MUL", [numbers, scales], Tensor(codes.shape, numbers.dtype))

    def _look_up(self, operator: Operator, coded: QuantisedMatrix) -> None:
        """Only the rows that are read are expanded. A tied embedding shares these codes."""
        (table, rows), (result,) = operator.inputs, operator.outputs
        assert table and rows
        scales, stored = coded.scales, _stored(coded, table)
        is_half = np.array_equal(scales, scales.astype(np.float16))
        if scales.shape[1] > 1 and not (coded.bits == 4 and is_half and len(table.shape) == 2):
            self._add("GATHER", [self._reshaped(self._by_blocks(coded), table.shape), rows], result)
            return
        if coded.bits == 4:
            count = math.prod(rows.shape)
            ids = self._add(
                "RESHAPE", [rows, constant([-1], np.int32)], Tensor((count,), rows.dtype)
            )
            found = self._add(
                "EMBEDDING_LOOKUP", [ids, stored], Tensor((count, *table.shape[1:]), result.dtype)
            )
            self._add("RESHAPE", [found, self._shape_of_rows(rows, table.shape[1:])], result)
            return
        ones = (1,) * (len(table.shape) - 1)
        # WebGPU misreads a table of int8 that has no scale.
        unit = Encoding(np.ones(1, np.float32))
        codes = Tensor(result.shape, INT8, encoding=unit)
        self._add("GATHER", [Tensor(table.shape, INT8, stored.data, encoding=unit), rows], codes)
        numbers = self._add("DEQUANTIZE", [codes], Tensor(result.shape, result.dtype))
        picked = Tensor((*rows.shape, *ones), result.dtype)
        self._add("GATHER", [constant(scales.reshape(-1, *ones)), rows], picked)
        self._add("MUL", [numbers, picked], result)

    def _shape_of_rows(self, rows: Tensor, row: Shape) -> Tensor:
        if sum(not dims.is_static(n) for n in rows.shape) < 2:
            return constant([n if dims.is_static(n) else -1 for n in (*rows.shape, *row)], np.int32)
        own = Tensor((len(rows.shape),), dtypes.INT32)
        self._add("SHAPE", [rows], own, outType=dtypes.INT32)
        whole = Tensor((len(rows.shape) + len(row),), dtypes.INT32)
        return self._add("CONCATENATION", [own, constant(row, np.int32)], whole)

    def _made_as_codes(self, x: Tensor, grid: Grid) -> Tensor:
        self.codes[x, grid.dtype] = self.only_coded[x] = _on_grid(x, grid)
        return self.only_coded[x]

    def _measured(self, x: Tensor, dtype: np.dtype) -> Grid:
        ranges, node = self.precision.ranges, self.operator.node
        assert node is not None
        # One tensor can stand for several values, as before and after a cast between halves.
        values = [x.value] if x.value and x.value in ranges else node.inputs
        lows, highs = zip(*(ranges[value] for value in values if value in ranges))
        return Grid.spanning(min(lows), max(highs), dtype)

    def _as_codes(self, x: Tensor, dtype: np.dtype, wanted: Grid | None = None) -> Tensor:
        if x.data is not None:
            grid = wanted or Grid.spanning(float(x.data.min()), float(x.data.max()), dtype)
            return _on_grid(x, grid, grid.codes(x.data))
        if (x, dtype) not in self.codes:
            coded = _on_grid(x, wanted or self._measured(x, dtype))
            self.codes[x, dtype] = self._add("QUANTIZE", [self._as_floats(x)], coded)
        if wanted is None or _grid_of(self.codes[x, dtype]) == wanted:
            return self.codes[x, dtype]
        return self._add("QUANTIZE", [self.codes[x, dtype]], _on_grid(x, wanted))

    def _on_codes(self, operator: Operator, dtype: np.dtype, layer: Layer | None) -> None:
        code, result = operator.code, operator.outputs[0]
        shared = self._measured(result, dtype) if code == "CONCATENATION" else None
        is_layer = layer is not None and code in BIAS_PLACES
        inputs = [
            self._as_codes(x, dtype, shared)
            if x and x.dtype == dtypes.FLOAT32 and not (is_layer and x.data is not None)
            else x
            for x in operator.inputs
        ]
        first = next(_grid_of(x) for x in inputs if x and x.encoding)
        if layer and is_layer:
            _encode_layer(code, inputs, layer, first)
        if code == "PADV2" and (value := operator.inputs[2]):  # It has to be on the data's scale.
            inputs[2] = self._as_codes(value, dtype, first)
        if dtype == INT16 and code in ("ADD", "SUB"):
            operator.options["potScaleInt16"] = False
        grid = first if code in _KEEP_SCALE else _FIXED_GRIDS.get((code, dtype))
        grid = grid or self._measured(result, dtype)
        operator.inputs = inputs
        operator.outputs = [self._made_as_codes(y, grid) for y in operator.outputs]
        self.operators.append(operator)


def _encode_layer(code: str, inputs: list[Tensor | None], layer: Layer, data: Grid) -> None:
    """A bias is at the scale of the products, and the weights' scale has to leave it room."""
    weights, bias, coded = inputs[1], inputs[place := BIAS_PLACES[code]], layer.weights
    assert weights is not None
    amounts = np.zeros(len(coded.codes)) + layer.shift + (0 if bias is None else bias.data)
    least = (np.abs(amounts)[:, None] / data.scale / _LARGEST_BIAS).astype(np.float32)
    if (least > coded.scales).any():
        scales = np.maximum(least, coded.scales)
        coded = QuantisedMatrix(np.rint(coded.numbers() / scales).astype(INT8), scales)
    inputs[1] = _stored(coded, weights, channels_last=code == "DEPTHWISE_CONV_2D")
    scales = coded.scales[:, 0] * np.float32(data.scale)
    codes = np.rint(amounts / scales).astype(np.int32 if data.dtype == INT8 else np.int64)
    inputs[place] = Tensor(codes.shape, codes.dtype, codes, encoding=Encoding(scales))
