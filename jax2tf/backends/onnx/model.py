"""From an emitted subgraph to onnx-ir's model, in which every value and node has a name."""

import json
from collections import Counter
from collections.abc import Callable

import numpy as np
import onnx
import onnx_ir as ir

import jax2tf
from jax2tf import dims
from jax2tf.backends.common.about import About
from jax2tf.backends.common.attachments import Attachments
from jax2tf.backends.common.subgraph import Attribute, Operator, Subgraph, Tensor
from jax2tf.backends.onnx import origin
from jax2tf.backends.onnx.emitter import UNKNOWN
from jax2tf.backends.onnx.in_place import in_place_outputs
from jax2tf.frontend.source import scope_of
from jax2tf.ir.arrays import ArrayKey

# Given a constant and its name, returns its initializer, or None if the writer will add that.
Store = Callable[[Tensor, str], ir.TensorProtocol | None]


def build(
    main: Subgraph, opset: int, store: Store, about: About, files: Attachments, note: str = ""
) -> onnx.ModelProto:
    """`note` goes before the user's description."""
    builder = _GraphBuilder(main, store)
    graph = builder.graph(main)
    graph.opset_imports[""] = opset
    for value in graph.inputs:
        value.doc_string = about.input_descriptions.get(str(value.name))
    properties = {key: json.dumps(x) for key, x in about.to_dict().items() if key != "description"}
    for value in builder.constants.values():
        if value.const_value is not None:
            graph.register_initializer(value)
    if updated := in_place_outputs(main):
        properties = {**properties, origin.IN_PLACE: json.dumps(updated)}
    model = ir.Model(
        graph,
        ir_version=onnx.helper.find_min_ir_version_for([onnx.helper.make_opsetid("", opset)]),
        producer_name=origin.PRODUCER,
        producer_version=jax2tf.__version__,
        doc_string="\n\n".join(filter(None, (note, about.description))),
        metadata_props=properties | origin.as_properties(files),
    )
    return ir.to_proto(model)


def data_type(dtype: np.dtype) -> ir.DataType:
    return ir.DataType.from_numpy(dtype)


class _GraphBuilder:
    """Builds a main graph and those nested in it, which all read the main graph's initializers."""

    def __init__(self, main: Subgraph, store: Store) -> None:
        self.constants: dict[ArrayKey, ir.Value] = {}
        self._store = store
        self._values = {x: _value(x, x.name) for x in main.inputs + main.outputs}
        self._taken = Counter(x.name for x in self._values)

    def graph(self, subgraph: Subgraph) -> ir.Graph:
        inputs = [self._define(x, f"{subgraph.name}/input") for x in subgraph.inputs]
        nodes = list(map(self._node, subgraph.operators))
        outputs = list(map(self._read, subgraph.outputs))
        return ir.Graph(inputs, outputs, nodes=nodes, name=subgraph.name)

    def _node(self, operator: Operator) -> ir.Node:
        scope = scope_of(operator.node.source) if operator.node else ""
        name = f"{scope}/{operator.opcode}".lstrip("/")
        name = self._unique(operator.outputs[0].name if operator.is_check else name)
        return ir.node(
            operator.opcode,
            [self._read(x) if x else None for x in _explicit_inputs(operator)],
            {key: self._attribute(value) for key, value in operator.attributes.items()},
            outputs=[self._define(y, f"{name}:{i}") for i, y in enumerate(operator.outputs)],
            name=name,
        )

    def _attribute(self, value: Attribute) -> ir.Graph | int | float | str | bytes | list[int]:
        if isinstance(value, Subgraph):
            return self.graph(value)
        if isinstance(value, np.dtype):
            return int(data_type(value))
        return list(map(int, value)) if isinstance(value, tuple) else value

    def _define(self, x: Tensor, name: str) -> ir.Value:
        if x not in self._values:
            self._values[x] = _value(x, self._unique(name))
        return self._values[x]

    def _read(self, x: Tensor) -> ir.Value:
        if x.data is None:
            return self._values[x]
        if (key := ArrayKey(x.data, x.dtype)) not in self.constants:
            weights = x.value.first_form.names if x.value else ()
            name = self._unique(x.name or (weights[0] if weights else "constant"))
            self.constants[key] = ir.Value(name=name, const_value=self._store(x, name))
        return self.constants[key]

    def _unique(self, name: str) -> str:
        found = name
        while found in self._taken:
            found = f"{name}_{self._taken[name]}"
            self._taken[name] += 1
        self._taken[found] = 1
        return found


def _value(x: Tensor, name: str) -> ir.Value:
    shape = [int(size) if dims.is_static(size) else str(size) for size in x.shape]
    known = [None if size is UNKNOWN else text for size, text in zip(x.shape, shape)]
    return ir.val(name, data_type(x.dtype), known)


def _explicit_inputs(operator: Operator) -> list[Tensor | None]:
    """The operator's inputs, without the last ones, which its subgraphs read by name."""
    if operator.opcode == "If":
        return operator.inputs[:1]
    body = operator.attributes.get("body")
    return operator.inputs[: len(body.inputs)] if isinstance(body, Subgraph) else operator.inputs
