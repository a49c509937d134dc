"""The emitter's hooks for ONNX, and the operators that many of its rules need."""

from collections.abc import Sequence
from typing import Self

import jax
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.emitter import Emitter
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.common.subgraph import EntryPoint, Tensor, constant
from jax2tf.backends.onnx.sensitivity import Sensitive, sensitive_values
from jax2tf.backends.onnx.target import OnnxTarget
from jax2tf.dims import Dim, Shape
from jax2tf.ir.graph import Graph

_LONGEST_NAME = 1000
# A size that depends on the values of the inputs. The file gives it no name.
(UNKNOWN,) = jax.export.symbolic_shape("unknown")


class OnnxEmitter(Emitter):
    target: OnnxTarget
    size_dtype = dtypes.INT64
    regions_see_outer_tensors = True
    # Of the whole signature.
    sensitive: Sensitive

    def entry_point(self, graph: Graph, ports: Ports) -> EntryPoint:
        self.sensitive = sensitive_values(graph)
        entry_point = super().entry_point(graph, ports)
        # ONNX Runtime begins with what the last node needs, so a check speaks before an op fails.
        operators = self.subgraph.operators
        checks = [operator for operator in reversed(operators) if operator.is_check]
        self.subgraph.operators = [x for x in operators if not x.is_check] + checks
        return entry_point

    def nested(self, label: str) -> Self:
        inner = super().nested(label)
        inner.sensitive = self.sensitive
        return inner

    def measure(self, x: Tensor, axis: int) -> Tensor:
        if self.target.opset >= 15:
            return self.step("Shape", x, shape=(1,), dtype=dtypes.INT64, start=axis, end=axis + 1)
        shape = self.step("Shape", x, shape=(len(x.shape),), dtype=dtypes.INT64)
        return self.step("Gather", shape, self.vector([axis]), shape=(1,))

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        # Skip a cast that lost nothing, so that a camera's bytes reach float32 in one step.
        earlier = self.producers.get(x)
        if earlier and earlier.opcode == "Cast" and _holds(x.dtype, earlier.operands[0].dtype):
            return self.cast(earlier.operands[0], dtype)
        return self.step("Cast", x, shape=x.shape, dtype=dtype, to=dtype)

    def copy(self, x: Tensor) -> Tensor:
        return self.step("Identity", x, shape=x.shape)

    def fail_if(self, failed: Tensor, message: str) -> None:
        """ONNX has no assertion, so this looks up an index that is out of range on failure.

        The message is the node's name, which ONNX Runtime puts in its error.
        """
        index = self.cast(failed, dtypes.INT64)
        result = self.step("Gather", self.vector([0]), index, shape=index.shape)
        result.name = f"check: {message}"[:_LONGEST_NAME]
        self.producers[result].is_check = True

    def scalar(self, dim: Dim) -> Tensor:
        return self.reshape(self.vector([dim]), ())

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` in another shape. A constant needs no operator for that."""
        if x.data is not None and dims.is_static(*shape):
            return Tensor(shape, x.dtype, x.data.reshape(shape), x.value)
        if x.shape == shape:
            return x
        # Reshape infers the size at a -1 and copies the one at a 0, so those need no computing.
        # It cannot do both for an empty batch.
        dynamic = [axis for axis, size in enumerate(shape) if not dims.is_static(size)]
        is_copied = all(x.shape[axis : axis + 1] == (shape[axis],) for axis in dynamic)
        if not dims.is_empty(shape) and (len(dynamic) == 1 or is_copied):
            mark = -1 if len(dynamic) == 1 else 0
            sizes = (mark if axis in dynamic else size for axis, size in enumerate(shape))
            return self.step("Reshape", x, self.vector(sizes), shape=shape)
        if self.target.opset < 14:
            sizes = (size if dims.at_least(size, 1) else -1 for size in shape)
            return self.step("Reshape", x, self.vector(sizes), shape=shape)
        return self.step("Reshape", x, self.vector(shape), shape=shape, allowzero=1)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """`x` with its axes in another order. A constant needs no operator for that."""
        shape = tuple(x.shape[axis] for axis in order)
        if x.data is not None:
            return Tensor(shape, x.dtype, x.data.transpose(order), x.value)
        return self.step("Transpose", x, shape=shape, perm=tuple(order))

    def expand(self, x: Tensor, shape: Shape) -> Tensor:
        return x if x.shape == shape else self.step("Expand", x, self.vector(shape), shape=shape)

    def filled(self, value: float, shape: Shape, dtype: np.dtype) -> Tensor:
        return self.expand(constant(value, dtype), shape)

    def reduce(self, opcode: str, x: Tensor, axes: Sequence[int]) -> Tensor:
        """A reduction that drops its axes."""
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        if not axes:  # In ONNX, no axes stand for all of them.
            return x
        if opcode == "ReduceSum" or self.target.opset >= 18:
            return self.step(opcode, x, self.vector(axes), shape=shape, keepdims=0)
        return self.step(opcode, x, shape=shape, axes=tuple(axes), keepdims=0)


def _holds(wide: np.dtype, narrow: np.dtype) -> bool:
    """Whether a cast keeps every value. NumPy also says so of int64 to float64."""
    return np.can_cast(narrow, wide) and wide.itemsize > narrow.itemsize
