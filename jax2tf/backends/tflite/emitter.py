"""The emitter's hooks for LiteRT, and the operators that many of its rules need."""

import functools
from collections.abc import Callable, Hashable, Sequence
from typing import Self, TypeVar, TypeVarTuple, cast

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.emitter import Emitter
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.common.subgraph import EntryPoint, Tensor, constant
from jax2tf.backends.tflite.opcodes import static_sizes
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.state import output_name
from jax2tf.ir.graph import Graph
from jax2tf.passes.checks import gather_checks, has_checks, void

_LONGEST_NAME = 1000
_Arguments = TypeVarTuple("_Arguments")
_Result = TypeVar("_Result")


class LiteRtEmitter(Emitter):
    # The tensors that have to be written before a check may end the call.
    _awaited: Sequence[Tensor] = ()

    def entry_point(self, graph: Graph, ports: Ports) -> EntryPoint:
        entry_point = super().entry_point(graph, ports)
        for x in self.subgraph.inputs:  # As TensorFlow's converter names them.
            x.name = f"{self.subgraph.name}_{x.name}:0"
        return entry_point

    @functools.cached_property
    def _shared(self) -> dict[Hashable, object]:
        return {}

    def once(
        self, emit: Callable[[Self, *_Arguments], _Result], *arguments: *_Arguments
    ) -> _Result:
        """`emit(self, *arguments)`, or what that gave earlier in this subgraph."""
        if (key := (emit, *arguments)) not in self._shared:
            self._shared[key] = emit(self, *arguments)
        return cast(_Result, self._shared[key])

    def measure(self, x: Tensor, axis: int) -> Tensor:
        bounds = (self.vector([n]) for n in (axis, axis + 1, 1))
        return self.step("STRIDED_SLICE", self._shape_of(x), *bounds, shape=(1,))

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        if x.dtype == dtype:
            return x
        # Skip a cast that lost nothing, so that a camera's bytes reach float32 in one step.
        earlier = self.producers.get(x)
        if earlier and earlier.opcode == "CAST" and np.can_cast(earlier.operands[0].dtype, x.dtype):
            x = earlier.operands[0]
        types = {"inDataType": x.dtype, "outDataType": dtype}
        return self.step("CAST", x, shape=x.shape, dtype=dtype, **types)

    def copy(self, x: Tensor) -> Tensor:
        return self._reshape_operator(x, x.shape)

    def fail_if(self, failed: Tensor, message: str) -> None:
        """LiteRT has no assertion, so this looks up an index that is out of range on failure.

        GATHER_ND tests its indices, and neither XNNPACK nor the GPU delegate takes it. Its error
        cannot carry the message, so that is the name of its result.
        """
        table = constant([[0]], np.int32)
        if self._awaited:  # A delegate reorders operators, unless one depends on the other.
            parts = [self.vector([0]), *map(self._shape_of, self._awaited)]
            count = sum(x.shape[0] for x in parts)
            table = self.reshape(self.step("CONCATENATION", *parts, shape=(count,)), (1, count))
        index = self.cast(self.reshape(failed, (1,)), dtypes.INT32)
        result = self.step("GATHER_ND", table, index, shape=table.shape[1:])
        result.name = f"check: {message}"[:_LONGEST_NAME]
        self.producers[result].is_check = True

    def emit_outputs(self, graph: Graph, arguments: Sequence[Tensor], ports: Ports) -> list[Tensor]:
        """Also void the outputs before a check fails, since LiteRT.js would return them."""
        if not has_checks(graph):
            return super().emit_outputs(graph, arguments, ports)
        *nodes, check = gather_checks(graph, numbered=False).nodes
        unchecked = Graph(graph.inputs, nodes, [*graph.outputs, check.inputs[0]])
        *results, failed = self.run(unchecked, arguments)
        state, outputs = set(map(output_name, ports.inputs)), {}
        with self.attributed_to(check):
            for (name, (_, dtype)), value, y in zip(ports.outputs.items(), graph.outputs, results):
                y = y if name in state else self._fill_if(failed, y, void(value.dtype))
                outputs[name] = self.cast(y, dtype)
        self._awaited = [y for name, y in outputs.items() if name not in state]
        self.run(Graph([], [check], []))
        return list(outputs.values())

    def _fill_if(self, condition: Tensor, y: Tensor, value: np.ndarray) -> Tensor:
        filler = constant(value.astype(y.dtype))
        if y.shape:
            filler = self.step("FILL", self._shape_of(y), filler, shape=y.shape, dtype=y.dtype)
        # No delegate takes the older SELECT, and a GPU need not keep NaN.
        return self.step("SELECT", condition, filler, y, shape=y.shape, dtype=y.dtype)

    def _shape_of(self, x: Tensor) -> Tensor:
        rank = len(x.shape)
        return self.step("SHAPE", x, shape=(rank,), dtype=dtypes.INT32, outType=dtypes.INT32)

    def scalar(self, dim: Dim) -> Tensor:
        return self.reshape(self.vector([dim]), ())

    def reshape(self, x: Tensor, shape: Shape) -> Tensor:
        """`x` in another shape. A constant needs no operator for that."""
        if x.data is not None and dims.is_static(*shape):
            return Tensor(shape, x.dtype, x.data.reshape(shape), x.value)
        return x if x.shape == shape else self._reshape_operator(x, shape)

    def _reshape_operator(self, x: Tensor, shape: Shape) -> Tensor:
        sizes = static_sizes(shape)
        can_infer = sizes.count(-1) == 1 and 0 not in sizes
        return self.step("RESHAPE", x, self.vector(sizes if can_infer else shape), shape=shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        """`x` with its axes in another order. A constant needs no operator for that."""
        shape = tuple(x.shape[axis] for axis in order)
        if x.data is not None:
            return Tensor(shape, x.dtype, x.data.transpose(order), x.value)
        return self.step("TRANSPOSE", x, self.vector(order), shape=shape)
