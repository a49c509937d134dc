"""The one walk from a lowered graph to subgraphs, for every format that writes its own file.

A format subclasses `Emitter`, fills in its four abstract methods, and gives it a table of rules.
A rule is called as `rule(emitter, *operand_tensors, **node.params)`. It adds operators, and
returns the tensors of the node's results.
"""

from __future__ import annotations

import abc
import contextlib
import functools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Self

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.backends.common.interface import Ports
from jax2tf.backends.common.subgraph import (
    Attribute,
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    constant,
)
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.sizes import Axis, Sizes, axes_of
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target
from jax2tf.passes.checks import gather_checks

# In elements. A smaller constant saves too little to be worth a cast on every call.
_SMALLEST_KEPT_NARROW = 4096


class Emitter(abc.ABC):
    """Writes one graph or region into one subgraph.

    Dynamic dimensions are computed and checked by the format's own rules, so it needs them for
    `add sub mul floor_div floor_mod maximum minimum eq ge le concatenate` on `size_dtype`, and
    for `not`.
    """

    # The dtype of the sizes that operators take as operands.
    size_dtype = dtypes.INT32
    # Whether a branch or a loop can read the tensors around it. If not, they become its inputs.
    regions_see_outer_tensors = False

    def __init__(self, name: str, target: Target, rules: Table, parent: Self | None = None) -> None:
        self.subgraph, self.target = Subgraph(name), target
        self.producers: dict[Tensor, Operator] = {}
        self._rules, self._parent = rules, parent
        self._node: Node | None = None
        self._tensors: dict[Value, Tensor] = {}
        # From the parent's tensors to those that stand for them here.
        self._captured: dict[Tensor, Tensor] = {}
        # Dynamic dimensions, and vectors of dimensions, by their text.
        self._sizes: dict[str, RuntimeSize] = {}
        self._vectors: dict[tuple[str, ...], Tensor] = {}

    # ---- What a format supplies ----

    @abc.abstractmethod
    def measure(self, x: Tensor, axis: int) -> Tensor:
        """The size of an axis of `x` at run time, as a vector of one element."""

    @abc.abstractmethod
    def cast(self, x: Tensor, dtype: np.dtype) -> Tensor:
        """`x` in `dtype`, which may be one that only the file's inputs and outputs have."""

    @abc.abstractmethod
    def copy(self, x: Tensor) -> Tensor:
        """A new tensor with the elements of `x`."""

    @abc.abstractmethod
    def fail_if(self, failed: Tensor, message: str) -> None:
        """Add an operator, marked `is_check`, that fails the call if one boolean is true."""

    # ---- Walking a graph ----

    def entry_point(self, graph: Graph, ports: Ports) -> EntryPoint:
        """Emit a whole signature. The graph's inputs and outputs are in the order of `ports`."""
        arguments = self._emit_inputs(graph, ports)
        subgraph = self.finish(self.emit_outputs(graph, arguments, ports))
        for y, name in zip(subgraph.outputs, ports.outputs):
            y.name = name
        return EntryPoint(subgraph, [*ports.inputs], [*ports.outputs])

    def _emit_inputs(self, graph: Graph, ports: Ports) -> list[Tensor]:
        """Declare the inputs, solve for the dynamic dimensions, and check the specs."""
        arguments, axes = [], list[Axis]()
        for (name, (shape, dtype)), value in zip(ports.inputs.items(), graph.inputs, strict=True):
            self.subgraph.inputs.append(x := Tensor(shape, dtype, value=value, name=name))
            arguments.append(self.cast(x, self.target.physical(value.dtype)))
            actual = [
                size if dims.is_static(size) else RuntimeSize(self, self.measure(x, axis))
                for axis, size in enumerate(shape)
            ]
            axes += axes_of(name, shape, actual)
        sizes = Sizes(axes, _SIZE_FUNCTIONS)
        self._sizes.update(sizes.values)
        for condition in sizes.runtime_conditions([shape for shape, _ in ports.outputs.values()]):
            failed = self.apply("not", condition.holds.tensor, shape=(1,), dtype=dtypes.BOOL)
            self.fail_if(failed, condition.fixed_message)
        return arguments

    def emit_outputs(self, graph: Graph, arguments: Sequence[Tensor], ports: Ports) -> list[Tensor]:
        """Emit a signature's nodes, with its checks as one at the end, and cast its results."""
        results = self.run(gather_checks(graph, numbered=False), arguments)
        stored = [dtype for _, dtype in ports.outputs.values()]
        return [self.cast(y, dtype) for y, dtype in zip(results, stored, strict=True)]

    def run(self, graph: Graph, arguments: Sequence[Tensor] = ()) -> list[Tensor]:
        """Emit a graph's nodes into this subgraph, and return the tensors of its outputs."""
        self._tensors.update(zip(graph.inputs, arguments, strict=True))
        for node in graph.nodes:
            results = self._call_rule(node, list(map(self._read, node.inputs)))
            for value, tensor in zip(node.outputs, results, strict=True):
                self._tensors[value] = tensor
                tensor.value = tensor.value or value
        return list(map(self._read, graph.outputs))

    def _call_rule(self, node: Node, operands: Sequence[Tensor]) -> list[Tensor]:
        rule = next(self._rules.matching(node, self.target))
        with self.attributed_to(node):
            results = rule(self, *operands, **node.params)
        return [results] if isinstance(results, Tensor) else results

    def _read(self, value: Value) -> Tensor:
        if value not in self._tensors:
            narrow = _narrow_integers(value, self.target)
            if self._parent and (value.const is None or narrow):
                return self._capture(self._parent._read(value))
            tensor = self._tensor_for(value)
            self._tensors[value] = self.cast(narrow, tensor.dtype) if narrow else tensor
        return self._tensors[value]

    def _tensor_for(self, value: Value) -> Tensor:
        return Tensor(value.shape, self.target.physical(value.dtype), value.const, value)

    def finish(self, outputs: Sequence[Tensor], *, is_loop_body: bool = False) -> Subgraph:
        """Set the outputs, and drop dead operators.

        Each output gets a tensor of its own, unless it is loop state that stays as it is.
        """
        subgraph = self.subgraph
        for place, y in enumerate(outputs):
            is_unchanged = is_loop_body and subgraph.inputs[place] is y
            is_own = y in self.producers and y not in subgraph.outputs
            subgraph.outputs.append(y if is_unchanged or is_own else self.copy(y))
        subgraph.prune()
        return subgraph

    # ---- For rules: the node, and adding operators ----

    @property
    def node(self) -> Node:
        """The node whose rule is running."""
        assert self._node is not None
        return self._node

    @contextlib.contextmanager
    def attributed_to(self, node: Node | None) -> Iterator[None]:
        """Make `node` the current one, so that the operators added get its source line."""
        outer, self._node = self._node, node
        yield
        self._node = outer

    @property
    def result(self) -> Value:
        return self.node.output

    def result_tensors(self) -> list[Tensor]:
        """New tensors for the node's results."""
        return list(map(self._tensor_for, self.node.outputs))

    def add(
        self,
        opcode: str,
        inputs: Sequence[Tensor | None],
        outputs: Sequence[Tensor],
        **attributes: Attribute,
    ) -> list[Tensor]:
        """Add an operator, and return its outputs."""
        operator = Operator(opcode, list(inputs), list(outputs), attributes, self._node)
        self.subgraph.operators.append(operator)
        self.producers.update(dict.fromkeys(outputs, operator))
        return list(outputs)

    def op(self, opcode: str, *inputs: Tensor | None, **attributes: Attribute) -> Tensor:
        """Add the operator that gives the node's result."""
        return self.add(opcode, inputs, self.result_tensors(), **attributes)[0]

    def step(
        self,
        opcode: str,
        *inputs: Tensor,
        shape: Shape,
        dtype: np.dtype | None = None,
        **attributes: Attribute,
    ) -> Tensor:
        """Add an operator with an intermediate result, by default of its first operand's dtype."""
        result = Tensor(tuple(shape), dtype or inputs[0].dtype)
        return self.add(opcode, inputs, [result], **attributes)[0]

    def apply(
        self, op: str, *operands: Tensor, shape: Shape, dtype: np.dtype, **params: object
    ) -> Tensor:
        """Add an op of the op set that is not in the graph, by the format's rule for it."""
        inputs = [Value(x.shape, x.dtype, const=x.data) for x in operands]
        source = self._node.source if self._node else ""
        node = Node(op, inputs, params, [Value(shape, dtype)], source=source)
        (result,) = self._call_rule(node, operands)
        result.value = None
        return result

    # ---- For rules: branches and loops ----

    def regions(self, *labels: str) -> tuple[list[Subgraph], list[Tensor]]:
        """Emit the node's regions. Returns them, and the outer tensors that any of them reads.

        The operator that calls them must have those tensors as its last operands. Unless
        `regions_see_outer_tensors`, they are also the last inputs of each subgraph.
        """
        graphs, emitters = self.node.regions, list(map(self.nested, labels))
        body = graphs[-1] if self.node.op == "while" else None
        for inner, graph in zip(emitters, graphs, strict=True):
            inner.subgraph.inputs = list(map(self._tensor_for, graph.inputs))
            inner.finish(inner.run(graph, inner.subgraph.inputs), is_loop_body=graph is body)
        return [inner.subgraph for inner in emitters], self.share_captures(*emitters)

    def nested(self, label: str) -> Self:
        """An emitter for a subgraph that an operator of this one calls."""
        return type(self)(f"{self.subgraph.name}/{label}", self.target, self._rules, self)

    def share_captures(self, *emitters: Self) -> list[Tensor]:
        """The tensors that finished nested subgraphs read from this one. Each gets all of them."""
        outer = list(dict.fromkeys(x for inner in emitters for x in inner._captured))
        if not self.regions_see_outer_tensors:
            for inner in emitters:
                inner.subgraph.inputs += map(inner._capture, outer)
        return outer

    def _capture(self, outer: Tensor) -> Tensor:
        if outer.data is not None:
            return outer
        if self.regions_see_outer_tensors:
            return self._captured.setdefault(outer, outer)
        return self._captured.setdefault(outer, Tensor(outer.shape, outer.dtype, value=outer.value))

    # ---- For rules: dimensions as tensors ----

    def vector(self, sizes: Iterable[Dim]) -> Tensor:
        """Dimensions, or other integers, as a vector. Each dynamic one is computed only once."""
        sizes = tuple(sizes)
        if (key := tuple(map(str, sizes))) not in self._vectors:
            self._vectors[key] = self._new_vector(sizes)
        return self._vectors[key]

    def _new_vector(self, sizes: Shape) -> Tensor:
        if dims.is_static(*sizes):
            return constant(sizes, self.size_dtype)
        if len(sizes) > 1:
            parts, shape = (self.vector([size]) for size in sizes), (len(sizes),)
            return self.apply(
                "concatenate", *parts, shape=shape, dtype=self.size_dtype, dimension=0
            )
        if (text := str(sizes[0])) not in self._sizes:
            self._sizes[text] = self._compute_size(sizes[0])
        return self._sizes[text].tensor

    def _compute_size(self, dim: Dim) -> RuntimeSize:
        # A runtime knows an input's shape when it plans memory, and a captured number only later.
        for x in [*self.subgraph.inputs, *self._captured.values()]:
            if dim in x.shape:
                return RuntimeSize(self, self.measure(x, x.shape.index(dim)))
        if self._parent:
            return RuntimeSize(self, self._capture(self._parent.vector([dim])))
        size: RuntimeSize = dims.evaluate(dim, self._sizes, _SIZE_FUNCTIONS)
        return size


def _narrow_integers(value: Value, target: Target) -> Tensor | None:
    """A large integer constant in its own width, if the target computes on it in a wider one."""
    if value.const is None or value.const.size < _SMALLEST_KEPT_NARROW:
        return None
    is_carried = value.dtype.itemsize < target.physical(value.dtype).itemsize
    if not dtypes.is_integer(value.dtype) or not is_carried:
        return None
    dtype = np.dtype(np.int8) if value.dtype in dtypes.TINY_INTEGERS else value.dtype
    return Tensor(value.shape, dtype, value.const, value)


def _on_sizes(op: str, a: RuntimeSize | int, b: RuntimeSize | int) -> RuntimeSize:
    emitter = next(x.emitter for x in (a, b) if isinstance(x, RuntimeSize))
    operands = (x.tensor if isinstance(x, RuntimeSize) else emitter.vector([x]) for x in (a, b))
    dtype = dtypes.BOOL if op in ops.COMPARISONS else emitter.size_dtype
    return RuntimeSize(emitter, emitter.apply(op, *operands, shape=(1,), dtype=dtype))


def _method(
    op: str, *, reflected: bool = False
) -> Callable[[RuntimeSize, RuntimeSize | int], RuntimeSize]:
    return lambda a, b: _on_sizes(op, b, a) if reflected else _on_sizes(op, a, b)


@dataclass(eq=False)
class RuntimeSize:
    """A dynamic dimension as a vector of one element. Python's operators on it add operators."""

    emitter: Emitter
    tensor: Tensor

    __add__ = __radd__ = _method("add")
    __mul__ = __rmul__ = _method("mul")
    __sub__, __rsub__ = _method("sub"), _method("sub", reflected=True)
    __floordiv__, __rfloordiv__ = _method("floor_div"), _method("floor_div", reflected=True)
    __ge__, __le__, __eq__ = _method("ge"), _method("le"), _method("eq")  # type: ignore[assignment]


_SIZE_FUNCTIONS: dims.Functions = {
    "floordiv": functools.partial(_on_sizes, "floor_div"),
    "mod": functools.partial(_on_sizes, "floor_mod"),
    "max": functools.partial(_on_sizes, "maximum"),
    "min": functools.partial(_on_sizes, "minimum"),
}
