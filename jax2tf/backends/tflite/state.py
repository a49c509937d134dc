"""Keeps a model's state in LiteRT's variables, which all signatures of a file share."""

from collections import Counter
from collections.abc import Mapping

import numpy as np

from jax2tf.backends.common.subgraph import (
    Attribute,
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    constant,
)

# The dtype of a variable's handle.
RESOURCE = np.dtype(object)
# The name of a variable that nothing reads. No part of a state has a space in its name.
_CHECKED = "checks passed"


def move_to_variables(
    entry_point: EntryPoint, state: Mapping[str, str], initialiser: Subgraph | None
) -> EntryPoint:
    """Replace the inputs and outputs that are state by reads and assignments of variables.

    Each of those copies its tensor, so it stands beside the tensor's use, while that is in the
    cache. But nothing is assigned before the last check, so that a failed call changes nothing.

    Args:
      entry_point: Its subgraph is changed in place.
      state: From the name of each input that is state, to that of the output with its new value.
      initialiser: The subgraph to run once, before the first call.
    """
    subgraph = entry_point.subgraph
    inputs = dict(zip(entry_point.input_names, subgraph.inputs))
    outputs = dict(zip(entry_point.output_names, subgraph.outputs))
    old = {inputs.pop(name): name for name in state}
    new = {outputs.pop(output): name for name, output in state.items()}
    for y, producer in subgraph.producers().items():  # A mere copy needs no assignment.
        if y in new and producer.opcode == "RESHAPE" and old.get(producer.operands[0]) == new[y]:
            del new[y]
    subgraph.outputs = [*outputs.values(), *new]
    subgraph.prune()
    subgraph.operators = _with_variables(subgraph, old, new, initialiser)
    subgraph.inputs, subgraph.outputs = [*inputs.values()], [*outputs.values()]
    return EntryPoint(subgraph, [*inputs], [*outputs])


def as_initialiser(reset: EntryPoint, state: Mapping[str, str]) -> Subgraph:
    """Turn the signature that resets the state into a subgraph for CALL_ONCE, without outputs."""
    subgraph, outputs = reset.subgraph, dict(zip(reset.output_names, reset.subgraph.outputs))
    subgraph.name, subgraph.outputs = "initialise", [outputs[name] for name in state.values()]
    return move_to_variables(reset._replace(output_names=[*state.values()]), state, None).subgraph


def _with_variables(
    subgraph: Subgraph,
    old: Mapping[Tensor, str],
    new: Mapping[Tensor, str],
    initialiser: Subgraph | None,
) -> list[Operator]:
    """The subgraph's operators, with reads of the `old` tensors and assignments of the `new`."""
    unread = {old[x]: x for x in subgraph.operands() if x in old}
    variables = _VariableOperators(initialiser)
    checks_left, waiting = sum(x.is_check for x in subgraph.operators), list[Tensor]()
    # An assignment between an update and the branches that read it would split XNNPACK's work.
    branches_left = Counter(x for y in subgraph.operators if y.opcode == "IF" for x in y.operands)
    for operator in subgraph.operators:
        waiting += [y for y in operator.outputs if y in new]
        checks_left -= operator.is_check
        branches_left.subtract(operator.operands if operator.opcode == "IF" else ())
        assigned = [] if checks_left else [y for y in waiting if not branches_left[y]]
        waiting = [y for y in waiting if y not in assigned] if assigned else waiting
        for name in [old[x] for x in operator.operands if x in old] + [new[y] for y in assigned]:
            if name in unread:
                variables.read(name, unread.pop(name))
        variables.operators.append(operator)
        if operator.is_check:
            # A delegate reorders operators, except those on variables.
            variables.assign(_CHECKED, operator.outputs[0])
        for y in assigned:
            variables.assign(new[y], y)
    return variables.operators


class _VariableOperators:
    """A list of operators, to which reads and assignments can be appended.

    A scalar is held as a vector, since reading one would make the whole subgraph's shapes dynamic.
    """

    def __init__(self, initialiser: Subgraph | None) -> None:
        self.operators: list[Operator] = []
        self._handles: dict[str, Tensor] = {}
        if initialiser:
            self.operators.append(Operator("CALL_ONCE", [], [], {"initSubgraphIndex": initialiser}))

    def read(self, name: str, x: Tensor) -> None:
        held = x if x.shape else Tensor((1,), x.dtype)
        self.operators.append(Operator("READ_VARIABLE", [self._handle(name)], [held]))
        self._reshape(held, x)

    def assign(self, name: str, y: Tensor) -> None:
        held = y if y.shape else Tensor((1,), y.dtype)
        self._reshape(y, held)
        self.operators.append(Operator("ASSIGN_VARIABLE", [self._handle(name), held], []))

    def _handle(self, name: str) -> Tensor:
        if name not in self._handles:
            self._handles[name] = handle = Tensor((), RESOURCE, name=name)
            attributes: dict[str, Attribute] = {"container": b"", "sharedName": name.encode()}
            self.operators.append(Operator("VAR_HANDLE", [], [handle], attributes))
        return self._handles[name]

    def _reshape(self, x: Tensor, y: Tensor) -> None:
        if x is not y:
            self.operators.append(Operator("RESHAPE", [x, constant(y.shape, np.int32)], [y]))
