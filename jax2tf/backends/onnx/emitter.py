"""The emitter's hooks for ONNX, and the operators that many of its rules need."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.emitter import Emitter
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.onnx.target import OnnxTarget
from jax2tf.dims import Dim, Shape

_LONGEST_NAME = 1000


class OnnxEmitter(Emitter):
    target: OnnxTarget
    size_dtype = dtypes.INT64
    regions_see_outer_tensors = True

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
        if dims.may_be_empty(shape):
            return self.step("Reshape", x, self.vector(shape), shape=shape, allowzero=1)
        # Reshape copies the size at a 0 and infers the one at a -1, so those need no computing.
        sizes = [
            0 if not dims.is_static(size) and x.shape[axis : axis + 1] == (size,) else size
            for axis, size in enumerate(shape)
        ]
        if dynamic := [axis for axis, size in enumerate(sizes) if not dims.is_static(size)]:
            sizes[dynamic[0]] = -1
        return self.step("Reshape", x, self.vector(sizes), shape=shape)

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
