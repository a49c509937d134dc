"""Gathering a graph's checks into one at its end, for runtimes that cannot fail just anywhere.

Whether a check has failed, and which, is carried through loops and branches as further state.
A loop stops once one has, since a check may be all that keeps it from running for ever.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import match

_NO_MESSAGE = "a check of the model's failed"
# What these do is seen outside the graph, so a failure before them cannot wait for its end.
_SEEN_OUTSIDE = (ops.CALL_TF, "debug_print")


class _Status(NamedTuple):
    failed: Value
    # The place of the first failure's message.
    number: Value


def has_checks(graph: Graph) -> bool:
    return any(node.op == "check" for node in graph.walk())


def gather_checks(graph: Graph, *, numbered: bool = True) -> Graph:
    """A legal graph as one whose last node checks all; its codes count its messages from 0.

    Without `numbered`, it does not tell which check failed. The graph that is given stays as it
    is, and shares its values and its nodes without regions with the result.
    """
    if not has_checks(graph):
        return graph
    gatherer, nodes = _Gatherer(numbered), list[Node]()
    status = gatherer.run(graph.nodes, _Status(_FALSE, _constant(0)), nodes)
    return Graph(graph.inputs, [*nodes, gatherer.check(status)], graph.outputs)


def void(dtype: np.dtype) -> np.ndarray:
    """What a failed call gives where it cannot raise: as JAX reads beyond the end of an array."""
    if dtypes.is_inexact(dtype):
        return np.array(np.nan, dtype)
    return dtypes.extreme(dtype, highest=dtype == dtypes.BOOL or dtypes.is_unsigned(dtype))


def _constant(data: object, dtype: np.dtype = dtypes.INT32) -> Value:
    array = np.asarray(data, dtype)
    return Value(array.shape, dtype, const=array)


_FALSE = _constant(False, dtypes.BOOL)


def _scalar_op(nodes: list[Node], op: str, *inputs: Value, **params: object) -> Value:
    node = Node(op, list(inputs), params, [], source=nodes[-1].source if nodes else "")
    node.outputs = [Value((), inputs[op == "select"].dtype, node)]
    nodes.append(node)
    return node.output


def _like(values: Sequence[Value]) -> list[Value]:
    return [Value(value.shape, value.dtype) for value in values]


def _has_fixed_length(loop: Node) -> bool:
    """Whether it counts from a constant up to a constant or a dimension, as a scan does."""
    condition, body = loop.regions
    found = match(("lt", "count", "limit"), condition.outputs[0])
    if not found or found["count"] not in condition.inputs:
        return False
    place, limit = condition.inputs.index(found["count"]), found["limit"]
    counts = match(("add", "count", 1.0), body.outputs[place], {"count": body.inputs[place]})
    is_known = limit.const is not None or limit.made_by("dim_as_value")
    return bool(counts and is_known and loop.inputs[place].const is not None)


class _Gatherer:
    def __init__(self, numbered: bool) -> None:
        self._numbered = numbered
        self._numbers: dict[str, int] = {}
        self._source: object = ""

    def check(self, status: _Status) -> Node:
        messages = tuple(enumerate(self._numbers))
        return Node(
            "check", list(status), {"messages": messages}, [], effect=True, source=self._source
        )

    def run(self, nodes: Sequence[Node], status: _Status, out: list[Node]) -> _Status:
        """Appends to `out` what stands for `nodes`, and returns the status after them."""
        for node in nodes:
            if node.op == "check":
                status = self._noted(node, status, out)
            elif node.op == "while":
                status = self._loop(node, status, out)
            elif node.regions:
                status = self._branches(node, status, out)
            else:
                if node.effect and node.op in _SEEN_OUTSIDE and status.failed is not _FALSE:
                    out.append(self.check(status))
                out.append(node)
        return status

    def _carried(self, status: _Status) -> list[Value]:
        return list(status[: 1 + self._numbered])

    def _status(self, carried: Sequence[Value], before: _Status) -> _Status:
        return _Status(*carried, *before[len(carried) :])

    def _noted(self, check: Node, before: _Status, out: list[Node]) -> _Status:
        (failed, code), self._source = check.inputs, self._source or check.source
        messages = dict(check.params["messages"]) or {0: _NO_MESSAGE}
        if code.const is not None:
            messages = {0: messages.get(int(code.const), _NO_MESSAGE)}
        numbers = {k: self._numbers.setdefault(x, len(self._numbers)) for k, x in messages.items()}
        number = _looked_up(numbers, code, out) if self._numbered else before.number
        if before.failed is _FALSE:
            return _Status(failed, number)
        if self._numbered:
            number = _scalar_op(out, "select", before.failed, before.number, number)
        return _Status(_scalar_op(out, "or", before.failed, failed), number)

    def _branches(self, node: Node, before: _Status, out: list[Node]) -> _Status:
        has_own, regions = any(map(has_checks, node.regions)), []
        for region in node.regions:
            nodes: list[Node] = []
            after = self.run(region.nodes, before, nodes)
            carried = self._carried(after) if has_own else []
            regions.append(Graph(region.inputs, nodes, [*region.outputs, *carried]))
        results = _like(carried)
        out.append(_with(node, node.inputs, node.outputs + results, regions))
        return self._status(results, before)

    def _loop(self, node: Node, before: _Status, out: list[Node]) -> _Status:
        condition, body = node.regions
        carried = self._carried(before) if has_checks(body) else []
        tested, begun, results = _like(carried), _like(carried), _like(carried)
        tests: list[Node] = []
        failed = self.run(condition.nodes, self._status(tested, before), tests).failed
        (goes_on,) = condition.outputs
        if failed is not _FALSE and (has_checks(condition) or not _has_fixed_length(node)):
            goes_on = _scalar_op(tests, "and", goes_on, _scalar_op(tests, "not", failed))
        steps: list[Node] = []
        ended = self._carried(self.run(body.nodes, self._status(begun, before), steps))
        regions = [
            Graph(condition.inputs + tested, tests, [goes_on]),
            Graph(body.inputs + begun, steps, body.outputs + ended[: len(carried)]),
        ]
        out.append(_with(node, node.inputs + carried, node.outputs + results, regions))
        after = self._status(results, before)
        if not has_checks(condition):
            return after
        # A condition has one result, so what stopped the loop is found by testing once more.
        b = Builder()
        return self.run(b.finish([], b.inline(condition, node.outputs)).nodes, after, out)


def _looked_up(numbers: dict[int, int], code: Value, out: list[Node]) -> Value:
    low, high = min(numbers), max(numbers)
    if len(set(numbers.values())) == 1:
        return _constant(numbers[low])
    table = _constant([numbers.get(key, numbers[low]) for key in range(low, high + 1)])
    inside = _scalar_op(out, "minimum", code, _constant(high))
    inside = _scalar_op(out, "maximum", inside, _constant(low))
    return _scalar_op(out, "take", table, _scalar_op(out, "sub", inside, _constant(low)), axis=0)


def _with(node: Node, inputs: list[Value], outputs: list[Value], regions: list[Graph]) -> Node:
    return Node(node.op, inputs, node.params, outputs, tuple(regions), node.effect, node.source)
