"""Making a call fail on LiteRT, which has no assertions: by a lookup that is out of range.

GATHER_ND tests its indices in every runtime, and no CPU or GPU delegate takes it. Its error cannot
carry a message, so that is the name of its result.
"""

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.tflite.model import Operator, Subgraph, Tensor, constant

_PREFIX = "check: "
_LONGEST_NAME = 1000


def failing_if(failed: Tensor, message: str) -> list[Operator]:
    """`failed` is a vector of one boolean."""
    index = Tensor((1,), dtypes.INT32)
    result = Tensor((1,), np.dtype(np.int8), name=(_PREFIX + message)[:_LONGEST_NAME])
    return [
        Operator(
            "CAST", [failed], [index], {"inDataType": failed.dtype, "outDataType": index.dtype}
        ),
        Operator("GATHER_ND", [constant([[0]], np.int8), index], [result], {}),
    ]


def is_check(operator: Operator) -> bool:
    return operator.code == "GATHER_ND" and operator.outputs[0].name.startswith(_PREFIX)


def prune_but_for_checks(subgraph: Subgraph) -> None:
    outputs = subgraph.outputs
    subgraph.outputs = outputs + [x.outputs[0] for x in subgraph.operators if is_check(x)]
    subgraph.prune()
    subgraph.outputs = outputs
