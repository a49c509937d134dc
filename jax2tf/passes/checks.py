"""Gathering a graph's checks into one at its end, for runtimes that cannot fail just anywhere.

Whether a check has failed, and which, is carried through loops and branches as further state.
A loop stops once one has, since a check may be all that keeps it from running for ever.
"""

import dataclasses
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.loops import match_counter

_NO_MESSAGE = "a check of the model's failed"
# What these do is seen outside the graph, so a failure before them cannot wait for its end.
_SEEN_OUTSIDE = (ops.CALL_TF, "debug_print")
_FALSE = Builder().constant(False)


class _Status(NamedTuple):
    failed: Value
    # The index of the first failure's message.
    number: Value

    def updated(self, first_fields: Sequence[Value]) -> "_Status":
        return _Status(*first_fields, *self[len(first_fields) :])


def has_checks(graph: Graph) -> bool:
    return graph.holds("check")


def gather_checks(graph: Graph, *, numbered: bool = True) -> Graph:
    """check(a), ..., check(b) -> check(a or b) as the last node, with messages numbered from 0.

    The graph has to be legal. It stays as it is, and shares its values and its nodes without
    regions with the result. Without `numbered`, the check does not tell which one failed.
    """
    if not has_checks(graph):
        return graph
    gatherer, b = _CheckGatherer(numbered), Builder()
    status = gatherer.run(b, graph.nodes, _Status(_FALSE, b.constant(0, np.int32)))
    gatherer.add_check(b, status)
    return b.finish(graph.inputs, graph.outputs)


def void(dtype: np.dtype) -> np.ndarray:
    """The output of a failed call where it cannot raise: what JAX reads beyond an array's end."""
    if dtypes.is_inexact(dtype):
        return np.array(np.nan, dtype)
    return dtypes.extreme(dtype, highest=dtype == dtypes.BOOL or dtypes.is_unsigned(dtype))


def _like(values: Sequence[Value]) -> list[Value]:
    return [Value(value.shape, value.dtype) for value in values]


def _has_fixed_length(loop: Node) -> bool:
    """Whether it counts from a constant up to a constant or a dimension, as a scan does."""
    if not (counter := match_counter(loop)):
        return False
    position, limit = counter
    is_known = limit.const is not None or limit.made_by("dim_as_value") is not None
    return is_known and loop.inputs[position].const is not None


class _CheckGatherer:
    """Copies nodes to a builder, with each check replaced by an update of the status."""

    def __init__(self, numbered: bool) -> None:
        self._numbered = numbered
        self._numbers: dict[str, int] = {}
        self._source: object = ""

    def add_check(self, b: Builder, status: _Status) -> None:
        b.source = self._source
        b.add("check", status, [], {"messages": tuple(enumerate(self._numbers))}, effect=True)

    def run(self, b: Builder, nodes: Sequence[Node], status: _Status) -> _Status:
        """Copy the nodes, and return the status after them."""
        for node in nodes:
            b.source = node.source
            if node.op == "check":
                status = self._record(b, node, status)
            elif node.op == "while":
                status = self._loop(b, node, status)
            elif node.regions:
                status = self._branches(b, node, status)
            else:
                if node.effect and node.op in _SEEN_OUTSIDE and status.failed is not _FALSE:
                    self.add_check(b, status)
                b.nodes.append(node)
        return status

    def _carried(self, status: _Status) -> list[Value]:
        return list(status[: 1 + self._numbered])

    def _record(self, b: Builder, check: Node, before: _Status) -> _Status:
        (failed, code), self._source = check.inputs, self._source or check.source
        messages = dict(check.params["messages"]) or {0: _NO_MESSAGE}
        if code.const is not None:
            messages = {0: messages.get(int(code.const), _NO_MESSAGE)}
        numbers = {k: self._numbers.setdefault(x, len(self._numbers)) for k, x in messages.items()}
        number = _look_up(b, numbers, code) if self._numbered else before.number
        if before.failed is _FALSE:
            return _Status(failed, number)
        if self._numbered:
            number = b.op("select", before.failed, before.number, number)
        return _Status(b.op("or", before.failed, failed), number)

    def _branches(self, b: Builder, node: Node, before: _Status) -> _Status:
        has_own, regions = any(map(has_checks, node.regions)), []
        for region in node.regions:
            after = self.run(inner := Builder(), region.nodes, before)
            carried = self._carried(after) if has_own else []
            regions.append(inner.finish(region.inputs, region.outputs + carried))
        results = _like(carried)
        b.nodes.append(
            dataclasses.replace(node, outputs=node.outputs + results, regions=tuple(regions))
        )
        return before.updated(results)

    def _loop(self, b: Builder, node: Node, before: _Status) -> _Status:
        condition, body = node.regions
        carried = self._carried(before) if has_checks(body) else []
        tested, begun, results = _like(carried), _like(carried), _like(carried)
        test, step = Builder(), Builder()
        failed = self.run(test, condition.nodes, before.updated(tested)).failed
        (goes_on,) = condition.outputs
        if failed is not _FALSE and (has_checks(condition) or not _has_fixed_length(node)):
            goes_on = test.op("and", goes_on, test.op("not", failed))
        ended = self._carried(self.run(step, body.nodes, before.updated(begun)))
        regions = (
            test.finish(condition.inputs + tested, [goes_on]),
            step.finish(body.inputs + begun, body.outputs + ended[: len(carried)]),
        )
        inputs, outputs = node.inputs + carried, node.outputs + results
        b.nodes.append(dataclasses.replace(node, inputs=inputs, outputs=outputs, regions=regions))
        if not has_checks(condition):
            return before.updated(results)
        # A condition has one result, so what stopped the loop is found by testing once more.
        (again := Builder()).inline(condition, node.outputs)
        return self.run(b, again.nodes, before.updated(results))


def _look_up(b: Builder, numbers: dict[int, int], code: Value) -> Value:
    """`numbers[code]` as the graph computes it, with `code` clamped to the known ones."""
    low, high = min(numbers), max(numbers)
    if len(set(numbers.values())) == 1:
        return b.constant(numbers[low], np.int32)
    table = b.constant([numbers.get(key, numbers[low]) for key in range(low, high + 1)], np.int32)
    first, last = b.constant(low, np.int32), b.constant(high, np.int32)
    inside = b.op("maximum", b.op("minimum", code, last), first)
    return b.op("take", table, b.op("sub", inside, first), shape=(), axis=0)
