"""A TensorFlow function as the bare graph that TF.js needs: live nodes, bodies and weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, TypeAlias, TypeVar

import numpy as np
import tensorflow as tf

from jax2tf.backends.tensorflow.op_names import CALLS
from jax2tf.backends.tfjs.checks import CHECK_OP
from jax2tf.backends.tfjs.storage import storage_dtype, to_storage
from jax2tf.errors import ExportError
from jax2tf.ir.arrays import ArrayKey

NodeDef: TypeAlias = tf.compat.v1.NodeDef
AttrValue: TypeAlias = tf.compat.v1.AttrValue
_Item = TypeVar("_Item")
_COPIES = {"Identity", "IdentityN", "Snapshot", "StopGradient", "PreventGradient", "EnsureShape"}
# TF.js runs both spellings alike, but frees the operands of a stateful `If` too early.
_CONTROL_FLOW = {
    "If": "StatelessIf",
    "StatelessIf": "StatelessIf",
    "While": "StatelessWhile",
    "StatelessWhile": "StatelessWhile",
}


@dataclass(eq=False)
class TfjsNode:
    """One op. `attrs` holds AttrValue protos, and `bodies` the attributes that name functions."""

    op: str
    inputs: list["TfjsValue"] = field(default_factory=list)
    attrs: dict[str, AttrValue] = field(default_factory=dict)
    bodies: dict[str, "TfjsGraph"] = field(default_factory=dict)
    constant: np.ndarray | None = None
    output_count: int = 1


class TfjsValue(NamedTuple):
    """One output of a node."""

    node: TfjsNode
    port: int = 0


@dataclass(eq=False)
class TfjsGraph:
    """The main graph, or a branch, condition or loop body."""

    arguments: list[TfjsNode]
    results: list[TfjsValue]
    # For a function, the dtypes of its arguments and of its results, as TensorFlow numbers them.
    argument_types: Sequence[int] = ()
    result_types: Sequence[int] = ()

    def nodes(self) -> list[TfjsNode]:
        """The nodes that the results need, arguments left out, each after its inputs."""
        return _postorder(
            [result.node for result in self.results],
            lambda node: [value.node for value in node.inputs],
            set(self.arguments),
        )

    def with_nested(self) -> list["TfjsGraph"]:
        """Every body that this one reaches, and last itself."""
        return _postorder(
            [self], lambda body: [b for node in body.nodes() for b in node.bodies.values()], set()
        )


def read(
    function: tf.types.experimental.ConcreteFunction,
    weights_by_placeholder: Mapping[str, np.ndarray],
) -> tuple[TfjsGraph, list[str], list[str]]:
    """Read a concrete function. Returns its graph, and the names of its inputs and outputs."""
    reader = _GraphDefReader(function.graph)
    captures = list(function.graph.captures)
    specs = tf.nest.flatten(function.structured_input_signature)
    specs = [spec for spec in specs if isinstance(spec, tf.TensorSpec)]
    placeholders = function.inputs[: len(function.inputs) - len(captures)]
    names = [spec.name or tensor.op.name for spec, tensor in zip(specs, placeholders, strict=True)]

    bound = {}
    for name, tensor in zip(names, placeholders):
        storage_dtype(tensor.dtype.name, f"the input {name!r}")
        attrs = {key: tensor.op.node_def.attr[key] for key in ("dtype", "shape")}
        bound[tensor.op.name] = TfjsValue(TfjsNode("Placeholder", attrs=attrs))
    arguments = [value.node for value in bound.values()]
    bound |= {name: reader.constant(array) for name, array in weights_by_placeholder.items()}
    for outer, inner in captures:
        if outer.dtype == tf.resource:
            raise ExportError("TF.js has no variables; pass the weights as tensors or arrays")
        bound[inner.op.name] = reader.constant(outer.numpy())

    outputs = function.structured_outputs
    results = reader.walk(reader.main, bound, [tensor.name for tensor in outputs.values()])
    return TfjsGraph(arguments, results), names, list(outputs)


class _GraphDefReader:
    """Inlines calls, drops needless copies and edges, and keeps one node per distinct constant."""

    def __init__(self, graph: tf.Graph) -> None:
        definition = graph.as_graph_def()
        self.main = definition.node
        self._graph = graph
        self._library = {f.signature.name: f for f in definition.library.function}
        self._bodies: dict[str, TfjsGraph] = {}
        self._constants: dict[ArrayKey, TfjsNode] = {}

    def constant(self, value: np.ndarray) -> TfjsValue:
        # Small ones are shared too: TF.js walks over all weights on each step of a loop.
        if (array := np.asarray(value)).dtype == object:  # The messages of checks.
            return TfjsValue(TfjsNode("Const", constant=array))
        array = to_storage(array, "a constant")
        node = TfjsNode("Const", constant=array)
        return TfjsValue(self._constants.setdefault(ArrayKey(array), node))

    def walk(
        self, definitions: Sequence[NodeDef], bound: Mapping[str, TfjsValue], wanted: Sequence[str]
    ) -> list[TfjsValue]:
        """Convert the nodes that the `wanted` tensors need, given the values of those `bound`."""
        by_name = {definition.name: definition for definition in definitions}
        outputs = {name: [value] for name, value in bound.items()}

        def operands(name: str) -> list[str]:
            """A node's data inputs, and for an Identity also the checks that it waits for."""
            texts = by_name[name].input
            waits = [x[1:] for x in texts if x.startswith("^") and by_name[name].op == "Identity"]
            checks = [x for x in waits if x in by_name and by_name[x].op == CHECK_OP]
            return [text for text in texts if not text.startswith("^")] + checks

        def producers(texts: Sequence[str]) -> list[str]:
            return [text.partition(":")[0] for text in texts]

        def find(text: str) -> TfjsValue:
            name, *place = text.split(":")
            port = int(place[-1]) if place else 0
            if len(place) == 2:
                # Functions count within a named output, which TF.js ignores: count from the first.
                port += self._ports(by_name[name])[place[0]].start
            return outputs[name][port]

        for name in _postorder(producers(wanted), lambda n: producers(operands(n)), set(bound)):
            outputs[name] = self._node(by_name[name], [find(text) for text in operands(name)])
        return [find(text) for text in wanted]

    def _node(self, definition: NodeDef, inputs: list[TfjsValue]) -> list[TfjsValue]:
        op = definition.op
        if op == "Const":
            return [self.constant(tf.make_ndarray(definition.attr["value"].tensor))]
        if op == CHECK_OP:
            return [
                TfjsValue(TfjsNode("Reshape", [self.constant(np.zeros((), np.float32)), inputs[1]]))
            ]
        if op == "Identity" and len(inputs) > 1:
            return [TfjsValue(TfjsNode(op, inputs))]
        if op in _COPIES:
            return inputs
        if op in CALLS or op in self._library:
            return self._call(definition.attr["f"].func.name if op in CALLS else op, inputs)
        if op == "Transpose" and _is_identity(inputs[1].node.constant):
            # TF.js would return its operand, and then free it while it is still in use.
            return inputs[:1]
        count = sum(len(ports) for ports in self._ports(definition).values())
        node = TfjsNode(_CONTROL_FLOW.get(op, op), inputs, output_count=count)
        for key, attr in sorted(self._attrs(definition).items()):
            if attr.HasField("func"):
                node.bodies[key] = self._body(attr.func.name)
            elif not key.startswith("_") and key != "output_shapes":
                node.attrs[key] = attr
        if op == "Cast":
            storage_dtype(tf.as_dtype(node.attrs["DstT"].type).name, "the result of a cast")
        return [TfjsValue(node, port) for port in range(count)]

    def _call(self, name: str, inputs: Sequence[TfjsValue]) -> list[TfjsValue]:
        function = self._library[name]
        bound = {arg.name: value for arg, value in zip(function.signature.input_arg, inputs)}
        wanted = [function.ret[arg.name] for arg in function.signature.output_arg]
        return self.walk(function.node_def, bound, wanted)

    def _body(self, name: str) -> TfjsGraph:
        if name not in self._bodies:
            signature = self._library[name].signature
            arguments = [TfjsNode("Placeholder") for _ in signature.input_arg]
            types = [[x.type for x in side] for side in (signature.input_arg, signature.output_arg)]
            results = self._call(name, [TfjsValue(node) for node in arguments])
            self._bodies[name] = TfjsGraph(arguments, results, *types)
        return self._bodies[name]

    def _attrs(self, definition: NodeDef) -> dict[str, AttrValue]:
        declared = self._graph.op_def_for_type(definition.op).attr
        defaults = {a.name: a.default_value for a in declared if a.HasField("default_value")}
        return defaults | dict(definition.attr)

    def _ports(self, definition: NodeDef) -> dict[str, range]:
        """The positions that each named output of an op takes among all its outputs."""
        attrs, ports, start = self._attrs(definition), {}, 0
        for arg in self._graph.op_def_for_type(definition.op).output_arg:
            count = 1
            if arg.number_attr:
                count = attrs[arg.number_attr].i
            elif arg.type_list_attr:
                count = len(attrs[arg.type_list_attr].list.type)
            ports[arg.name] = range(start, start + count)
            start += count
        return ports


def _is_identity(permutation: np.ndarray | None) -> bool:
    return permutation is not None and np.array_equal(permutation, np.arange(permutation.size))


def _postorder(
    roots: Sequence[_Item], children: Callable[[_Item], Iterable[_Item]], seen: set[_Item]
) -> list[_Item]:
    """List items after their children. No recursion, since a graph can be very deep."""
    order: list[_Item] = []
    stack: list[tuple[list[_Item], Iterator[_Item]]] = [([], iter(roots))]
    while stack:
        child = next((item for item in stack[-1][1] if item not in seen), None)
        if child is None:
            order += stack.pop()[0]
        else:
            seen.add(child)
            stack.append(([child], iter(children(child))))
    return order
