"""Operator versions, by which an older runtime refuses a file, and the oldest runtime for a file.

The numbers are those of LiteRT's `op_version.cc` and `runtime_version.cc`, for the cases that we
write. Where a release takes an operator and gets it wrong, they come from running that release.
"""

from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np

from jax2tf.backends.common.subgraph import EntryPoint, Operator, Tensor, all_subgraphs
from jax2tf.backends.tflite.opcodes import ACTIVATION

# By the dtype of the data, as OPCODE:version.
_BY_DTYPE = {
    "int8": """ADD:2 SUB:2 MUL:3 CONV_2D:3 DEPTHWISE_CONV_2D:3 FULLY_CONNECTED:4 BATCH_MATMUL:2
        MAX_POOL_2D:2 AVERAGE_POOL_2D:2 MEAN:2 RELU:2 RELU6:2 LOGISTIC:2 TANH:2 GELU:2 TRANSPOSE:2
        SLICE:2 STRIDED_SLICE:2 SPLIT:2 SPLIT_V:2 CONCATENATION:2 PAD:2 PADV2:2 GATHER:2
        DEQUANTIZE:2 CAST:3 SOFTMAX:2 ABS:2 MAXIMUM:2 MINIMUM:2 SUM:2 REDUCE_MAX:2 REDUCE_MIN:2
        ARG_MAX:2 ARG_MIN:2 BROADCAST_TO:3 REVERSE_V2:3""",
    "int16": """ADD:3 SUB:5 MUL:4 CONV_2D:4 DEPTHWISE_CONV_2D:5 FULLY_CONNECTED:7 BATCH_MATMUL:3
        MAX_POOL_2D:3 AVERAGE_POOL_2D:3 MEAN:3 RELU:3 RELU6:3 LOGISTIC:3 TANH:3 SOFTMAX:3
        TRANSPOSE:5 SLICE:4 SPLIT:4 SPLIT_V:2 CONCATENATION:3 PAD:3 PADV2:3 DEQUANTIZE:3 ABS:3
        MAXIMUM:4 MINIMUM:4 SUM:2 BROADCAST_TO:3 DYNAMIC_UPDATE_SLICE:4""",
    "int4": "DEQUANTIZE:6",
    "bool": "GATHER:3 TRANSPOSE:3 STRIDED_SLICE:3 FILL:2",
    "int32": "SPLIT:3",
    "int64": "ADD:4 SUB:4 MUL:5",
    "uint32": "CAST:2",
    "uint16": "CAST:4",
    "float16": "CAST:5 DEQUANTIZE:3",
}
_VERSIONS = {
    (opcode, dtype): int(version)
    for dtype, text in _BY_DTYPE.items()
    for opcode, version in (entry.split(":") for entry in text.split())
}
_LOWEST = {"BROADCAST_TO": 2, "TRANSPOSE_CONV": 3, "EMBEDDING_LOOKUP": 4}
# With a scale per channel of the weights, and float data.
_HYBRID = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEQUANTIZE": 5}
_FIVE_AXES = {"PAD": 4, "PADV2": 4, "SLICE": 5}
# The first version that the WebGPU delegate does not take, where the CPU has one.
_BEYOND_GPU = {"CONV_2D": 7, "DEPTHWISE_CONV_2D": 7, "TRANSPOSE_CONV": 4, "MAX_POOL_2D": 3}
_DATA_SECOND = {"SPLIT", "FILL"}


def version_of(operator: Operator) -> int:
    """The lowest version of the operator that has all the features which it uses."""
    return max(_required_versions(operator)) if operator.operands else 1


def _required_versions(operator: Operator) -> Iterator[int]:
    opcode, attributes, operands = operator.opcode, operator.attributes, operator.operands
    yield _LOWEST.get(opcode, 1)
    for x in [operands[opcode in _DATA_SECOND], *(operator.outputs if opcode == "CAST" else ())]:
        yield _VERSIONS.get((opcode, x.dtype.name), 1)
    is_per_channel = any(x.quantisation and x.quantisation.scales.size > 1 for x in operands)
    if opcode in _HYBRID and is_per_channel and operator.outputs[0].quantisation is None:
        yield _HYBRID[opcode]
    if attributes.get("asymmetricQuantizeInputs"):
        yield 9
    if operator.cpu_only:
        yield _BEYOND_GPU.get(opcode, 1)
    if opcode in _FIVE_AXES and len(operands[0].shape) > 4:
        yield _FIVE_AXES[opcode]
    match opcode:
        case "DYNAMIC_UPDATE_SLICE" if operands[2].dtype == np.int64:
            yield 2
        case "CONV_2D" if operands[0].shape[-1] != operands[1].shape[-1]:  # In groups.
            yield 6
        case "TRANSPOSE_CONV" if ACTIVATION in attributes:
            yield 4
        case "DEPTHWISE_CONV_2D" if {attributes[f"dilation{x}Factor"] for x in "HW"} != {1}:
            yield 2


class Release(NamedTuple):
    """The first release with some feature, of LiteRT and of the runtime inside TensorFlow."""

    litert: tuple[int, int]
    tensorflow: tuple[int, int]

    def __str__(self) -> str:
        return "LiteRT {}.{} (TensorFlow Lite {}.{})".format(*self.litert, *self.tensorflow)

    @property
    def min_runtime_version(self) -> bytes:
        """The metadata of that name, which has TensorFlow's number in 16 bytes."""
        return "{}.{}.0".format(*self.tensorflow).encode().ljust(16, b"\0")


# Older ones have not been run, so no file claims them.
_OLDEST = Release((1, 0), (2, 14))
# The operator versions that it lacks.
_INTRODUCED = {
    ("FULLY_CONNECTED", 12): Release((1, 0), (2, 17)),
    ("DYNAMIC_UPDATE_SLICE", 2): Release((1, 0), (2, 17)),
    ("EMBEDDING_LOOKUP", 4): Release((1, 0), (2, 18)),
    ("DEQUANTIZE", 6): Release((1, 0), (2, 18)),
    ("DYNAMIC_UPDATE_SLICE", 4): Release((1, 3), (2, 20)),
}
# Earlier releases compute wrong answers with a scale per block: all before 1.3, and XNNPACK in 1.4
# and 2.0 on a CPU with AVX-512. They refuse a file that lists an operator version which came with
# the fix, even though no operator uses it.
_BLOCKWISE_SCALES = Release((2, 1), (2, 21))
BLOCKWISE_MARKER = ("SLICE", 7)
# In the two releases before it, XNNPACK refuses float16 weights beside a float32 bias here.
_FLOAT16_DEPTHWISE = Release((1, 4), (2, 20))


def oldest_runtime(entry_points: Iterable[EntryPoint]) -> Release:
    """The release from which on every one runs the model."""
    needed = [_OLDEST]
    for subgraph in all_subgraphs(entry_points):
        from_float16: set[Tensor] = set()
        for operator in subgraph.operators:
            opcode, operands = operator.opcode, operator.operands
            needed.append(_INTRODUCED.get((opcode, version_of(operator)), _OLDEST))
            if any(x.quantisation and x.quantisation.is_blockwise for x in operands):
                needed.append(_BLOCKWISE_SCALES)
            if opcode == "DEQUANTIZE" and operands[0].dtype == np.float16:
                from_float16.update(operator.outputs)
            if opcode == "DEPTHWISE_CONV_2D" and operands[1] in from_float16:
                needed.append(_FLOAT16_DEPTHWISE)
    return max(needed)
