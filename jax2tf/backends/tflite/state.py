"""State that a file holds in variables, which all its signatures share."""

from collections.abc import Mapping

import numpy as np

from jax2tf.backends.tflite.checks import is_check, prune_but_for_checks
from jax2tf.backends.tflite.model import RESOURCE, Operator, Signature, Subgraph, Tensor, constant

# The name of a variable that nothing reads. No part of a state has a space in its name.
_CHECKED = "checks passed"


def hold(signature: Signature, pairs: Mapping[str, str], initialiser: Subgraph | None) -> Signature:
    """`pairs` gives each input that is a part of the state the output that is its new value.

    Reading and assigning each copy a part, so they stand beside its uses, while it is in the cache.
    But nothing is assigned before the last check, so that a call which fails changes nothing.
    """
    subgraph = signature.subgraph
    inputs = dict(zip(signature.inputs, subgraph.inputs))
    outputs = dict(zip(signature.outputs, subgraph.outputs))
    producers = {y: operator for operator in subgraph.operators for y in operator.outputs}
    old = {inputs.pop(name): name for name in pairs}
    new = {outputs.pop(output): name for name, output in pairs.items()}
    for y, name in list(new.items()):
        if producers[y].code == "RESHAPE" and old.get(producers[y].inputs[0]) == name:  # type: ignore[arg-type]
            del new[y]
    subgraph.outputs = [*outputs.values(), *new]
    prune_but_for_checks(subgraph)
    used = {x for operator in subgraph.operators for x in operator.inputs}
    unread = {name: x for x, name in old.items() if x in used}
    variables = _Variables(initialiser)
    checks, waiting = [*filter(is_check, subgraph.operators)], list[Tensor]()
    for operator in subgraph.operators:
        waiting += [y for y in operator.outputs if y in new]
        checks = [check for check in checks if check is not operator]
        assigned, waiting = ([], waiting) if checks else (waiting, [])
        wanted = [old[x] for x in operator.inputs if x in old] + [new[y] for y in assigned]
        for name in wanted:
            if name in unread:
                variables.read(name, unread.pop(name))
        variables.operators.append(operator)
        if is_check(operator):
            # A delegate reorders operators, except those on variables.
            variables.assign(_CHECKED, operator.outputs[0])
        for y in assigned:
            variables.assign(new[y], y)
    subgraph.inputs, subgraph.outputs = [*inputs.values()], [*outputs.values()]
    subgraph.operators = variables.operators
    return signature._replace(inputs=[*inputs], outputs=[*outputs])


def initialiser_from(reset: Signature, pairs: Mapping[str, str]) -> Subgraph:
    """The subgraph that runs before the first call, which may have no outputs."""
    outputs = dict(zip(reset.outputs, reset.subgraph.outputs))
    reset.subgraph.name, reset.subgraph.outputs = "initialise", [outputs[n] for n in pairs.values()]
    return hold(reset._replace(outputs=[*pairs.values()]), pairs, None).subgraph


class _Variables:
    """A scalar is held as a vector: reading one would make the whole subgraph's sizes dynamic."""

    def __init__(self, initialiser: Subgraph | None) -> None:
        self.operators: list[Operator] = []
        self._handles: dict[str, Tensor] = {}
        if initialiser:
            self.operators.append(Operator("CALL_ONCE", [], [], {"initSubgraphIndex": initialiser}))

    def _handle(self, name: str) -> Tensor:
        if name not in self._handles:
            self._handles[name] = handle = Tensor((), RESOURCE, name=name)
            options = {"container": b"", "sharedName": name.encode()}
            self.operators.append(Operator("VAR_HANDLE", [], [handle], {**options}))
        return self._handles[name]

    def _reshape(self, x: Tensor, y: Tensor) -> None:
        if x is not y:
            self.operators.append(Operator("RESHAPE", [x, constant(y.shape, np.int32)], [y], {}))

    def read(self, name: str, x: Tensor) -> None:
        held = x if x.shape else Tensor((1,), x.dtype)
        self.operators.append(Operator("READ_VARIABLE", [self._handle(name)], [held], {}))
        self._reshape(held, x)

    def assign(self, name: str, y: Tensor) -> None:
        held = y if y.shape else Tensor((1,), y.dtype)
        self._reshape(y, held)
        self.operators.append(Operator("ASSIGN_VARIABLE", [self._handle(name), held], [], {}))
