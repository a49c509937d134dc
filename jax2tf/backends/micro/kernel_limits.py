"""Operators that Micro's kernels would refuse or get wrong, replaced by others that they take.

ADD, SUB, MUL, DIV, the layers and the pools clamp their result to the range of an activation even
if they have none, so they give the largest float in place of infinity. That is undone wherever a
result's range allows an infinity. It follows quantisation, since integer kernels need none of it.
"""

import dataclasses
import math
from collections.abc import Iterable

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import (
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    all_subgraphs,
    constant,
)
from jax2tf.backends.micro.emitter import BYTES_IN_INT8, INT8, UINT8
from jax2tf.backends.micro.signed_zeros import reaching_a_divisor
from jax2tf.backends.tflite.editor import SubgraphEditor, like
from jax2tf.backends.tflite.opcodes import ACTIVATION, BIAS_INDEX, POOLS, group
from jax2tf.ir.ranges import range_of

_MOST_PARTS = 10
_REPLACEABLE = group("ADD SUB MUL FULLY_CONNECTED")
_SATURATING = {*_REPLACEABLE, *BIAS_INDEX, *POOLS, "DIV", "REDUCE_MAX", "REDUCE_MIN"}
# These give the same for the largest float as for infinity.
_INDIFFERENT = group("TANH LOGISTIC EXP SQUARE RELU6")
_NEVER_A_MASK = {*BIAS_INDEX, "RELU", "EXP"}
_LARGEST = constant(np.finfo(np.float32).max, np.float32)


def avoid_kernel_limits(entry_points: Iterable[EntryPoint]) -> None:
    subgraphs = list(all_subgraphs(entry_points))
    divisors = reaching_a_divisor(subgraphs)
    for subgraph in subgraphs:
        editor = _Editor(subgraph, divisors)
        editor.rewrite(editor.replace)


def _mask(x: Tensor) -> Tensor:
    return Tensor(x.shape, dtypes.BOOL)


class _Editor(SubgraphEditor):
    def __init__(self, subgraph: Subgraph, divisors: set[Tensor]) -> None:
        super().__init__(subgraph)
        self._divisors = divisors

    def replace(self, operator: Operator) -> bool:
        opcode = operator.opcode
        if opcode == "CONCATENATION" and len(operator.inputs) > _MOST_PARTS:
            self._concatenate_in_stages(operator)
        elif opcode == "QUANTIZE" and (source := self._bytes_behind(operator.operands[0])):
            signed = Tensor(source.shape, INT8, quantisation=BYTES_IN_INT8)
            self.add("QUANTIZE", [self.add("QUANTIZE", [source], signed)], operator.outputs[0])
        elif opcode not in _SATURATING or not self._needs_infinity(y := operator.outputs[0]):
            return False
        elif opcode.startswith("REDUCE"):
            self._reduce_to_infinity(operator)
        elif opcode not in _REPLACEABLE:
            self._restore_infinity(operator)
        elif activation := operator.attributes.get(ACTIVATION):
            self.add(str(activation), [self._unclamped(operator, like(y))], y)
        elif y in self._divisors:
            self._keep_the_sign_of_zero(operator)
        else:
            self._unclamped(operator, y)
        return True

    def _bytes_behind(self, x: Tensor) -> Tensor | None:
        """The uint8 input that `x` is in floats. QUANTIZE takes that too, but only to int8."""
        producer = self.producers.get(x)
        source = producer.operands[0] if producer and producer.opcode == "DEQUANTIZE" else x
        return source if source.dtype == UINT8 else None

    def _needs_infinity(self, y: Tensor) -> bool:
        if y.dtype != dtypes.FLOAT32 or y.value is None or range_of(y.value).is_bounded:
            return False
        readers = {reader.opcode for reader in self.readers[y]}
        return y in self.subgraph.outputs or not readers <= _INDIFFERENT

    def _concatenate_in_stages(self, operator: Operator) -> None:
        parts, (y,), axis = operator.operands, operator.outputs, operator.attributes["axis"]
        assert isinstance(axis, int)
        while len(parts) > _MOST_PARTS:
            groups = [parts[i : i + _MOST_PARTS] for i in range(0, len(parts), _MOST_PARTS)]
            parts = []
            for each in groups:
                size = sum(x.shape[axis] for x in each)
                joined = like(y, (*y.shape[:axis], size, *y.shape[axis + 1 :]))
                parts.append(self.add("CONCATENATION", each, joined, axis=axis))
        self.add("CONCATENATION", parts, y, axis=axis)

    def _saturated(self, operator: Operator) -> Tensor:
        """Add the operator as it is, with a result of its own."""
        result = like(operator.outputs[0])
        self.operators.append(dataclasses.replace(operator, outputs=[result]))
        return result

    def _reduce_to_infinity(self, operator: Operator) -> None:
        """These start from the largest float, which they give if every element is beyond it."""
        (x, axes), (y,) = operator.operands, operator.outputs
        start = constant(-math.inf if operator.opcode == "REDUCE_MAX" else math.inf, np.float32)
        is_start = self.add("EQUAL", [x, start], _mask(x))
        all_are = self.add("REDUCE_ALL", [is_start, axes], _mask(y))
        self.add("SELECT_V2", [all_are, start, self._saturated(operator)], y)

    def _broadcast(self, x: Tensor, y: Tensor) -> Tensor:
        if x.shape == y.shape:
            return x
        if x.data is not None and x.data.size == math.prod(y.shape):
            return dataclasses.replace(x, shape=y.shape, data=x.data.reshape(y.shape))
        return self.add("BROADCAST_TO", [x, constant(y.shape, np.int32)], like(y))

    def _sum(self, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        """ADD_N does not clamp, but nor does it broadcast."""
        return self.add("ADD_N", [self._broadcast(a, y), self._broadcast(b, y)], y)

    def _product(self, a: Tensor, b: Tensor, y: Tensor) -> Tensor:
        """Nor does BATCH_MATMUL, which here multiplies matrices of one element."""

        def matrices(x: Tensor) -> Tensor:
            x = x if math.prod(x.shape) == 1 else self._broadcast(x, y)
            shape = (math.prod(x.shape), 1, 1)
            if x.data is None:
                return self.reshape(x, like(x, shape))
            return dataclasses.replace(x, shape=shape, data=x.data.reshape(shape))

        column = like(y, (math.prod(y.shape), 1, 1))
        factors = sorted(map(matrices, (a, b)), key=lambda x: -x.shape[0])
        return self.reshape(self.add("BATCH_MATMUL", factors, column, adjY=True), y)

    def _unclamped(self, operator: Operator, y: Tensor) -> Tensor:
        """The operator's result before any activation, from kernels that do not clamp."""
        opcode, (a, b, *bias) = operator.opcode, operator.operands
        if opcode == "MUL" and b.data is not None and not b.shape and b.data == -1:
            return self.add("NEG", [a], y)
        if opcode == "MUL":
            return self._product(a, b, y)
        if opcode == "FULLY_CONNECTED":
            product = self.add("BATCH_MATMUL", [a, b], like(y) if bias else y, adjY=True)
            return self._sum(product, bias[0], y) if bias else product
        if opcode == "SUB":
            b = self.add("NEG", [b], like(b)) if b.data is None else constant(-b.data, b.dtype)
        return self._sum(a, b, y)

    def _keep_the_sign_of_zero(self, operator: Operator) -> None:
        """Take zeros from the kernel that clamps, since those that do not start from +0."""
        (y,), clamped = operator.outputs, self._saturated(operator)
        is_zero = self.add("EQUAL", [clamped, constant(0, y.dtype)], _mask(y))
        self.add("SELECT_V2", [is_zero, clamped, self._unclamped(operator, like(y))], y)

    def _restore_infinity(self, operator: Operator) -> None:
        """Where the result is the largest float, double it, or else a result of half its size."""
        (y,), result = operator.outputs, self._saturated(operator)
        operands = self._halved(operator)
        half = (
            self._saturated(dataclasses.replace(operator, inputs=operands)) if operands else result
        )
        is_largest = self.add("EQUAL", [self.add("ABS", [result], like(y)), _LARGEST], _mask(y))
        self.add("SELECT_V2", [is_largest, self._sum(half, half, like(y)), result], y)

    def _halved(self, operator: Operator) -> list[Tensor | None]:
        """Operands for half the result, if the operator may pass on a mask of the lowest float."""
        x, *others = operator.operands
        producer = self.producers.get(x)
        if x.data is not None or (producer and producer.opcode in _NEVER_A_MASK):
            return []
        if operator.opcode in POOLS:
            return [self._product(x, constant(0.5, x.dtype), like(x))]
        if operator.opcode == "DIV" and ((y := others[0]).data is None or (abs(y.data) == 1).any()):
            return [x, self.add("MUL", [y, constant(2, y.dtype)], like(y))]
        return []
