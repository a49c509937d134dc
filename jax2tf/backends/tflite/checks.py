"""Making a call fail on LiteRT, which has no assertions: by a lookup that is out of range.

GATHER_ND tests its indices, and neither XNNPACK nor the GPU delegate takes it. Its error cannot
carry a message, so that is the name of its result.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.tflite.model import Operator, Subgraph, Tensor, constant

if TYPE_CHECKING:
    from jax2tf.backends.tflite.context import Context

_PREFIX = "check: "
_LONGEST_NAME = 1000


def fail_if(ctx: Context, failed: Tensor, message: str, after: Sequence[Tensor] = ()) -> None:
    """A delegate reorders operators, so the table is made from the tensors that must come first."""
    table = constant([[0]], np.int32)
    if after:
        parts = [ctx.vector([0]), *map(ctx.shape_of, after)]
        count = sum(x.shape[0] for x in parts)
        table = ctx.reshape(ctx.step("CONCATENATION", *parts, shape=(count,)), (1, count))
    types = {"inDataType": dtypes.BOOL, "outDataType": dtypes.INT32}
    index = ctx.step("CAST", ctx.reshape(failed, (1,)), shape=(1,), dtype=dtypes.INT32, **types)
    result = ctx.step("GATHER_ND", table, index, shape=table.shape[1:])
    result.name = (_PREFIX + message)[:_LONGEST_NAME]


def replaced_if(ctx: Context, failed: Tensor, y: Tensor, value: np.ndarray) -> Tensor:
    """By the older SELECT, which no delegate takes: a GPU need not keep NaN."""
    filler = constant(value.astype(y.dtype))
    filler = (
        ctx.step("FILL", ctx.shape_of(y), filler, shape=y.shape, dtype=y.dtype)
        if y.shape
        else filler
    )
    return ctx.step("SELECT", failed, filler, y, shape=y.shape, dtype=y.dtype)


def is_check(operator: Operator) -> bool:
    return operator.code == "GATHER_ND" and operator.outputs[0].name.startswith(_PREFIX)


def prune_but_for_checks(subgraph: Subgraph) -> None:
    outputs = subgraph.outputs
    subgraph.outputs = outputs + [x.outputs[0] for x in subgraph.operators if is_check(x)]
    subgraph.prune()
    subgraph.outputs = outputs
