"""Makes held state start anew after Micro's `Reset()`.

That sets every variable to zero, or to its zero point, and does not run CALL_ONCE again.
"""

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Attribute, Operator, Subgraph, Tensor, constant
from jax2tf.backends.tflite.state import RESOURCE

# No part of a state has a space in its name.
_STARTED = "has started"


def initialise_after_reset(main: Subgraph, *, starts_at_zero: bool) -> None:
    """CALL_ONCE(initialiser) -> IF(not started, initialiser), or nothing if zeros will do."""
    call, *rest = main.operators
    initialiser = call.attributes["initSubgraphIndex"]
    assert isinstance(initialiser, Subgraph)
    # A variable gets its memory from an assignment.
    if starts_at_zero and _variables(main, "READ_VARIABLE") <= _variables(main, "ASSIGN_VARIABLE"):
        main.operators = rest
        return
    started, inner, outer = Tensor((1,), dtypes.BOOL), _handle(), _handle()
    initialiser.operators += [
        inner,
        Operator("ASSIGN_VARIABLE", [*inner.outputs, constant([True])], []),
    ]
    branches: dict[str, Attribute] = {
        "thenSubgraphIndex": Subgraph("started"),
        "elseSubgraphIndex": initialiser,
    }
    read = Operator("READ_VARIABLE", [*outer.outputs], [started])
    main.operators = [outer, read, Operator("IF", [started], [], branches), *rest]


def _variables(subgraph: Subgraph, opcode: str) -> set[Tensor]:
    return {x.operands[0] for x in subgraph.operators if x.opcode == opcode}


def _handle() -> Operator:
    attributes: dict[str, Attribute] = {"container": b"", "sharedName": _STARTED.encode()}
    return Operator("VAR_HANDLE", [], [Tensor((), RESOURCE, name=_STARTED)], attributes)
