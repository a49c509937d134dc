"""Finding the tensors in which -0 has to stay -0, since it may decide the sign of an infinity."""

from collections import defaultdict
from collections.abc import Iterable

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Operator, Subgraph, Tensor
from jax2tf.backends.tflite.opcodes import BIAS_INDEX, group

# The place of the operand that each divides by.
_DIVISOR = {"DIV": 1, "FLOOR_DIV": 1, "RSQRT": 0}
# These give the same for either zero. JAX's sums start from +0 too.
_SAME_FOR_EITHER = {*BIAS_INDEX, *group("ABS SQUARE EXP LOG COS LOGISTIC SOFTMAX BATCH_MATMUL")}


def reaching_a_divisor(subgraphs: Iterable[Subgraph]) -> set[Tensor]:
    """The tensors whose zeros may become divisors, also in another region or in a later call."""
    operators = [operator for subgraph in subgraphs for operator in subgraph.operators]
    assigned = [x.operands[1] for x in operators if x.opcode == "ASSIGN_VARIABLE"]
    sources: defaultdict[Tensor, list[Tensor]] = defaultdict(list)
    for operator in filter(_passes_the_sign_on, operators):
        regions = [x for x in operator.attributes.values() if isinstance(x, Subgraph)]
        given = [*operator.operands, *(y for region in regions for y in region.outputs)]
        for y in [*operator.outputs, *(x for region in regions for x in region.inputs)]:
            sources[y] += assigned if operator.opcode == "READ_VARIABLE" else given
    found: set[Tensor] = set()
    pending = [x.operands[_DIVISOR[x.opcode]] for x in operators if x.opcode in _DIVISOR]
    while pending:
        if (x := pending.pop()) not in found and x.dtype == dtypes.FLOAT32:
            found.add(x)
            pending += sources[x]
    return found


def _passes_the_sign_on(operator: Operator) -> bool:
    if operator.opcode in ("ADD", "SUB"):  # Not beside an epsilon.
        return not any(x.data is not None and x.data.all() for x in operator.operands)
    return operator.opcode not in _SAME_FOR_EITHER
