"""The version of each operator, by which an older runtime knows that it cannot run a file.

The numbers are those of LiteRT's `op_version.cc`, for the cases that we write.
"""

from jax2tf.backends.common.subgraph import Operator

_BY_DTYPE = {
    "int8": """ADD:2 SUB:2 MUL:3 CONV_2D:3 DEPTHWISE_CONV_2D:3 FULLY_CONNECTED:4 BATCH_MATMUL:2
        MAX_POOL_2D:2 AVERAGE_POOL_2D:2 MEAN:2 RELU:2 RELU6:2 LOGISTIC:2 TANH:2 GELU:2 TRANSPOSE:2
        SLICE:2 STRIDED_SLICE:2 SPLIT:2 SPLIT_V:2 CONCATENATION:2 PAD:2 PADV2:2 GATHER:2
        DEQUANTIZE:2 CAST:3 SOFTMAX:2""",
    "int16": """ADD:3 SUB:5 MUL:4 CONV_2D:4 DEPTHWISE_CONV_2D:5 FULLY_CONNECTED:7 BATCH_MATMUL:3
        MAX_POOL_2D:3 AVERAGE_POOL_2D:3 MEAN:3 RELU:3 RELU6:3 LOGISTIC:3 TANH:3 SOFTMAX:3
        TRANSPOSE:5 SLICE:4 SPLIT:4 SPLIT_V:2 CONCATENATION:3 PAD:3 PADV2:3 DEQUANTIZE:3""",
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
# With int8 weights by channel, and float data.
_HYBRID = {"FULLY_CONNECTED": 12, "CONV_2D": 5, "DEQUANTIZE": 5}
_FIVE_AXES = {"PAD": 4, "PADV2": 4, "SLICE": 5}
# The first version that the WebGPU delegate does not take, where the CPU has one.
_BEYOND_GPU = {
    "CONV_2D": 7,
    "DEPTHWISE_CONV_2D": 7,
    "TRANSPOSE_CONV": 4,
    "MAX_POOL_2D": 3,
}
_DATA_SECOND = {"SPLIT", "FILL"}


def version_of(operator: Operator) -> int:
    opcode, attributes = operator.opcode, operator.attributes
    inputs = [x for x in operator.inputs if x is not None]
    if not inputs:
        return 1
    typed = [inputs[opcode in _DATA_SECOND], *(operator.outputs if opcode == "CAST" else ())]
    found = [_LOWEST.get(opcode, 1), *(_VERSIONS.get((opcode, x.dtype.name), 1) for x in typed)]
    by_channel = any(x.quantisation and x.quantisation.scales.size > 1 for x in inputs)
    if opcode in _HYBRID and by_channel and operator.outputs[0].quantisation is None:
        found.append(_HYBRID[opcode])
    elif attributes.get("asymmetricQuantizeInputs"):
        found.append(9)
    if operator.cpu_only:
        found.append(_BEYOND_GPU.get(opcode, 1))
    if opcode == "DYNAMIC_UPDATE_SLICE" and inputs[2].dtype == "int64":
        found.append(2)
    if opcode == "CONV_2D" and inputs[0].shape[-1] != inputs[1].shape[-1]:
        found.append(6)
    if opcode in _FIVE_AXES and len(inputs[0].shape) > 4:
        found.append(_FIVE_AXES[opcode])
    if opcode == "TRANSPOSE_CONV" and "fusedActivationFunction" in attributes:
        found.append(4)
    if opcode == "DEPTHWISE_CONV_2D" and {
        attributes["dilationHFactor"],
        attributes["dilationWFactor"],
    } != {1}:
        found.append(2)
    return max(found)
