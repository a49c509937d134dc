"""Operators on int8 and int16 tensors, in forms that LiteRT and TFLite Micro both get right.

Where either lacks a kernel, as Micro does for a maximum or a lookup in int16, others stand in.
"""

import math
from collections.abc import Mapping, Sequence

import jax.numpy as jnp
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.quantised_constants import (
    integer_weights_and_bias,
    quantised_like,
    quantised_weights,
    quantiser_of,
)
from jax2tf.backends.common.subgraph import Attribute, Operator, Tensor, constant
from jax2tf.backends.tflite.opcodes import (
    ACTIVATION,
    BIAS_INDEX,
    POOLS,
    fits_constant_reshape,
    group,
    static_sizes,
)
from jax2tf.dims import Shape
from jax2tf.ir.graph import Node
from jax2tf.quantise import rounding
from jax2tf.quantise.curves import Curve
from jax2tf.quantise.recipe import INT8, INT16
from jax2tf.quantise.result import QuantisedLayer
from jax2tf.quantise.rounding import Quantiser

# The kernels whose operands all have the scale of their result, and those that pass on the first's.
SHARE_SCALE = group("CONCATENATION SELECT_V2 DYNAMIC_UPDATE_SLICE MAXIMUM MINIMUM")
KEEP_SCALE = POOLS | group(
    """RESHAPE TRANSPOSE SLICE STRIDED_SLICE SPLIT SPLIT_V PAD PADV2 BROADCAST_TO FILL REVERSE_V2
    GATHER REDUCE_MAX REDUCE_MIN RELU6"""
)
_FIXED_QUANTISERS = {
    **{(opcode, INT8): Quantiser(1 / 256, -128, INT8) for opcode in ("LOGISTIC", "SOFTMAX")},
    ("TANH", INT8): Quantiser(1 / 128, 0, INT8),
    **{(opcode, INT16): Quantiser(2**-15, 0, INT16) for opcode in ("LOGISTIC", "SOFTMAX", "TANH")},
}
_MULTIPLYING = {*BIAS_INDEX, "MUL", "BATCH_MATMUL"}
# A kernel multiplies its exact result by the ratio of that result's scale to its output's. From
# 128 on, some kernels refuse the model; at larger ratios others overflow or abort the process.
_LARGEST_RESCALE = 100
# Of a concatenation on Micro.
_MOST_PARTS = 10


def as_quantised(x: Tensor, dtype: np.dtype, *, symmetric: bool = False) -> Tensor:
    """A float constant on the scale that fits it."""
    assert x.data is not None
    low, high = float(x.data.min(initial=0)), float(x.data.max(initial=0))
    if symmetric and dtype == INT8:
        return quantised_like(x, Quantiser(float(np.float32(max(-low, high) / 127 or 1)), 0, dtype))
    return quantised_like(x, Quantiser.for_range(low, high, dtype))


def _limit_rescale(quantiser: Quantiser, opcode: str, inputs: Sequence[Tensor | None]) -> Quantiser:
    """The quantiser for an operator's result, made coarser if it is far finer than the operands'.

    That costs no accuracy, since the exact result already moves in much larger steps.
    """
    scales = [float(x.quantisation.scales.max()) for x in inputs if x and x.quantisation]
    step = scales[0] * scales[1] if opcode in _MULTIPLYING else max(scales)
    if opcode == "MEAN" or step <= _LARGEST_RESCALE * quantiser.scale:  # A mean has finer steps.
        return quantiser
    return quantiser._replace(scale=float(np.float32(step / _LARGEST_RESCALE)))


def _tensor(shape: Shape, quantiser: Quantiser) -> Tensor:
    return quantised_like(Tensor(shape, dtypes.FLOAT32), quantiser)


def _number(value: float, dtype: np.dtype) -> Tensor:
    return as_quantised(constant(value, np.float32), dtype)


def _ints(values: Sequence[int]) -> Tensor:
    return constant(values, np.int32)


def _axes(x: Tensor) -> list[int]:
    assert x.data is not None
    return list(map(int, x.data.flat))


class IntegerKernels:
    """Appends the operators for one node. `wanted` is the quantiser that suits a result."""

    def __init__(self, operators: list[Operator], node: Node | None) -> None:
        self._operators, self._node = operators, node

    def _add(
        self, opcode: str, inputs: Sequence[Tensor | None], result: Tensor, **attributes: Attribute
    ) -> Tensor:
        self._operators.append(Operator(opcode, [*inputs], [result], attributes, self._node))
        return result

    def kernel(
        self,
        opcode: str,
        inputs: Sequence[Tensor | None],
        shape: Shape,
        wanted: Quantiser,
        **attributes: Attribute,
    ) -> Tensor:
        """One operator, on the scale that it prescribes or else as near to `wanted` as it can."""
        if opcode not in KEEP_SCALE | SHARE_SCALE:
            fixed = _FIXED_QUANTISERS.get((opcode, wanted.dtype))
            wanted = fixed or _limit_rescale(wanted, opcode, inputs)
        if wanted.dtype == INT16 and opcode in ("ADD", "SUB"):
            attributes["potScaleInt16"] = False
        return self._add(opcode, inputs, _tensor(shape, wanted), **attributes)

    def compute(
        self, operator: Operator, inputs: Sequence[Tensor], wanted: Quantiser
    ) -> list[Tensor]:
        """The results of a float operator that has no weights, from its quantised operands."""
        opcode, shape, x = operator.opcode, operator.outputs[0].shape, inputs[0]
        if opcode in KEEP_SCALE:
            wanted = quantiser_of(next(each for each in inputs if each.quantisation))
        match opcode:
            case "SPLIT" | "SPLIT_V":
                parts = [_tensor(y.shape, wanted) for y in operator.outputs]
                self._operators.append(
                    Operator(opcode, [*inputs], parts, operator.attributes, self._node)
                )
                return parts
            case "CONCATENATION" if len(inputs) > _MOST_PARTS:
                first, axis = inputs[:_MOST_PARTS], operator.attributes["axis"]
                assert isinstance(axis, int)
                size = sum(part.shape[axis] for part in first)
                start = (*shape[:axis], size, *shape[axis + 1 :])
                joined = self.kernel(opcode, first, start, wanted, axis=axis)
                return self.compute(operator, [joined, *inputs[_MOST_PARTS:]], wanted)
            case "SQUARE":
                opcode, inputs = "MUL", [x, x]
            case "FILL":  # Micro has none for int16.
                opcode, inputs = "BROADCAST_TO", inputs[::-1]
            case "HARD_SWISH" if x.dtype == INT16:
                return [self._hard_swish(x, wanted)]
            case "REDUCE_MAX" | "REDUCE_MIN" if x.dtype == INT16:
                axes = _axes(inputs[1])
                return [self.reshape(self._extreme(x, axes, opcode == "REDUCE_MAX"), shape)]
        return [self.kernel(opcode, inputs, shape, wanted, **operator.attributes)]

    def requantise(self, x: Tensor, wanted: Quantiser) -> Tensor:
        return self._add("QUANTIZE", [x], _tensor(x.shape, wanted))

    def reshape(self, x: Tensor, shape: Shape, like: Tensor | None = None) -> Tensor:
        """`like` has that shape, for the case that several of its dimensions are dynamic."""
        sizes = _ints(static_sizes(shape))
        if like and not fits_constant_reshape(shape):
            sizes = self._add(
                "SHAPE", [like], Tensor(sizes.shape, sizes.dtype), outType=sizes.dtype
            )
        return self.kernel("RESHAPE", [x, sizes], shape, quantiser_of(x))

    def layer(
        self,
        opcode: str,
        inputs: Sequence[Tensor | None],
        shape: Shape,
        wanted: Quantiser,
        layer: QuantisedLayer,
        attributes: Mapping[str, Attribute],
    ) -> Tensor:
        """A matmul or a convolution. Among its `inputs`, the weights and the bias are floats."""
        place, (weights, inputs) = BIAS_INDEX[opcode], (inputs[1], [*inputs])
        data = quantiser_of(next(x for x in inputs if x and x.quantisation))
        assert weights is not None
        matrix, inputs[place] = integer_weights_and_bias(layer, inputs[place], data)
        inputs[1] = quantised_weights(matrix, weights, channels_last=opcode == "DEPTHWISE_CONV_2D")
        if layer.exact is None:
            return self.kernel(opcode, inputs, shape, wanted, **attributes)
        plain = {key: x for key, x in attributes.items() if key != ACTIVATION}
        coarse = self.kernel(opcode, inputs, shape, wanted, **plain)
        rest = QuantisedLayer(rounding.by_channel(layer.exact - matrix.dequantise()))
        inputs[1], inputs[place] = weights, None
        fine = self.layer(opcode, inputs, shape, wanted, rest, plain)
        activation = {key: x for key, x in attributes.items() if key == ACTIVATION}
        return self.kernel("ADD", [coarse, fine], shape, wanted, **activation)

    def curve(self, x: Tensor, curve: Curve, wanted: Quantiser) -> Tensor:
        """Two dense layers, which any NPU has: a ramp to 6 for each segment, and their sum."""

        def dense(x: Tensor, matrix: np.ndarray, bias: np.ndarray, *, is_hidden: bool) -> Tensor:
            # A hidden unit has one weight, which its scale makes exact.
            layer = QuantisedLayer(rounding.by_channel(matrix), exact=None if is_hidden else matrix)
            return self.layer(
                "FULLY_CONNECTED",
                [x, constant(matrix), constant(bias)],
                (x.shape[0], len(matrix)),
                Quantiser.for_range(0, 6, INT16) if is_hidden else wanted,
                layer,
                {ACTIVATION: "RELU6"} if is_hidden else {},
            )

        column, slopes = self.reshape(x, (math.prod(x.shape), 1)), 6 / np.diff(curve.xs)
        ramps = dense(column, slopes[:, None], -slopes * curve.xs[:-1], is_hidden=True)
        total = dense(ramps, np.diff(curve.ys)[None] / 6, curve.ys[:1], is_hidden=False)
        return self.reshape(total, x.shape, like=x)

    def _hard_swish(self, x: Tensor, wanted: Quantiser) -> Tensor:
        shifted, six = [x, _number(3, INT16)], Quantiser.for_range(0, 6, INT16)
        gate = self.kernel("ADD", shifted, x.shape, six, **{ACTIVATION: "RELU6"})
        share = self.kernel("MUL", [gate, _number(1 / 6, INT16)], x.shape, six)
        return self.kernel("MUL", [x, share], x.shape, wanted)

    def _extreme(self, x: Tensor, axes: Sequence[int], largest: bool) -> Tensor:
        """The maximum or minimum in int16, by pooling. It keeps the axes, with a size of 1."""
        own = quantiser_of(x)

        def signed(x: Tensor) -> Tensor:
            return x if largest else self.kernel("MUL", [x, _number(-1, INT16)], x.shape, own)

        x = signed(x)
        for axis in axes:
            before, (size, *after) = x.shape[:axis], x.shape[axis:]
            image = self.reshape(x, (math.prod(before), size, 1, math.prod(after)))
            window = {"filterHeight": size, "filterWidth": 1, "strideH": 1, "strideW": 1}
            shape = (image.shape[0], 1, *image.shape[2:])
            pooled = self.kernel("MAX_POOL_2D", [image], shape, own, padding="VALID", **window)
            x = self.reshape(pooled, (*before, 1, *after))
        return signed(x)

    def arg_extreme(self, operator: Operator, x: Tensor) -> None:
        """The kernel takes int8, which is exact for the distances from the extreme that matter."""
        place, largest = operator.operands[1], operator.opcode == "ARG_MAX"
        if x.dtype == INT16:
            extreme = self._extreme(x, _axes(place), largest)
            gaps = self.kernel("SUB", [x, extreme], x.shape, own := quantiser_of(x))
            x = self.requantise(gaps, Quantiser(own.scale, 0, INT8))
        self._add(operator.opcode, [x, place], operator.outputs[0], **operator.attributes)

    def gather(self, operator: Operator, table: Tensor, wanted: Quantiser) -> Tensor:
        """A lookup in int16, as one in int8 and another of what that rounds away.

        `table` is a float constant, or computed in int16.
        """
        if table.data is not None:
            coarse = as_quantised(table, INT8)
            lost = table.data - quantiser_of(coarse).dequantise(np.asarray(coarse.data))
            fine = as_quantised(constant(lost), INT8)
        else:
            wanted = quantiser_of(table)
            coarse = self.requantise(table, Quantiser(wanted.scale * 256, 0, INT8))
            pair = [table, self.requantise(coarse, wanted)]
            lost_steps = self.kernel("SUB", pair, table.shape, wanted)
            fine = self.requantise(lost_steps, Quantiser(wanted.scale, 0, INT8))
        shape, rows = operator.outputs[0].shape, operator.operands[1]
        found = (
            self.kernel("GATHER", [x, rows], shape, quantiser_of(x), **operator.attributes)
            for x in (coarse, fine)
        )
        return self.kernel("ADD", [self.requantise(x, wanted) for x in found], shape, wanted)

    def compare(self, operator: Operator, operands: Sequence[Tensor], shared: Quantiser) -> None:
        """Compare the integers themselves. The int8 kernels are right for middling scales only."""

        def whole(x: Tensor) -> Tensor:
            if x.data is None:
                return self._cast(x, Tensor(x.shape, dtypes.INT32))
            steps = np.nan_to_num(x.data.astype(np.float64) / shared.scale).clip(-(2**20), 2**20)
            return constant(np.rint(steps) + shared.zero_point, np.int32)

        self._add(operator.opcode, list(map(whole, operands)), operator.outputs[0])

    def on_indices(self, operator: Operator) -> None:
        """NEG or SELECT_V2 of int32 by arithmetic, since Micro has neither."""
        (*others, last), (y,) = operator.operands, operator.outputs

        def step(opcode: str, a: Tensor, b: Tensor) -> Tensor:
            shape = jnp.broadcast_shapes(a.shape, b.shape)
            return self._add(opcode, [a, b], Tensor(shape, y.dtype))

        if others:
            which = self._cast(others[0], Tensor(others[0].shape, y.dtype))
            self._add("ADD", [last, step("MUL", which, step("SUB", others[1], last))], y)
        else:
            self._add("SUB", [constant(0, y.dtype), last], y)

    def _cast(self, x: Tensor, result: Tensor) -> Tensor:
        return self._add("CAST", [x], result, inDataType=x.dtype, outDataType=result.dtype)

    def from_whole_numbers(self, x: Tensor, wanted: Quantiser) -> Tensor:
        """The quantised values that stand for integers or booleans: the same, on a scale of 1."""
        if x.dtype in (INT8, INT16):
            x.quantisation = _tensor((), Quantiser(1.0, 0, x.dtype)).quantisation
            return x
        if x.dtype.itemsize == 1:
            return self._cast(x, _tensor(x.shape, Quantiser(1.0, 0, wanted.dtype)))
        # A cast would wrap a large number around. This rounds it, or clips it.
        wide = self._cast(x, _tensor(x.shape, Quantiser(1.0, 0, dtypes.INT32)))
        return self.requantise(wide, wanted._replace(scale=max(wanted.scale, 1.0)))


def can_pool(x: Tensor, axes: Tensor) -> bool:
    """Whether `_extreme` can reshape `x`. If not, its maximum is taken in int8."""
    return dims.is_static(*x.shape[1:]) and (dims.is_static(*x.shape) or min(_axes(axes)) > 0)
