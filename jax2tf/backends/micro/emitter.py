"""LiteRT's emitter, less the casts and checks that TFLite Micro has no kernels for."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.emitter import Emitter
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.common.subgraph import EntryPoint, QuantisationParameters, Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.ir.graph import Graph

INT8, UINT8 = np.dtype(np.int8), np.dtype(np.uint8)
_UNIT_SCALE = QuantisationParameters(np.ones(1, np.float32))
BYTES_IN_INT8 = _UNIT_SCALE._replace(zero_point=-128)


class MicroEmitter(LiteRtEmitter):
    def entry_point(self, graph: Graph, ports: Ports) -> EntryPoint:
        """The inputs keep the user's names, since Micro has no signatures."""
        return Emitter.entry_point(self, graph, ports)

    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        """CAST has no uint8, so those pass as quantised values with a scale of 1."""
        if x.dtype == dtype:
            return x
        if x.data is not None:  # Cast as the model runs, it would take RAM as well as flash.
            return Tensor(x.shape, dtype, x.data.astype(x.dtype).astype(dtype), x.value)
        if x.dtype == UINT8:
            x.quantisation = _UNIT_SCALE
            floats = self.step("DEQUANTIZE", x, shape=x.shape, dtype=dtypes.FLOAT32)
            return self.cast(floats, dtype)
        if dtype == UINT8:
            signed = self.cast(self.binary("SUB", x, constant(128, x.dtype)), INT8)
            signed.quantisation = BYTES_IN_INT8
            result = self.step("QUANTIZE", signed, shape=x.shape, dtype=dtype)
            result.quantisation = _UNIT_SCALE
            return result
        earlier = self.producers.get(x)
        if earlier and earlier.opcode == "CAST":  # An image's bytes were floats already.
            first = self.producers.get(earlier.operands[0])
            if first and first.opcode == "DEQUANTIZE" and dtype == dtypes.FLOAT32:
                return earlier.operands[0]
        return super().cast(x, dtype)

    def fail_if(self, failed: Tensor, message: str) -> None:
        """Look up an index that is out of range on failure, which only GATHER_ND reports."""
        index = self.cast(self.reshape(failed, (1,)), dtypes.INT32)
        result = self.step("GATHER_ND", constant([[0]], INT8), index, shape=(1,))
        self.producers[result].is_check = True

    def emit_outputs(self, graph: Graph, arguments: Sequence[Tensor], ports: Ports) -> list[Tensor]:
        """A failed call returns an error, so its outputs need not be voided."""
        return Emitter.emit_outputs(self, graph, arguments, ports)

    def binary(self, opcode: str, x: Tensor, y: Tensor) -> Tensor:
        """An elementwise step on operands that broadcast."""
        return self.step(opcode, x, y, shape=np.broadcast_shapes(x.shape, y.shape))
