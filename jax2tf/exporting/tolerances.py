"""Each output's default tolerance, by the coarsest float type that it is computed in."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

import numpy as np

from jax2tf import dtypes
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import import_jaxpr, physical
from jax2tf.frontend.state import output_name
from jax2tf.ir.graph import Node, Value

MOVES = frozenset(
    """reshape transpose squeeze broadcast_in_dim slice dynamic_slice dynamic_update_slice gather
    concatenate split stack unstack tile rev pad select_n copy stop_gradient device_put name
    sharding_constraint""".split()  # noqa: SIM905
)
_FLOAT32 = 1e-3
Tolerances = dict[Entry, dict[str, float]]


def _of_dtype(dtype: np.dtype) -> float:
    """Sums are not in JAX's order, so these are far above one rounding error."""
    if not dtypes.is_inexact(dtype):
        return 0.0
    if dtype.itemsize < 4:
        return 0.1 if dtype.kind == "V" else 0.02
    return _FLOAT32 if dtype in (dtypes.FLOAT32, dtypes.COMPLEX64) else 1e-8


def _own(node: Node, result: Value) -> float:
    """Moving narrow weights about, or widening codes, loses nothing."""
    is_widened = node.op == "convert_element_type" and node.inputs[0].dtype.itemsize == 1
    is_exact = node.op in MOVES or is_widened or node.regions
    return 0.0 if is_exact and result.dtype.itemsize < 4 else _of_dtype(result.dtype)


def _flows(node: Node) -> Iterable[tuple[Sequence[Value], Value]]:
    """Values, each with those that it is made from."""
    if node.op == "cond":
        for result, *choices in zip(node.outputs, *(x.outputs for x in node.regions)):
            yield [*node.inputs, *choices], result
    elif node.op == "scan":
        (body,), carried = node.regions, node.params["num_carry"]
        yield from (([x], y) for x, y in zip(node.inputs, body.inputs))
        yield from (([x], y) for x, y in zip(body.outputs[:carried], body.inputs))
        yield from (([x], y) for x, y in zip(body.outputs, node.outputs))
    elif node.op == "while":
        test, body = node.regions
        for first, new, *places in zip(
            node.inputs, body.outputs, test.inputs, body.inputs, node.outputs
        ):
            yield from (([first, new, *test.outputs], place) for place in places)
    else:
        yield from ((node.inputs, result) for result in node.outputs)


def default_tolerances(entries: Sequence[Entry]) -> Tolerances:
    equations = (equation for entry in entries for equation in compat.equations(entry.jaxpr))
    kinds = {physical(var.aval)[1] for equation in equations for var in equation.outvars}
    if set(map(_of_dtype, kinds)) <= {0.0, _FLOAT32}:
        return {entry: dict.fromkeys(entry.outputs, _FLOAT32) for entry in entries}

    graphs = {entry: import_jaxpr(entry.jaxpr) for entry in entries}
    readers: defaultdict[object, list[object]] = defaultdict(list)
    pending: list[tuple[float, object]] = []
    for entry, graph in graphs.items():
        for node in graph.walk():
            pending += [(_own(node, result), result) for result in node.outputs]
            for sources, value in _flows(node):
                for source in sources:
                    readers[source].append(value)
        # State carries one signature's rounding errors to every other.
        inputs, outputs = (
            dict(zip(entry.inputs, graph.inputs)),
            dict(zip(entry.outputs, graph.outputs)),
        )
        for name in entry.state.initial:
            readers[outputs[output_name(name)]].append(name)
            readers[name].append(inputs[name])
    found: dict[object, float] = {}
    pending.sort(key=lambda pair: pair[0])
    while pending:  # The coarsest first, so each value is settled when it is first met.
        tolerance, met = pending.pop()
        if met not in found:
            found[met] = tolerance
            pending += [(tolerance, reader) for reader in readers[met]]
    return {
        entry: {name: found.get(x) or _FLOAT32 for name, x in zip(entry.outputs, graph.outputs)}
        for entry, graph in graphs.items()
    }


def at_least(tolerances: Tolerances, others: Tolerances) -> Tolerances:
    return {
        entry: {name: max(limit, others[entry][name]) for name, limit in limits.items()}
        for entry, limits in tolerances.items()
    }
