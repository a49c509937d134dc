"""Writes a TensorFlow function as the model.json and shards that `tf.loadGraphModel` reads."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import Any

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from jax2tf.backends.tensorflow.context import ConcreteFunction
from jax2tf.backends.tfjs import fuse, graph, weights
from jax2tf.backends.tfjs.graph import Body, Node, Value
from jax2tf.errors import InputError

# TF.js keeps tensors in plain JavaScript objects, where these keys are always taken.
_INHERITED_KEYS = re.compile(
    r"__\w+__|constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
    r"|toLocaleString|toString|valueOf"
)
_PRODUCTS = {"MatMul", "BatchMatMulV2", "_FusedMatMul"}
_VIEWS = {"Reshape", "Squeeze", "ExpandDims"}


def write(
    function: ConcreteFunction,
    path: Path,
    stand_ins: Mapping[str, np.ndarray] | None = None,
    narrowed: Mapping[Hashable, str] | None = None,
) -> dict[str, int]:
    """Writes a concrete function into the folder `path` and returns its op counts.

    The function takes named TensorSpecs, returns a flat dict of tensors and has no variables.
    `stand_ins` gives the weights that placeholders in it stand for, by the placeholders' names,
    and `narrowed` the dtype in which to store some, by their fingerprints.
    """
    main, input_names, output_names = graph.read(function, stand_ins or {})
    for name in input_names + output_names:
        if _INHERITED_KEYS.fullmatch(name):
            raise InputError(f"JavaScript reserves the name {name!r}; rename that input or output")
    bodies = main.with_nested()
    for body in bodies:
        fuse.fuse(body)
        _copy_reshaped_factors(body)
        body.results = [
            _copy(value) if body is main or _needs_copy(value) else value for value in body.results
        ]

    inputs = dict(zip(input_names, main.arguments))
    outputs = {name: value.node for name, value in zip(output_names, main.results)}
    outputs = {name: outputs[name] for name in sorted(outputs, key=_javascript_order)}
    names = _Names()
    for name, node in [*inputs.items(), *outputs.items()]:
        names.offer(node, name)

    nodes = [node for body in bodies for node in body.nodes()]
    arrays = {names[node]: node.constant for node in nodes if node.constant is not None}
    path.mkdir(parents=True, exist_ok=True)
    versions = function.graph.graph_def_versions
    model = {
        "format": "graph-model",
        "generatedBy": tf.__version__,
        "convertedBy": "jax2tf",
        "signature": {
            "inputs": {
                name: _tensor_info(names[node], tensor)
                for (name, node), tensor in zip(inputs.items(), function.inputs)
            },
            "outputs": {
                name: _tensor_info(names[node], function.structured_outputs[name])
                for name, node in outputs.items()
            },
        },
        "userDefinedMetadata": {"structuredOutputKeys": list(outputs)},
        "modelTopology": {
            "node": [_node(node, names) for node in main.arguments + main.nodes()],
            "library": {"function": [_function(body, names) for body in bodies[:-1]]},
            "versions": {"producer": versions.producer, "minConsumer": versions.min_consumer},
        },
        "weightsManifest": _manifest(arrays, path, narrowed or {}),
    }
    (path / "model.json").write_text(json.dumps(model, separators=(",", ":")), encoding="utf-8")
    return dict(Counter(n.op for n in nodes if n.op not in ("Const", "Identity")).most_common())


def _manifest(
    arrays: Mapping[str, np.ndarray], path: Path, narrowed: Mapping[Hashable, str]
) -> list[dict[str, Any]]:
    """Writes the weights. A string is stored as its length in four bytes, and then its UTF-8."""
    texts = {name: x for name, x in arrays.items() if x.dtype == object}
    encoded = {
        name: np.frombuffer(b"".join(len(s).to_bytes(4, "little") + s for s in x), np.uint8)
        for name, x in texts.items()
    }
    manifest: list[dict[str, Any]] = weights.write({**arrays, **encoded}, path, narrowed)
    for entry in manifest[0]["weights"]:
        if entry["name"] in texts:
            entry |= {"dtype": "string", "shape": [len(texts[entry["name"]])]}
    return manifest


class _Names(dict[Node | Body, str]):
    """Names that are unique across all functions, since TF.js looks weights up in one table."""

    def __missing__(self, item: Node | Body) -> str:
        self[item] = f"{item.op if isinstance(item, Node) else 'function'}/{len(self)}"
        return self[item]

    def offer(self, node: Node, name: str) -> None:
        """Gives `node` the user's name if that is safe; the signature holds it in any case."""
        if re.fullmatch(r"[A-Za-z_]\w*", name) and name not in self.values():
            self[node] = name

    def of(self, value: Value) -> str:
        return f"{self[value.node]}:{value.port}" if value.port else self[value.node]


def _needs_copy(result: Value) -> bool:
    """Whether TF.js would mishandle this as the result of a function.

    It remembers one returned port per node, and a loop frees its previous state even if that is
    a weight, which nested control flow can pass through. Copies cost time on wasm, so arguments
    are returned as they are.
    """
    node = result.node
    return node.op == "Const" or node.output_count > 1 or bool(node.bodies)


def _copy_reshaped_factors(body: Body) -> None:
    """wasm knows a right factor or a fused bias by its buffer, and so by its first shape."""
    for node in body.nodes():
        places = [1] * (node.op in _PRODUCTS) + [2] * ("fused_ops" in node.attrs)
        for place in places:
            if place < len(node.inputs) and node.inputs[place].node.op in _VIEWS:
                node.inputs[place] = _copy(node.inputs[place])


def _copy(value: Value) -> Value:
    return Value(Node("Identity", [value]))


def _javascript_order(key: str) -> float:
    """Objects list keys that look like array indices first, and TF.js pairs outputs by position."""
    is_index = re.fullmatch(r"0|[1-9][0-9]{0,9}", key) and int(key) < 2**32 - 1
    return int(key) if is_index else float("inf")


def _tensor_info(node_name: str, tensor: tf.Tensor) -> dict[str, object]:
    dtype = tf.as_dtype(graph.storage_dtype(tensor.dtype.name, "an output"))
    info = tf.compat.v1.TensorInfo(
        name=f"{node_name}:0", dtype=dtype.as_datatype_enum, tensor_shape=tensor.shape.as_proto()
    )
    return _json(info)


def _json(message: Message) -> dict[str, object]:
    # By default a dimension of size 0 is left out, and TF.js reads that as NaN.
    return MessageToDict(message, always_print_fields_with_no_presence=True)


def _node(node: Node, names: _Names) -> dict[str, object]:
    attrs = {key: _json(attr) for key, attr in node.attrs.items()}
    attrs |= {key: {"func": {"name": names[body]}} for key, body in node.bodies.items()}
    inputs = [names.of(value) for value in node.inputs]
    return {"name": names[node], "op": node.op, "input": inputs, "attr": attrs}


def _function(body: Body, names: _Names) -> dict[str, object]:
    results = {f"result/{i}": names.of(value) for i, value in enumerate(body.results)}
    arguments = [names[node] for node in body.arguments]
    return {
        "signature": {
            "name": names[body],
            "inputArg": [
                {"name": name, "type": arg.type}
                for name, arg in zip(arguments, body.signature.input_arg)
            ],
            "outputArg": [
                {"name": name, "type": arg.type}
                for name, arg in zip(results, body.signature.output_arg)
            ],
        },
        "nodeDef": [_node(node, names) for node in body.nodes()],
        "ret": results,
    }
