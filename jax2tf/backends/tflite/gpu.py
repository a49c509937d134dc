"""Lists the operators that LiteRT's GPU delegate leaves to the CPU.

The rules are those of its `gpu_compatibility.cc` and `model_builder.cc`.
"""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.subgraph import EntryPoint, Operator, all_operators
from jax2tf.backends.tflite.compatibility import describe_operators
from jax2tf.backends.tflite.opcodes import BINARY, COMPARISONS, CONVOLUTIONS_2D, POOLS, group

_WITH_WEIGHTS = CONVOLUTIONS_2D | {"FULLY_CONNECTED"}
_SUPPORTED = BINARY | POOLS | _WITH_WEIGHTS
_SUPPORTED |= group(
    """ABS BATCH_MATMUL CAST CONCATENATION COS CUMSUM DEQUANTIZE EXP FLOOR GATHER GELU HARD_SWISH
    LOG LOGICAL_AND LOGISTIC MEAN NEG PAD PADV2 QUANTIZE REDUCE_MAX REDUCE_MIN REDUCE_PROD RELU
    RELU6 RESHAPE RSQRT SELECT_V2 SIN SLICE SOFTMAX SPLIT SPLIT_V SQRT SQUARE STRIDED_SLICE SUM
    TANH TILE TRANSPOSE"""
)
_VARIABLES = group("VAR_HANDLE READ_VARIABLE ASSIGN_VARIABLE CALL_ONCE")
# The operands that may have another dtype than the data's, by operator and position.
_OTHER_DTYPES = {
    ("CAST", 0): {dtypes.INT32, dtypes.BOOL},
    ("GATHER", 1): {dtypes.INT32},
    ("SELECT_V2", 0): {dtypes.BOOL},
    **{("LOGICAL_AND", place): {dtypes.BOOL} for place in (0, 1)},
}
_MAX_RANK = 4
NOT_ASKED_FOR = 'export with delegate="gpu" to keep more ops there, and to list those that are not'


def fallbacks(entry_points: Sequence[EntryPoint]) -> list[str]:
    """A line for the report about each operator that stays on the CPU."""
    reasons = ((operator, _obstacle(operator)) for operator in all_operators(entry_points))
    return describe_operators((operator, reason) for operator, reason in reasons if reason)


def _obstacle(operator: Operator) -> str | None:
    opcode = operator.opcode
    computed = {i: x for i, x in enumerate(operator.inputs) if x and x.data is None}
    tensors = [*computed.values(), *operator.outputs]
    if operator.cpu_only:
        return operator.cpu_only
    if opcode in _VARIABLES:
        return "the delegate has no variables; set explicit_state=True"
    if not all(dims.is_static(*x.shape) for x in tensors) or opcode == "SHAPE":
        return "the delegate needs fixed sizes"
    if opcode not in _SUPPORTED:
        return "the delegate has no such op"
    if (rank := max(len(x.shape) for x in tensors)) > _MAX_RANK:
        return f"it has {rank} axes, and the delegate takes {_MAX_RANK}"
    kinds = [
        x.dtype for i, x in computed.items() if x.dtype not in _OTHER_DTYPES.get((opcode, i), ())
    ]
    if opcode not in {*COMPARISONS, "LOGICAL_AND", "CAST"}:
        kinds += [y.dtype for y in operator.outputs]
    not_float = [x for x in tensors if x.dtype != dtypes.FLOAT32]
    is_quantised = all(x.quantisation and x.dtype == np.int8 for x in not_float)
    if not is_quantised and (others := [dtype for dtype in kinds if dtype != dtypes.FLOAT32]):
        return f"it computes in {others[0]}"
    return _unsupported_operands(operator)


def _unsupported_operands(operator: Operator) -> str | None:
    opcode, attributes, result = operator.opcode, operator.attributes, operator.outputs[0]
    first, *others = operator.operands
    if opcode in ("SLICE", "STRIDED_SLICE", "PAD", "PADV2"):
        if any(x.data is None for x in others):
            return "its bounds are computed at run time"
        if len(first.shape) < 3 or attributes.get("endMask"):
            return "it needs three or four axes"
    if opcode == "GATHER" and (len(others[0].shape) != 1 or first.data is not None):
        return "the delegate gathers only from computed arrays, by a vector of indices"
    if opcode == "BATCH_MATMUL" and (first.data is not None or others[0].data is not None):
        return "one of its operands is a constant stack of matrices"
    if opcode in _WITH_WEIGHTS and others[0].quantisation and others[0].dtype != np.int8:
        return "its weights are in int4"
    if opcode in BINARY and result.shape not in (first.shape, others[0].shape):
        return "both of its operands are broadcast"
    return None
