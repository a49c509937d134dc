"""Writes a TensorFlow function as the model.json and shards that `tf.loadGraphModel` reads."""

import json
import re
from collections import Counter
from collections.abc import Hashable, Mapping
from pathlib import Path
from typing import cast

import numpy as np
import tensorflow as tf
from google.protobuf.json_format import MessageToDict
from google.protobuf.message import Message

from jax2tf.backends.tensorflow.context import ConcreteFunction
from jax2tf.backends.tfjs import fuse, graph, weights
from jax2tf.backends.tfjs.graph import TfjsGraph, TfjsNode, TfjsValue
from jax2tf.backends.tfjs.storage import storage_dtype
from jax2tf.errors import InputError

# TF.js keeps tensors in plain JavaScript objects, where these keys are always taken.
_INHERITED_KEYS = re.compile(
    r"__\w+__|constructor|hasOwnProperty|isPrototypeOf|propertyIsEnumerable"
    r"|toLocaleString|toString|valueOf"
)
_MATMULS = {"MatMul", "BatchMatMulV2", "_FusedMatMul"}
_VIEWS = {"Reshape", "Squeeze", "ExpandDims"}


def write(
    function: ConcreteFunction,
    path: Path,
    placeholders: Mapping[str, np.ndarray] | None = None,
    stored_as: Mapping[Hashable, str] | None = None,
    metadata: Mapping[str, object] | None = None,
) -> dict[str, int]:
    """Writes a concrete function into the folder `path` and returns its op counts.

    The function takes named TensorSpecs, returns a flat dict of tensors and has no variables.
    `placeholders` gives the weights that placeholders in it stand for, by the placeholders' names,
    and `stored_as` the dtype in which to store some, by their `ArrayKey`.
    """
    main, input_names, output_names = graph.read(function, placeholders or {})
    for name in input_names + output_names:
        if _INHERITED_KEYS.fullmatch(name):
            raise InputError(f"JavaScript reserves the name {name!r}; rename that input or output")
    bodies = main.with_nested()
    for body in bodies:
        fuse.fuse_bias_and_activation(body)
        _copy_reshaped_weights(body)
        body.results = [
            _copy(value) if body is main or _needs_copy(value) else value for value in body.results
        ]

    inputs = dict(zip(input_names, main.arguments))
    outputs = {name: value.node for name, value in zip(output_names, main.results)}
    outputs = {name: outputs[name] for name in sorted(outputs, key=_javascript_order)}
    names = _NodeNames()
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
        "userDefinedMetadata": {"structuredOutputKeys": list(outputs), **(metadata or {})},
        "modelTopology": {
            "node": [_node_json(node, names) for node in main.arguments + main.nodes()],
            "library": {"function": [_function_json(body, names) for body in bodies[:-1]]},
            "versions": {"producer": versions.producer, "minConsumer": versions.min_consumer},
        },
        "weightsManifest": _write_weights(arrays, path, stored_as or {}),
    }
    (path / "model.json").write_text(json.dumps(model, separators=(",", ":")), encoding="utf-8")
    return dict(Counter(n.op for n in nodes if n.op not in ("Const", "Identity")).most_common())


def _write_weights(
    arrays: Mapping[str, np.ndarray], path: Path, stored_as: Mapping[Hashable, str]
) -> list[dict[str, object]]:
    """Write the shards, and return the manifest. A string is its length, and then its UTF-8."""
    texts = {name: x for name, x in arrays.items() if x.dtype == object}
    encoded = {
        name: np.frombuffer(b"".join(len(s).to_bytes(4, "little") + s for s in x), np.uint8)
        for name, x in texts.items()
    }
    manifest = weights.write({**arrays, **encoded}, path, stored_as)
    for entry in cast(list[dict[str, object]], manifest[0]["weights"]):
        if (name := str(entry["name"])) in texts:
            entry |= {"dtype": "string", "shape": [len(texts[name])]}
    return manifest


class _NodeNames(dict[TfjsNode | TfjsGraph, str]):
    """Names that are unique across all functions, since TF.js looks weights up in one table."""

    def __missing__(self, item: TfjsNode | TfjsGraph) -> str:
        self[item] = f"{item.op if isinstance(item, TfjsNode) else 'function'}/{len(self)}"
        return self[item]

    def offer(self, node: TfjsNode, name: str) -> None:
        """Gives `node` the user's name if that is safe; the signature holds it in any case."""
        if re.fullmatch(r"[A-Za-z_]\w*", name) and name not in self.values():
            self[node] = name

    def of(self, value: TfjsValue) -> str:
        return f"{self[value.node]}:{value.port}" if value.port else self[value.node]


def _needs_copy(result: TfjsValue) -> bool:
    """Whether TF.js would mishandle this as the result of a function.

    It remembers one returned port per node, and a loop frees its previous state even if that is
    a weight, which nested control flow can pass through. Copies cost time on wasm, so arguments
    are returned as they are.
    """
    node = result.node
    return node.op == "Const" or node.output_count > 1 or bool(node.bodies)


def _copy_reshaped_weights(body: TfjsGraph) -> None:
    """Copy a reshaped right operand or bias: matmul(x, reshape(w)) -> matmul(x, copy(reshape(w))).

    The wasm backend caches these by their buffer, and so with the shape that it first saw.
    """
    for node in body.nodes():
        places = [1] * (node.op in _MATMULS) + [2] * ("fused_ops" in node.attrs)
        for place in places:
            if place < len(node.inputs) and node.inputs[place].node.op in _VIEWS:
                node.inputs[place] = _copy(node.inputs[place])


def _copy(value: TfjsValue) -> TfjsValue:
    return TfjsValue(TfjsNode("Identity", [value]))


def _javascript_order(key: str) -> float:
    """A sort key for the order of an object's keys, by which TF.js pairs outputs with names."""
    # Keys that look like array indices come first.
    is_index = re.fullmatch(r"0|[1-9][0-9]{0,9}", key) and int(key) < 2**32 - 1
    return int(key) if is_index else float("inf")


def _tensor_info(node_name: str, tensor: tf.Tensor) -> dict[str, object]:
    dtype = tf.as_dtype(storage_dtype(tensor.dtype.name, "an output"))
    info = tf.compat.v1.TensorInfo(
        name=f"{node_name}:0", dtype=dtype.as_datatype_enum, tensor_shape=tensor.shape.as_proto()
    )
    return _json(info)


def _json(message: Message) -> dict[str, object]:
    # By default a dimension of size 0 is left out, and TF.js reads that as NaN.
    return dict(MessageToDict(message, always_print_fields_with_no_presence=True))


def _node_json(node: TfjsNode, names: _NodeNames) -> dict[str, object]:
    attrs = {key: _json(attr) for key, attr in node.attrs.items()}
    attrs |= {key: {"func": {"name": names[body]}} for key, body in node.bodies.items()}
    inputs = [names.of(value) for value in node.inputs]
    return {"name": names[node], "op": node.op, "input": inputs, "attr": attrs}


def _function_json(body: TfjsGraph, names: _NodeNames) -> dict[str, object]:
    results = {f"result/{i}": names.of(value) for i, value in enumerate(body.results)}
    arguments = [names[node] for node in body.arguments]
    return {
        "signature": {
            "name": names[body],
            "inputArg": [{"name": n, "type": t} for n, t in zip(arguments, body.argument_types)],
            "outputArg": [{"name": n, "type": t} for n, t in zip(results, body.result_types)],
        },
        "nodeDef": [_node_json(node, names) for node in body.nodes()],
        "ret": results,
    }
