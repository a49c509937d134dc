"""What LiteRT's GPU delegate accepts, as `gpu_compatibility.cc` and `model_builder.cc` have it."""

from collections.abc import Sequence

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tflite import compatibility
from jax2tf.backends.tflite.model import Operator, Signature

_COMPARISONS = {"EQUAL", "NOT_EQUAL", "LESS", "LESS_EQUAL", "GREATER", "GREATER_EQUAL"}
_BINARY = {
    *_COMPARISONS,
    "ADD",
    "SUB",
    "MUL",
    "DIV",
    "FLOOR_DIV",
    "FLOOR_MOD",
    "POW",
    "MAXIMUM",
    "MINIMUM",
}
_WITH_WEIGHTS = {"CONV_2D", "DEPTHWISE_CONV_2D", "TRANSPOSE_CONV", "FULLY_CONNECTED"}
_KNOWN = {
    *_BINARY,
    *_WITH_WEIGHTS,
    *"""ABS AVERAGE_POOL_2D BATCH_MATMUL CAST CONCATENATION COS CUMSUM DEQUANTIZE EXP FLOOR GATHER
    GELU HARD_SWISH LOG LOGICAL_AND LOGISTIC MAX_POOL_2D MEAN NEG PAD PADV2 QUANTIZE REDUCE_MAX
    REDUCE_MIN REDUCE_PROD RELU RELU6 RESHAPE RSQRT SELECT_V2 SIN SLICE SOFTMAX SPLIT SPLIT_V SQRT
    SQUARE STRIDED_SLICE SUM TANH TILE TRANSPOSE""".split(),  # noqa: SIM905
}
_VARIABLES = {"VAR_HANDLE", "READ_VARIABLE", "ASSIGN_VARIABLE", "CALL_ONCE"}
# The operands that may have another dtype than the data's, by operator and position.
_OTHER_DTYPES = {
    ("CAST", 0): {dtypes.INT32, dtypes.BOOL},
    ("GATHER", 1): {dtypes.INT32},
    ("SELECT_V2", 0): {dtypes.BOOL},
    **{("LOGICAL_AND", place): {dtypes.BOOL} for place in (0, 1)},
}
_MAX_RANK = 4
NOT_ASKED_FOR = 'export with delegate="gpu" to keep more ops there, and to list those that are not'


def fallbacks(signatures: Sequence[Signature]) -> list[str]:
    reasons = ((operator, _obstacle(operator)) for operator in compatibility.operators(signatures))
    return compatibility.by_line((operator, reason) for operator, reason in reasons if reason)


def _obstacle(operator: Operator) -> str | None:
    code = operator.code
    live = {i: x for i, x in enumerate(operator.inputs) if x and x.data is None}
    tensors = [*live.values(), *operator.outputs]
    if operator.declined:
        return operator.declined
    if code in _VARIABLES:
        return "the delegate has no variables; set explicit_state=True"
    if not all(dims.is_static(*x.shape) for x in tensors) or code == "SHAPE":
        return "the delegate needs fixed sizes"
    if code not in _KNOWN:
        return "the delegate has no such op"
    if (rank := max(len(x.shape) for x in tensors)) > _MAX_RANK:
        return f"it has {rank} axes, and the delegate takes {_MAX_RANK}"
    foreign = [x.dtype for i, x in live.items() if x.dtype not in _OTHER_DTYPES.get((code, i), ())]
    foreign += [
        y.dtype for y in operator.outputs if code not in {*_COMPARISONS, "LOGICAL_AND", "CAST"}
    ]
    on_codes = all(x.encoding and x.dtype == np.int8 for x in tensors if x.dtype != dtypes.FLOAT32)
    if (
        not on_codes
        and (other := next((x for x in foreign if x != dtypes.FLOAT32), None)) is not None
    ):
        return f"it computes in {other}"
    return _wrong_form(operator)


def _wrong_form(operator: Operator) -> str | None:
    code, options, result = operator.code, operator.options, operator.outputs[0]
    first, *others = (x for x in operator.inputs if x)
    if code in ("SLICE", "STRIDED_SLICE", "PAD", "PADV2"):
        if any(x.data is None for x in others):
            return "its bounds are computed at run time"
        if len(first.shape) < 3 or options.get("endMask"):
            return "it needs three or four axes"
    if code == "GATHER" and (len(others[0].shape) != 1 or first.data is not None):
        return "the delegate gathers only from computed arrays, by a vector of indices"
    if code == "BATCH_MATMUL" and (first.data is not None or others[0].data is not None):
        return "one of its factors is a constant stack of matrices"
    if code in _WITH_WEIGHTS and others[0].encoding and others[0].dtype != np.int8:
        return "its weights are in int4"
    if code in _BINARY and result.shape not in (first.shape, others[0].shape):
        return "both of its operands are broadcast"
    return None
