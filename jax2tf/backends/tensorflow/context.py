"""The context that rules get, and the types that TensorFlow's back ends share."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import TypeAlias

import numpy as np
import tensorflow as tf

from jax2tf import dims
from jax2tf.dims import Dim, Shape
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

Tensor: TypeAlias = tf.Tensor
Function: TypeAlias = tf.types.experimental.PolymorphicFunction
ConcreteFunction: TypeAlias = tf.types.experimental.ConcreteFunction
# A rule, or an op of `tf.raw_ops`. Its parameters are those of the op.
OpFunction: TypeAlias = Callable[..., Tensor]
# From tensors, in order, to a flat list of them.
FlatFunction: TypeAlias = Callable[..., list[Tensor]]
# The value of each dynamic dimension.
DimValues: TypeAlias = Mapping[str, int | Tensor]
ON_TENSORS: dims.Functions = {
    "floordiv": tf.math.floordiv,
    "mod": tf.math.floormod,
    "max": tf.maximum,
    "min": tf.minimum,
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class TensorFlowTarget(Target):
    """A target whose graphs are written as TensorFlow ops, by `rules`."""

    rules: Table


class RuleContext:
    """The first argument of every rule: the node's result types, and the dynamic dimensions."""

    node: Node

    def __init__(
        self,
        target: TensorFlowTarget,
        sizes: DimValues,
        run: Callable[[RuleContext, Graph, Sequence[Tensor]], list[Tensor]],
        known: ChainMap[Hashable, Tensor] | None = None,
    ) -> None:
        self.target, self.sizes, self._run = target, sizes, run
        # Tensors made so far, by value, dimension or shape. A region sees those around it.
        self.known: ChainMap[Hashable, Tensor] = ChainMap() if known is None else known
        # The ops that the next node has to wait for.
        self.awaited: list[tf.Operation] = []

    @property
    def result(self) -> Value:
        return self.node.output

    def dtype(self, value: Value) -> tf.DType:
        return tf.as_dtype(self.target.physical(value.dtype))

    def dim(self, dim: Dim) -> int | Tensor:
        """A dimension as an int where it is known, and otherwise as an int32 scalar."""
        if dims.is_static(dim):
            return int(dim)
        if (key := ("dim", str(dim))) not in self.known:
            self.known[key] = dims.evaluate(dim, self.sizes, ON_TENSORS)
        return self.known[key]

    def vector(self, sizes: Iterable[Dim]) -> Tensor:
        """Dimensions as an int32 vector."""
        sizes = tuple(sizes)
        if (key := ("vector", *map(str, sizes))) not in self.known:
            values = [self.dim(dim) for dim in sizes]
            static = dims.is_static(*values)
            self.known[key] = (
                tf.constant(np.array(values, np.int32)) if static else tf.stack(values)
            )
        return self.known[key]

    def static_shape(self, shape: Shape) -> list[int | None]:
        """A shape as TensorFlow has it, with None for sizes that are known only at run time."""

        def known(dim: Dim) -> int | None:
            names = dims.variables([dim])
            fixed = all(isinstance(self.sizes.get(name), int) for name in names)
            return dims.evaluate(dim, self.sizes) if fixed else None

        return [dim if isinstance(dim, int) else known(dim) for dim in shape]

    def region(self, graph: Graph, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """Emit a nested graph, and return its outputs."""
        inner = RuleContext(self.target, self.sizes, self._run, self.known.new_child())
        return self._run(inner, graph, arguments)
