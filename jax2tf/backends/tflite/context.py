"""What a rule can ask of the subgraph that it writes into."""

from __future__ import annotations

import functools
from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.checks import prune_but_for_checks
from jax2tf.backends.tflite.model import Operator, Option, Subgraph, Tensor, constant
from jax2tf.dims import Dim, Shape
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target


class Context:
    """A subgraph sees nothing of the one around it, so what it needs becomes a further input."""

    node: Node | None = None

    def __init__(
        self, name: str, target: Target, rules: Table, parent: Context | None = None
    ) -> None:
        self.subgraph, self.target = Subgraph(name), target
        self._rules, self._parent = rules, parent
        self.known: dict[Value, Tensor] = {}
        # Dynamic dimensions by their text, and int32 vectors by theirs.
        self.sizes: dict[str, Size] = {}
        self._vectors: dict[tuple[str, ...], Tensor] = {}
        # From the parent's tensors to those that stand for them here.
        self.captured: dict[Tensor, Tensor] = {}
        self.producers: dict[Tensor, Operator] = {}
        # What has to be written before a check may end the call.
        self.awaited: list[Tensor] = []

    @property
    def result(self) -> Value:
        assert self.node is not None
        return self.node.output

    def tensor_for(self, value: Value) -> Tensor:
        return Tensor(value.shape, self.target.physical(value.dtype), value=value)

    def result_tensors(self) -> list[Tensor]:
        assert self.node is not None
        return list(map(self.tensor_for, self.node.outputs))

    def add(
        self,
        code: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        **options: Option,
    ) -> list[Tensor]:
        operator = Operator(code, list(inputs), list(outputs), options, self.node)
        self.subgraph.operators.append(operator)
        self.producers.update(dict.fromkeys(outputs, operator))
        return list(outputs)

    def op(self, code: str, *inputs: Tensor | None, **options: Option) -> Tensor:
        """An operator that gives the node's result."""
        return self.add(code, inputs, self.result_tensors(), **options)[0]

    def step(
        self,
        code: str,
        *inputs: Tensor,
        shape: Shape,
        dtype: np.dtype | None = None,
        **options: Option,
    ) -> Tensor:
        """An operator on the way to it, by default of its first operand's dtype."""
        return self.add(code, inputs, [Tensor(tuple(shape), dtype or inputs[0].dtype)], **options)[
            0
        ]

    def read(self, value: Value) -> Tensor:
        if value not in self.known:
            if value.const is None:
                assert self._parent is not None
                return self.capture(self._parent.read(value))
            self.known[value] = tensor = self.tensor_for(value)
            tensor.data = value.const
        return self.known[value]

    def capture(self, outer: Tensor) -> Tensor:
        if outer.data is not None:
            return outer
        if outer not in self.captured:
            self.captured[outer] = Tensor(outer.shape, outer.dtype, value=outer.value)
        return self.captured[outer]

    def run(self, graph: Graph) -> list[Tensor]:
        """The graph's inputs have to be known."""
        for self.node in graph.nodes:
            node = self.node
            rule = next(self._rules.matching(node, self.target))
            results = rule(self, *map(self.read, node.inputs), **node.params)
            listed = [results] if isinstance(results, Tensor) else results
            for value, tensor in zip(node.outputs, listed, strict=True):
                self.known[value] = tensor
                tensor.value = tensor.value or value
        self.node = None
        return list(map(self.read, graph.outputs))

    def region(self, label: str, graph: Graph) -> tuple[Context, list[Tensor]]:
        inner = Context(f"{self.subgraph.name}/{label}", self.target, self._rules, self)
        inner.subgraph.inputs = list(map(self.tensor_for, graph.inputs))
        inner.known.update(zip(graph.inputs, inner.subgraph.inputs))
        return inner, inner.run(graph)

    def finish(self, outputs: Sequence[Tensor], *, in_place: bool = False) -> Subgraph:
        """Each output becomes a tensor of its own; `in_place` lets an input keep its position."""
        subgraph = self.subgraph
        for place, x in enumerate(outputs):
            stays = in_place and subgraph.inputs[place] is x
            is_own = x in self.producers and x not in subgraph.outputs
            subgraph.outputs.append(x if stays or is_own else self.reshape(x, x.shape, copy=True))
        prune_but_for_checks(subgraph)
        return subgraph

    def reshape(self, x: Tensor, shape: Shape, *, copy: bool = False) -> Tensor:
        if x.data is not None and not copy and dims.is_static(*shape):
            return Tensor(shape, x.dtype, x.data.reshape(shape), x.value)
        if x.shape == shape and not copy:
            return x
        free = [dim for dim in shape if not dims.is_static(dim)]
        if len(free) == 1 and 0 not in shape:  # No shape has to be computed.
            sizes = self.vector(dim if dims.is_static(dim) else -1 for dim in shape)
        else:
            sizes = self.vector(shape)
        return self.step("RESHAPE", x, sizes, shape=shape)

    def transpose(self, x: Tensor, order: Sequence[int]) -> Tensor:
        shape = tuple(x.shape[axis] for axis in order)
        if x.data is not None:
            return Tensor(shape, x.dtype, x.data.transpose(order), x.value)
        return self.step("TRANSPOSE", x, self.vector(order), shape=shape)

    def shape_of(self, x: Tensor) -> Tensor:
        return self.step(
            "SHAPE", x, shape=(len(x.shape),), dtype=dtypes.INT32, outType=dtypes.INT32
        )

    def measure(self, x: Tensor, axis: int) -> Size:
        shape = self.shape_of(x)
        bounds = (self.vector([n]) for n in (axis, axis + 1, 1))
        return Size(self, self.step("STRIDED_SLICE", shape, *bounds, shape=(1,)))

    def size(self, dim: Dim) -> Tensor:
        """As an int32 vector of one element."""
        if dims.is_static(dim):
            return self.vector([dim])
        if str(dim) not in self.sizes:
            self.sizes[str(dim)] = self._find_size(dim)
        return self.sizes[str(dim)].tensor

    def _find_size(self, dim: Dim) -> Size:
        # LiteRT knows an input's shape when it plans memory, and a captured number only later.
        for x in [*self.subgraph.inputs, *self.captured.values()]:
            if dim in x.shape:
                return self.measure(x, x.shape.index(dim))
        if self._parent:
            return Size(self, self.capture(self._parent.size(dim)))
        return dims.evaluate(dim, self.sizes, ON_SIZES)

    def vector(self, sizes: Iterable[Dim]) -> Tensor:
        sizes = tuple(sizes)
        if (key := tuple(map(str, sizes))) not in self._vectors:
            if dims.is_static(*sizes):
                vector = constant(sizes, np.int32)
            elif len(sizes) == 1:
                vector = self.size(sizes[0])
            else:
                vector = self.step("CONCATENATION", *map(self.size, sizes), shape=(len(sizes),))
            self._vectors[key] = vector
        return self._vectors[key]

    def scalar(self, dim: Dim) -> Tensor:
        return self.reshape(self.size(dim), ())


def _arithmetic(code: str, a: Size | int, b: Size | int) -> Size:
    ctx = next(x.ctx for x in (a, b) if isinstance(x, Size))
    operands = (x.tensor if isinstance(x, Size) else ctx.size(x) for x in (a, b))
    dtype = dtypes.BOOL if code.endswith("EQUAL") else dtypes.INT32
    return Size(ctx, ctx.step(code, *operands, shape=(1,), dtype=dtype))


def _method(code: str, *, reflected: bool = False) -> Callable[[Size, Size | int], Size]:
    return lambda a, b: _arithmetic(code, b, a) if reflected else _arithmetic(code, a, b)


@dataclass(eq=False)
class Size:
    """A dynamic dimension. Arithmetic on it adds operators."""

    ctx: Context
    tensor: Tensor

    __add__ = __radd__ = _method("ADD")
    __mul__ = __rmul__ = _method("MUL")
    __sub__, __rsub__ = _method("SUB"), _method("SUB", reflected=True)
    __floordiv__, __rfloordiv__ = _method("FLOOR_DIV"), _method("FLOOR_DIV", reflected=True)
    # These give booleans.
    __ge__, __le__ = _method("GREATER_EQUAL"), _method("LESS_EQUAL")
    __eq__ = _method("EQUAL")  # type: ignore[assignment]


ON_SIZES: dims.Functions = {
    name: functools.partial(_arithmetic, code)
    for name, code in (
        ("floordiv", "FLOOR_DIV"),
        ("mod", "FLOOR_MOD"),
        ("max", "MAXIMUM"),
        ("min", "MINIMUM"),
    )
}
