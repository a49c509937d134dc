"""Checking a graph against the op set. With JAX2TF_VERIFY=1, as in the tests, after every pass."""

import os
from collections import ChainMap
from collections.abc import Callable, Iterator, Sequence

from jax2tf import dtypes
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.schema import Role, Schema, is_of_type

IsLegal = Callable[[Node], bool]


class InvalidGraphError(AssertionError):
    """A fault in a pass, and never in the user's program."""


def checked(graph: Graph, after: str, is_legal: IsLegal | None = None) -> Graph:
    """Return the graph, verified first if JAX2TF_VERIFY=1. `after` names the last pass."""
    if os.environ.get("JAX2TF_VERIFY") == "1":
        verify(graph, after, is_legal)
    return graph


def verify(graph: Graph, after: str, is_legal: IsLegal | None = None) -> None:
    """Raise if the graph is malformed, or if `is_legal` is given and fails for a node."""
    if faults := list(_faults(graph, ChainMap(), is_legal)):
        raise InvalidGraphError(f"after {after}: " + "; ".join(faults[:5]))


def _faults(graph: Graph, outer: ChainMap[Value, None], is_legal: IsLegal | None) -> Iterator[str]:
    defined = outer.new_child(dict.fromkeys(graph.inputs))

    def is_available(value: Value) -> bool:
        if value.const is None:
            return value in defined
        return (value.const.shape, value.const.dtype) == (value.shape, value.dtype)

    for node in graph.nodes:
        found = list(_node_faults(node, is_legal))
        if not all(map(is_available, node.inputs)):
            found.append("an operand is not defined before it, or is a malformed constant")
        if any(value in defined for value in node.outputs):
            found.append("a result is defined twice")
        for fault in found:
            types = [f"{x.dtype}{list(x.shape)}" for x in node.inputs + node.outputs]
            yield f"{node.op} {types} {node.params!s:.200} at {node.source}: {fault}"
        for region in node.regions:
            yield from _faults(region, defined, is_legal)
        defined.update(dict.fromkeys(node.outputs))
    if not all(map(is_available, graph.outputs)):
        yield "an output is not defined"


def _node_faults(node: Node, is_legal: IsLegal | None) -> Iterator[str]:
    if is_legal and not is_legal(node):
        yield "the target cannot run it"
    # Until it is lowered, an equation has JAX's parameters, even where one of our ops has its name.
    if (schema := ops.SCHEMAS.get(node.op)) is None or (node.primitive and not is_legal):
        return
    faults = list(_type_faults(node, schema))
    yield from faults
    if not faults and not schema.fits(node):
        yield "its shapes do not fit"


def _type_faults(node: Node, schema: Schema) -> Iterator[str]:
    operands = schema.operands
    if schema.variadic and operands:
        operands = list(operands) * max(len(node.inputs), 1)
    for side, roles, values in (
        ("operands", operands, node.inputs),
        ("results", schema.results, node.outputs),
    ):
        if roles is not None and not _have_roles(node, values, roles):
            yield f"its {side} are not {[role.name for role in roles]}"
    if len(node.regions) != schema.regions:
        yield f"it needs {schema.regions} regions"
    kinds = {**schema.params, **schema.optional}
    if not set(schema.params) <= set(node.params) <= set(kinds):
        yield f"its parameters are not {sorted(kinds)}"
    for name, value in node.params.items():
        if name in kinds and not is_of_type(value, kinds[name]):
            yield f"its {name} is not {kinds[name]}"


def _have_roles(node: Node, values: Sequence[Value], roles: Sequence[Role]) -> bool:
    if len(values) != len(roles):
        return False
    wanted = {Role.INDEX: dtypes.INT32, Role.PREDICATE: dtypes.BOOL}
    if Role.DATA in roles:
        wanted[Role.DATA] = ops.computation_dtype(node)
    return all(value.dtype == wanted.get(role, value.dtype) for value, role in zip(values, roles))
