"""Rewrites float subgraphs to a chosen precision, in the QDQ forms that ONNX Runtime fuses.

An operator computes on integers if its operands come from DequantizeLinear (DQ) and its result
goes to QuantizeLinear (Q). Activations are uint8, the only dtype that is fast on every CPU.
"""

from collections import Counter

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.quantised_constants import integer_weights_and_bias
from jax2tf.backends.common.subgraph import (
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    all_subgraphs,
    constant,
)
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.quantised_weights import (
    UINT8,
    UINT8_OFFSET,
    QuantisedWeights,
    dequantise,
    to_floats,
)
from jax2tf.backends.onnx.target import target_for
from jax2tf.ir.graph import Value
from jax2tf.ir.table import Table
from jax2tf.quantise import rounding
from jax2tf.quantise.recipe import HALF, INT8
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.rounding import Quantiser

_LAYERS = frozenset({"Conv", "ConvTranspose", "Gemm", "MatMul"})
# Their results keep the operand's scale, and ONNX Runtime moves a Q or a DQ across them.
_MOVES = frozenset({"Reshape", "Transpose", "Squeeze", "Unsqueeze", "Slice", "Split", "MaxPool"})
# The activations that an integer kernel takes in, with their largest results.
_CEILINGS = {"relu": np.inf, "relu6": 6.0}


def apply_precision(entry_point: EntryPoint, precision: QuantisedGraphs, opset: int) -> None:
    """Rewrite an entry point and its nested subgraphs in place."""
    if precision.layers or precision.constants or precision.integer:
        weights = QuantisedWeights(precision)
        for subgraph in all_subgraphs([entry_point]):
            _QdqRewriter(subgraph, precision, weights, opset).run()


def _parameters(quantiser: Quantiser) -> tuple[Tensor, Tensor]:
    """The scale and the zero point of an int8 quantiser's uint8 counterpart."""
    zero_point = quantiser.zero_point + UINT8_OFFSET
    return constant(quantiser.scale, np.float32), constant(zero_point, UINT8)


class _QdqRewriter:
    """Writes one subgraph's operators anew."""

    def __init__(
        self, subgraph: Subgraph, precision: QuantisedGraphs, weights: QuantisedWeights, opset: int
    ) -> None:
        self._subgraph, self._precision, self._weights = subgraph, precision, weights
        self._ctx = OnnxEmitter(subgraph.name, target_for(opset), Table())
        uses = Counter([*subgraph.operands(), *subgraph.outputs])
        self._sole_users = {x: op for op in subgraph.operators for x in op.operands if uses[x] == 1}
        # The results of integer kernels, after any activation that those take in.
        self._results: dict[Tensor, Quantiser] = {}
        # By a float tensor: what Q has made of it.
        self._quantised: dict[Tensor, tuple[Tensor, Quantiser]] = {}

    def run(self) -> None:
        for operator in self._subgraph.operators:
            with self._ctx.attributed_to(operator.node):
                self._rewrite(operator)
        self._subgraph.operators = self._ctx.subgraph.operators
        self._subgraph.prune()

    def _rewrite(self, operator: Operator) -> None:
        layer = self._precision.layers.get(operator.node) if operator.node else None
        if layer and operator.opcode == "Gather":
            self._define(operator.outputs[0], self._look_up(operator, layer))
            return
        operator.inputs = [x and self._widened(x, operator) for x in operator.inputs]
        if layer := layer if operator.opcode in _LAYERS else None:
            operator.attributes.pop("transB", None)
        if self._is_integer(operator):
            self._compute_on_integers(operator, layer)
            self._append(operator)
        elif layer and operator.node in self._weights.on_kernels:
            matmul = self._int4_matmul if layer.weights.bits == 4 else self._dynamic_matmul
            self._define(operator.outputs[0], matmul(operator, layer))
        else:
            if operator.opcode in _LAYERS | _MOVES:
                operator.inputs = [x and self._without_dq(x) for x in operator.inputs]
            if layer:
                operator.inputs[1] = self._weights.expanded(self._ctx, operator, layer.weights)
            self._append(operator)

    def _define(self, y: Tensor, result: Tensor) -> None:
        """Let the operator that was added for `result` give `y`, which others already read."""
        self._ctx.producers[result].outputs = [y]

    def _append(self, operator: Operator) -> None:
        """Add the operator, with Q and DQ after each result that an integer kernel gives."""
        self._ctx.subgraph.operators.append(operator)
        for place, y in enumerate(operator.outputs):
            if quantiser := self._results.get(y):
                operator.outputs[place] = exact = Tensor(y.shape, y.dtype)
                self._quantised[y] = self._quantise(exact, quantiser), quantiser
                self._define(y, self._dequantise(*self._quantised[y]))

    def _quantise(self, x: Tensor, quantiser: Quantiser) -> Tensor:
        parameters = _parameters(quantiser)
        return self._ctx.step("QuantizeLinear", x, *parameters, shape=x.shape, dtype=UINT8)

    def _dequantise(self, x: Tensor, quantiser: Quantiser) -> Tensor:
        return dequantise(self._ctx, x, *_parameters(quantiser))

    # ---- Float activations ----

    def _widened(self, x: Tensor, reader: Operator) -> Tensor:
        """A constant from the float16 or the int8 in which it is to be stored; else `x`."""
        if x.data is None or x.value not in self._precision.constants:
            return x
        if self._precision.constants[x.value] == HALF:
            stored = Tensor(x.shape, np.dtype(np.float16), x.data, x.value)
            return x if x.dtype.itemsize == 2 else self._ctx.cast(stored, x.dtype)
        axis = {"Conv": 0, "ConvTranspose": 1}.get(reader.opcode, len(x.shape) - 1)
        rows = np.moveaxis(x.data, axis, 0)
        values, scales, _ = rounding.by_channel(rows.reshape(len(rows), -1))
        stored = Tensor(x.shape, INT8, np.moveaxis(values.reshape(rows.shape), 0, axis), x.value)
        scales = scales.reshape(-1, *[1] * (len(x.shape) - 1 - axis))
        return to_floats(self._ctx, stored, constant(scales, x.dtype))

    def _without_dq(self, x: Tensor) -> Tensor:
        """`x` for a float layer. Between a DQ and a Q, ONNX Runtime would round its weights."""
        if x not in self._results:
            return x
        integers, (scale, zero_point, _) = self._quantised[x]
        scales = constant(scale, np.float32)
        return to_floats(self._ctx, integers, scales, zero_point + UINT8_OFFSET)

    def _look_up(self, gather: Operator, layer: QuantisedLayer) -> Tensor:
        (table, indices), dtype = gather.operands, gather.outputs[0].dtype
        return self._weights.rows(self._ctx, layer.weights, indices, table.shape[1:], dtype)

    def _int4_matmul(self, operator: Operator, layer: QuantisedLayer) -> Tensor:
        """x @ w + b -> reshape(x @ DQ(w)) + b.

        The reshape changes nothing, but an Add or an activation in its place would stop the fusion.
        """
        (x, _, *bias), ctx, shape = operator.operands, self._ctx, operator.outputs[0].shape
        weights = self._weights.for_kernel(ctx, operator, layer.weights)
        y = ctx.step("MatMul", self._without_dq(x), weights, shape=shape)
        y = ctx.step("Reshape", y, ctx.vector([0] * len(shape)), shape=shape)
        return ctx.step("Add", y, *bias, shape=shape) if bias else y

    def _dynamic_matmul(self, operator: Operator, layer: QuantisedLayer) -> Tensor:
        """x @ w + b -> DQ(Q(x / m)) @ DQ(w) * m + b, where m is each row's largest magnitude.

        DynamicQuantizeLinear has one scale for all, so a large row would blur the others.
        """
        (x, _, *bias), ctx, shape = operator.operands, self._ctx, operator.outputs[0].shape
        is_unsigned = x.value is not None and x.value.made_by("relu", "relu6") is not None
        sizes = x if is_unsigned else ctx.step("Abs", x, shape=x.shape)
        largest = ctx.reduce("ReduceMax", sizes, [len(x.shape) - 1])
        largest = ctx.step("Unsqueeze", largest, ctx.vector([-1]), shape=(*largest.shape, 1))
        floor = constant(np.finfo(np.float32).smallest_normal)
        largest = ctx.step("Max", largest, floor, shape=largest.shape)
        quantiser = Quantiser(1 / 255, -128, INT8) if is_unsigned else Quantiser(1 / 127, 0, INT8)
        unit = self._quantise(ctx.step("Div", x, largest, shape=x.shape), quantiser)
        weights = self._weights.for_kernel(ctx, operator, layer.weights)
        y = ctx.step("MatMul", self._dequantise(unit, quantiser), weights, shape=shape)
        y = ctx.step("Mul", y, largest, shape=shape)
        return ctx.step("Add", y, *bias, shape=shape) if bias else y

    # ---- Activations with fixed scales ----

    def _is_integer(self, operator: Operator) -> bool:
        if operator.node not in self._precision.integer or operator.outputs[0] in self._results:
            return False
        if operator.opcode in _MOVES:
            return operator.inputs[0] in self._quantised
        has_kernel = operator.opcode not in _LAYERS or operator.node in self._weights.on_kernels
        return has_kernel and operator.outputs[0].dtype == dtypes.FLOAT32

    def _calibrated(self, x: Tensor, otherwise: list[Value]) -> Quantiser:
        """The quantiser for the range of the value in `x`, or if that has none, of these values."""
        ranges = self._precision.ranges
        values = [x.value] if x.value and x.value in ranges else otherwise
        lows, highs = zip(*(ranges[value][INT8] for value in values if value in ranges))
        return Quantiser.for_range(min(lows), max(highs), INT8)

    def _compute_on_integers(self, operator: Operator, layer: QuantisedLayer | None) -> None:
        ctx, first = self._ctx, operator.operands[0]
        for place, x in enumerate(operator.inputs[:1] if layer else operator.inputs):
            if x and x.data is None and x.dtype == dtypes.FLOAT32 and x not in self._results:
                if x not in self._quantised:
                    quantiser = self._calibrated(x, ctx.node.inputs)
                    self._quantised[x] = self._quantise(x, quantiser), quantiser
                operator.inputs[place] = self._dequantise(*self._quantised[x])
        if operator.opcode in _MOVES:
            self._results |= dict.fromkeys(operator.outputs, self._quantised[first][1])
            return
        if layer:
            self._quantise_layer(operator, layer, self._quantised[first][1])
        y, user = operator.outputs[0], self._sole_users.get(operator.outputs[0])
        if (
            user
            and user.node
            and user.node.op in _CEILINGS
            and user.node.output in self._precision.ranges
        ):
            # The kernel takes the activation in, if Q's range lies within that of the activation.
            high = min(self._precision.ranges[user.node.output][INT8][1], _CEILINGS[user.node.op])
            self._results[user.outputs[0]] = Quantiser.for_range(0, high, INT8)
        else:
            self._results[y] = self._calibrated(y, ctx.node.outputs)

    def _quantise_layer(self, operator: Operator, layer: QuantisedLayer, x: Quantiser) -> None:
        """Give it quantised weights, and an int32 bias, which a MatMul of a batch cannot have."""
        ctx, matrix, (data, _, *bias) = self._ctx, layer.weights, operator.operands
        operator.opcode = "Gemm" if len(data.shape) == 2 else operator.opcode
        if operator.opcode != "MatMul":
            matrix, integers = integer_weights_and_bias(layer, next(iter(bias), None), x)
            scales = constant(matrix.scales[:, 0] * np.float32(x.scale))
            operator.inputs[2:] = [dequantise(ctx, integers, scales, axis=0)]
        operator.inputs[1] = self._weights.for_kernel(ctx, operator, matrix)
