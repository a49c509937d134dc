"""The tolerance of each output: the user's, or one for the coarsest float it is computed in."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry, ResetEntry
from jax2tf.frontend.importer import import_jaxpr, physical
from jax2tf.frontend.state import output_name
from jax2tf.ir.graph import Node, Value

# Primitives that only move or select elements, and so round nothing.
MOVES = frozenset(
    """reshape transpose squeeze broadcast_in_dim slice dynamic_slice dynamic_update_slice gather
    concatenate split stack unstack tile rev pad select_n copy stop_gradient device_put name
    sharding_constraint""".split()  # noqa: SIM905
)
_FLOAT32 = 1e-3
_ByOutput = dict[Entry, dict[str, float]]


class Tolerances(NamedTuple):
    """The largest relative error to accept, by entry and output."""

    on_samples: _ByOutput
    on_probes: _ByOutput
    are_fixed: bool  # Whether the user's `tolerance` has no say in them.

    @property
    def loosest(self) -> float:
        own = (x for entry, x in self.on_samples.items() if not isinstance(entry, ResetEntry))
        return max(max(by_output.values()) for by_output in own)


def choose_tolerances(
    entries: Sequence[Entry], tolerance: float | None, quantised: bool
) -> Tolerances:
    """The tolerances in floats. If the export is `quantised` later, `tolerance` is for that."""
    defaults = _default_tolerances(entries)
    if tolerance is None or quantised:
        return Tolerances(defaults, defaults, quantised)
    on_samples = {entry: dict.fromkeys(entry.outputs, tolerance) for entry in entries}
    # A tolerance below the default is meant for typical inputs, so it cannot tighten the probes'.
    on_probes = {e: {name: max(x, tolerance) for name, x in defaults[e].items()} for e in entries}
    return Tolerances(on_samples, on_probes, False)


def _of_dtype(dtype: np.dtype) -> float:
    """A dtype's tolerance. It is far above one rounding error, as sums are not in JAX's order."""
    if not dtypes.is_inexact(dtype):
        return 0.0
    if dtype.itemsize < 4:
        return 0.1 if dtype.kind == "V" else 0.02
    return _FLOAT32 if dtype in (dtypes.FLOAT32, dtypes.COMPLEX64) else 1e-8


def _of_result(node: Node, result: Value) -> float:
    """The tolerance for what the node itself rounds. Moving or widening a narrow float is exact."""
    is_widened = node.op == "convert_element_type" and node.inputs[0].dtype.itemsize == 1
    is_exact = node.op in MOVES or is_widened or node.regions
    return 0.0 if is_exact and result.dtype.itemsize < 4 else _of_dtype(result.dtype)


def _dependencies(node: Node) -> Iterable[tuple[Sequence[Value], Value]]:
    """Yield (sources, value) for each of the node's results and its regions' inputs."""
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
        for first, new, *targets in zip(
            node.inputs, body.outputs, test.inputs, body.inputs, node.outputs
        ):
            yield from (([first, new, *test.outputs], target) for target in targets)
    else:
        yield from ((node.inputs, result) for result in node.outputs)


def _default_tolerances(entries: Sequence[Entry]) -> _ByOutput:
    """Propagate each node's tolerance forward, so that an output gets the largest before it."""
    equations = (equation for entry in entries for equation in compat.equations(entry.jaxpr))
    kinds = {physical(var.aval)[1] for equation in equations for var in equation.outvars}
    if set(map(_of_dtype, kinds)) <= {0.0, _FLOAT32}:
        return {entry: dict.fromkeys(entry.outputs, _FLOAT32) for entry in entries}

    graphs = {entry: import_jaxpr(entry.jaxpr) for entry in entries}
    readers: defaultdict[object, list[object]] = defaultdict(list)
    pending: list[tuple[float, object]] = []
    for entry, graph in graphs.items():
        for node in graph.walk():
            pending += [(_of_result(node, result), result) for result in node.outputs]
            for sources, value in _dependencies(node):
                for source in sources:
                    readers[source].append(value)
        # State carries one signature's rounding errors to every other.
        inputs = dict(zip(entry.inputs, graph.inputs))
        outputs = dict(zip(entry.outputs, graph.outputs))
        for name in entry.state.names:
            readers[outputs[output_name(name)]].append(name)
            readers[name].append(inputs[name])
    found: dict[object, float] = {}
    pending.sort(key=lambda pair: pair[0])
    while pending:  # The coarsest first, so each value is settled when it is first met.
        tolerance, key = pending.pop()
        if key not in found:
            found[key] = tolerance
            pending += [(tolerance, reader) for reader in readers[key]]
    return {
        entry: {name: found.get(x) or _FLOAT32 for name, x in zip(entry.outputs, graph.outputs)}
        for entry, graph in graphs.items()
    }
