"""Building and rewriting graphs: every node that is added is first offered to the rewrites."""

from __future__ import annotations

import warnings
from collections.abc import Callable, Hashable, Iterable, Mapping, Sequence

import numpy as np
from numpy.typing import DTypeLike

from jax2tf.dims import Dim, Shape
from jax2tf.ir import ops
from jax2tf.ir.arrays import interned
from jax2tf.ir.graph import Graph, Node, Primitive, Value, prune

TensorType = tuple[Shape, np.dtype]
# Returns the values that replace the node's results, or None for no match.
Rewrite = Callable[["Builder", Node], Value | Sequence[Value] | None]
ANY_OP = "*"
# In bytes.
_LARGEST_SHARED_CONSTANT = 256
# How often a rewrite may fire within its own result, in one region.
_DEEPEST_SELF_NESTING = 20


class EndlessRewriteWarning(RuntimeWarning):
    """A rewrite kept matching its own result, and was left out. The graph is still right."""


class _EndlessRewriteError(Exception):
    def __init__(self, function: Rewrite, node: Node) -> None:
        name = getattr(getattr(function, "func", function), "__name__", type(function).__name__)
        super().__init__(f"the rewrite '{name}' does not end on {node.op} at {node.source}")
        self.function = function


class Rewrites:
    """Rewrites by the op at their root, tried in the order in which they were added."""

    def __init__(self, *parts: Rewrites) -> None:
        self._entries: list[tuple[frozenset[str], Rewrite]] = []
        self._by_op: dict[str, list[Rewrite]] = {}
        for part in parts:
            self._entries += part._entries

    def on(self, *names: str) -> Callable[[Rewrite], Rewrite]:
        def register(function: Rewrite) -> Rewrite:
            self._entries.append((frozenset(names), function))
            self._by_op.clear()
            return function

        return register

    def without(self, function: Rewrite) -> Rewrites:
        rest = Rewrites()
        rest._entries = [entry for entry in self._entries if entry[1] is not function]
        return rest

    def __getitem__(self, op: str) -> list[Rewrite]:
        if op not in self._by_op:
            self._by_op[op] = [f for names, f in self._entries if op in names or ANY_OP in names]
        return self._by_op[op]


def params_key(params: Mapping[str, object]) -> Hashable | None:
    """A dictionary key for equal parameters, or None where they cannot be hashed."""
    key = tuple((k, repr(v) if isinstance(v, float) else v) for k, v in sorted(params.items()))
    try:
        hash(key)
    except TypeError:
        return None
    return key


def types_of(values: Iterable[Value]) -> list[TensorType]:
    return [(value.shape, value.dtype) for value in values]


def broadcast_shape(values: Iterable[Value]) -> Shape:
    """The shape of an elementwise op's result. Each operand is a scalar or has the full rank."""
    shapes = [value.shape for value in values if value.shape]
    return tuple(next((dim for dim in dims if dim != 1), 1) for dims in zip(*shapes, strict=True))


def _copy_range(before: Value, after: Value) -> None:
    """Give a value's range to its replacement, and to what that is a reshape or transpose of."""
    while before.range and after.node:
        after.range = before.range.within(after.range)
        if after.node.op not in ("reshape", "transpose"):
            return
        after = after.node.inputs[0]


class Builder:
    """Collects the nodes of one region, sharing equal ones and hoisting loop invariants."""

    def __init__(
        self, rewrites: Rewrites | None = None, parent: Builder | None = None, loop: bool = False
    ) -> None:
        self.rewrites = rewrites or Rewrites()
        self.source: object = parent.source if parent else ""
        self.depth: int = parent.depth + 1 if parent else 0
        self._parent, self._loop = parent, loop
        self.nodes: list[Node] = []
        self._running: list[Rewrite] = []
        self._known: dict[Hashable, list[Value]] = {}
        self._constants: dict[Hashable, tuple[object, Value]] = parent._constants if parent else {}

    def input(self, shape: Shape, dtype: np.dtype) -> Value:
        return Value(tuple(shape), dtype, depth=self.depth)

    def finish(self, inputs: Sequence[Value], outputs: Sequence[Value]) -> Graph:
        return Graph(list(inputs), self.nodes, list(outputs))

    def constant(
        self,
        data: object,
        dtype: DTypeLike | None = None,
        *,
        shared: bool = False,
        like: Value | None = None,
    ) -> Value:
        """A constant value. Equal small arrays become one value, as does one `shared` array.

        `like` is the constant that this one was computed from, whose origin it keeps.
        """
        array = np.asarray(data, dtype)
        array = interned(array) if like else array
        origin = like.first_form if like else None
        value = Value(array.shape, array.dtype, const=array, origin=origin)
        if array.nbytes <= _LARGEST_SHARED_CONSTANT:
            key: Hashable = (array.dtype, array.shape, array.tobytes())
        elif shared:
            key = id(data)
        else:
            return value
        return self._constants.setdefault(key, (data, value))[1]

    def region(
        self,
        inputs: Iterable[TensorType],
        build: Callable[[Builder, list[Value]], Sequence[Value]],
        *,
        loop: bool = False,
    ) -> Graph:
        """A nested graph, whose outputs `build` computes from its inputs."""
        inner = Builder(self.rewrites, self, loop)
        values = [inner.input(*result) for result in inputs]
        return inner.finish(values, build(inner, values))

    def add(
        self,
        op: str,
        inputs: Sequence[Value],
        results: Iterable[TensorType],
        params: Mapping[str, object],
        regions: Sequence[Graph] = (),
        *,
        effect: bool = False,
        primitive: Primitive = None,
    ) -> list[Value]:
        """Add a node, and return its results or what a rewrite replaced them with."""
        effect |= any(inner.effect for region in regions for inner in region.nodes)
        node = Node(op, [*inputs], {**params}, [], tuple(regions), effect, self.source, primitive)
        node.outputs = [Value(tuple(shape), dtype, node) for shape, dtype in results]
        return self._insert(node)

    def _insert(self, node: Node) -> list[Value]:
        """Hoist the node out of a loop, reuse an equal one, or else rewrite and append it."""
        movable = not node.effect and not node.regions
        parent = self._parent
        if movable and parent and self._loop and all(v.depth < self.depth for v in node.inputs):
            parent.source, saved = self.source, parent.source
            outputs = parent._insert(node)
            parent.source = saved
            return outputs
        key = None
        if movable and (params := params_key(node.params)) is not None:
            key = (node.op, params, *node.inputs, *types_of(node.outputs))
            scope: Builder | None = self
            while scope:
                if key in scope._known:
                    return scope._known[key]
                scope = scope._parent
        outputs = self._rewritten(node)
        # A folded weight is not remembered, so that it can be freed once it is folded further.
        if key is not None and all(v.const is None or v.const.size < 1024 for v in outputs):
            self._known[key] = outputs
        return outputs

    def _rewritten(self, node: Node) -> list[Value]:
        for function in self.rewrites[node.op]:
            if (replacement := self._attempt(function, node)) is None:
                continue
            values = [replacement] if isinstance(replacement, Value) else list(replacement)
            got, want = types_of(values), types_of(node.outputs)
            if got != want:
                raise AssertionError(f"{node.op} at {node.source} became {got}, not {want}")
            return values
        for value in node.outputs:
            value.depth = self.depth
        self.nodes.append(node)
        return node.outputs

    def _attempt(self, function: Rewrite, node: Node) -> Value | Sequence[Value] | None:
        running = self._running
        limit = getattr(function, "deepest_nesting", _DEEPEST_SELF_NESTING)
        if len(running) > limit and running.count(function) > limit:
            raise _EndlessRewriteError(function, node)
        running.append(function)
        try:
            return function(self, node)
        finally:
            running.pop()

    def copy(
        self, node: Node, inputs: Sequence[Value], results: Iterable[TensorType] | None = None
    ) -> list[Value]:
        """Add the same op on other operands."""
        results = types_of(node.outputs) if results is None else results
        return self.add(
            node.op,
            inputs,
            results,
            node.params,
            node.regions,
            effect=node.effect,
            primitive=node.primitive,
        )

    def inline(
        self, graph: Graph, arguments: Sequence[Value], values: dict[Value, Value] | None = None
    ) -> list[Value]:
        """Add a graph's nodes here; `values` maps its values to their replacements."""
        values = {} if values is None else values

        def bind(old: Iterable[Value], new: Iterable[Value]) -> None:
            for before, after in zip(old, new, strict=True):
                values[before] = after
                after.uses += before.uses

        def rebuild(region: Graph, loop: bool) -> Graph:
            inputs = types_of(region.inputs)
            return self.region(inputs, lambda b, new: b.inline(region, new, values), loop=loop)

        bind(graph.inputs, arguments)
        saved = self.source
        for node in graph.nodes:
            self.source = node.source
            outputs = self.add(
                node.op,
                [values.get(value, value) for value in node.inputs],
                types_of(node.outputs),
                node.params,
                [rebuild(region, node.op in ops.LOOPS) for region in node.regions],
                effect=node.effect,
                primitive=node.primitive,
            )
            bind(node.outputs, outputs)
            for before, after in zip(node.outputs, outputs):
                _copy_range(before, after)
            if len(outputs) == 1 and any(values.get(v, v) is outputs[0] for v in node.inputs):
                outputs[0].uses -= 1  # The node is gone, and its use with it.
        self.source = saved
        return [values.get(value, value) for value in graph.outputs]

    def op(
        self,
        op: str,
        /,
        *inputs: Value,
        shape: Shape | None = None,
        dtype: DTypeLike | None = None,
        **params: object,
    ) -> Value:
        """A node with one result: by default elementwise, and of its first operand's dtype."""
        shape = broadcast_shape(inputs) if shape is None else shape
        if dtype is None:
            dtype = bool if op in ops.COMPARISONS else inputs[op == "select"].dtype
        return self.add(op, inputs, [(shape, np.dtype(dtype))], params)[0]

    def reshape(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.op("reshape", x, shape=tuple(shape))

    def transpose(self, x: Value, permutation: Iterable[int]) -> Value:
        order = tuple(map(int, permutation))
        if order == tuple(range(x.ndim)):
            return x
        return self.op("transpose", x, shape=tuple(x.shape[i] for i in order), permutation=order)

    def broadcast(self, x: Value, shape: Sequence[Dim]) -> Value:
        return x if x.shape == tuple(shape) else self.op("broadcast", x, shape=tuple(shape))

    def slice(self, x: Value, starts: Sequence[Dim], shape: Sequence[Dim]) -> Value:
        if x.shape == tuple(shape):
            return x
        limits = tuple(start + size for start, size in zip(starts, shape))
        bounds = {"start_indices": tuple(starts), "limit_indices": limits, "strides": (1,) * x.ndim}
        return self.add("slice", [x], [(tuple(shape), x.dtype)], bounds)[0]

    def concatenate(self, parts: Sequence[Value]) -> Value:
        """Join along the first axis."""
        shape = (sum(x.shape[0] for x in parts), *parts[0].shape[1:])
        return self.op("concatenate", *parts, shape=shape, dimension=0)

    def split(self, x: Value, sizes: Shape) -> list[Value]:
        """Cut along the first axis."""
        results = [((size, *x.shape[1:]), x.dtype) for size in sizes]
        return self.add("split", [x], results, {"sizes": sizes, "axis": 0})

    def pad(self, x: Value, padding: Iterable[tuple[Dim, Dim]]) -> Value:
        """Add zeros before and after each axis."""
        edges = tuple(padding)
        shape = tuple(low + size + high for size, (low, high) in zip(x.shape, edges, strict=True))
        return self.op("pad_edges", x, self.constant(0, x.dtype), shape=shape, padding=edges)

    def reduce(self, op: str, x: Value, axes: Sequence[int]) -> Value:
        shape = tuple(size for axis, size in enumerate(x.shape) if axis not in axes)
        return self.op(op, x, shape=shape, axes=tuple(axes))

    def matmul(
        self, x: Value, y: Value, transpose_a: bool = False, transpose_b: bool = False
    ) -> Value:
        shape = (
            *x.shape[:-2],
            x.shape[-1 if transpose_a else -2],
            y.shape[-2 if transpose_b else -1],
        )
        return self.op(
            "matmul", x, y, shape=shape, transpose_a=transpose_a, transpose_b=transpose_b
        )

    def convert(self, x: Value, dtype: np.dtype) -> Value:
        if x.dtype == dtype:
            return x
        return self.op("convert_element_type", x, dtype=dtype, new_dtype=dtype)

    def dim(self, dim: Dim) -> Value:
        """A dimension as an int32 scalar."""
        if isinstance(dim, int):
            return self.constant(dim, np.int32)
        return self.op("dim_as_value", shape=(), dtype=np.int32, dim=dim)


def rewrite(graph: Graph, rewrites: Rewrites) -> Graph:
    """A new graph, made by passing every node through `rewrites`; an endless one is left out."""
    while True:
        builder = Builder(rewrites)
        inputs = [builder.input(value.shape, value.dtype) for value in graph.inputs]
        try:
            return prune(builder.finish(inputs, builder.inline(graph, inputs)))
        except _EndlessRewriteError as error:
            message = f"{error}, so it is left out; the result is right, but please report this"
            warnings.warn(message, EndlessRewriteWarning, stacklevel=1)
            graph, rewrites = prune(graph), rewrites.without(error.function)
