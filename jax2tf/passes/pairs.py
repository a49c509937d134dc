"""Splitting values of a dtype that a runtime lacks into pairs of values of one that it has.

Every result is joined again, by a node that dies once all its users have been split.
"""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jax2tf import dims
from jax2tf.ir import ops
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, TensorType
from jax2tf.ir.graph import Graph, Node, Value

# For each op that only moves elements, the operands that hold indices.
MOVES = {
    **dict.fromkeys(
        """reshape transpose broadcast rev concatenate split stack unstack tile slice pad
        select""".split(),  # noqa: SIM905
        slice(0),
    ),
    **dict.fromkeys(("take", "gather", "dynamic_slice"), slice(1, None)),
    "dynamic_update_slice": slice(2, None),
    "scatter": slice(1, 2),
}
Compute = Callable[[Builder, Node], list[Value] | None]


@dataclass(frozen=True)
class Pairing:
    """How one dtype is held as two parts of another."""

    dtype: np.dtype
    part_dtype: np.dtype
    # The op that makes a value of its parts, and the two that take them out.
    join: str
    parts: tuple[str, str]
    parts_of_array: Callable[[np.ndarray], Sequence[np.ndarray]]

    def occurs_in(self, graph: Graph) -> bool:
        return any(self._touches(node) for node in graph.walk())

    def _touches(self, node: Node) -> bool:
        return any(value.dtype == self.dtype for value in node.inputs + node.outputs)

    def is_split(self, value: Value) -> bool:
        return value.const is not None or value.made_by(self.join) is not None

    def split(self, b: Builder, value: Value) -> list[Value]:
        if value.const is not None:
            return [b.constant(x, self.part_dtype) for x in self.parts_of_array(value.const)]
        if joined := value.made_by(self.join):
            return [b.broadcast(part, value.shape) for part in joined.inputs]
        return [b.op(part, value, dtype=self.part_dtype) for part in self.parts]

    def flat(self, b: Builder, values: Iterable[Value]) -> list[Value]:
        """The values, with each one of this dtype replaced by its two parts."""
        return [y for x in values for y in (self.split(b, x) if x.dtype == self.dtype else [x])]

    def flat_types(self, values: Iterable[Value]) -> list[TensorType]:
        types: list[TensorType] = []
        for x in values:
            paired = x.dtype == self.dtype
            types += [(x.shape, self.part_dtype)] * 2 if paired else [(x.shape, x.dtype)]
        return types

    def joined(self, b: Builder, flat: Iterable[Value], like: Iterable[Value]) -> list[Value]:
        """The inverse of `flat`; the parts may still have to be broadcast."""
        remaining = iter(flat)

        def one(value: Value) -> Value:
            first = b.broadcast(next(remaining), value.shape)
            if value.dtype != self.dtype:
                return first
            second = b.broadcast(next(remaining), value.shape)
            return b.op(self.join, first, second, dtype=self.dtype)

        return list(map(one, like))

    def part_by_part(self, b: Builder, node: Node) -> list[Value] | None:
        """op(join(a, b)) -> join(op(a), op(b)), for an op that never mixes the parts."""
        if node.output.dtype != self.dtype:
            return None
        indices = range(len(node.inputs))[MOVES.get(node.op, slice(0))]
        operands = [
            self.split(b, x) if x.dtype == self.dtype and i not in indices else [x, x]
            for i, x in enumerate(node.inputs)
        ]
        params = [dict(node.params), dict(node.params)]
        if (fill := node.params.get("fill_value")) is not None:
            for own, part in zip(params, self.parts_of_array(np.array(fill, self.dtype))):
                own["fill_value"] = part.item()
        results = [(y.shape, self.part_dtype) for y in node.outputs]
        sides = [b.add(node.op, xs, results, own) for xs, own in zip(zip(*operands), params)]
        return self.joined(b, (part for pair in zip(*sides) for part in pair), node.outputs)

    def _through_regions(self, b: Builder, node: Node) -> list[Value]:
        def rebuilt(region: Graph) -> Graph:
            def build(inner: Builder, flat: list[Value]) -> list[Value]:
                arguments = self.joined(inner, flat, region.inputs)
                return self.flat(inner, inner.inline(region, arguments))

            return b.region(self.flat_types(region.inputs), build, loop=node.op in ops.LOOPS)

        params = dict(node.params)
        if node.op == "scan":
            params["num_carry"] = len(self.flat_types(node.inputs[: params["num_carry"]]))
        inputs, results = self.flat(b, node.inputs), self.flat_types(node.outputs)
        outputs = b.add(node.op, inputs, results, params, list(map(rebuilt, node.regions)))
        return self.joined(b, outputs, node.outputs)

    def rewrites(self, compute: Compute) -> Rewrites:
        """The rewrite that splits control flow itself, and offers any other node to `compute`."""
        rewrites = Rewrites()

        @rewrites.on(ANY_OP)
        def split_node(b: Builder, node: Node) -> list[Value] | None:
            if node.op in (self.join, "refused") or not self._touches(node):
                return None
            if all(dims.is_empty(y.shape) for y in node.outputs):
                return None
            if node.op in ("if", *ops.LOOPS):
                return self._through_regions(b, node)
            if node.op not in self.parts:
                return compute(b, node)
            (x,) = node.inputs
            return [self.split(b, x)[self.parts.index(node.op)]] if self.is_split(x) else None

        return rewrites
