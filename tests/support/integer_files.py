"""Running a file with integer inputs and outputs on LiteRT's two sets of kernels, and on Micro."""

import json

import numpy as np
from ai_edge_litert import schema_py_generated as schema
from ai_edge_litert.interpreter import Interpreter, OpResolverType
from tflite_micro import runtime

from jax2tf.quantise.rounding import Quantiser

RUNTIMES = ("XNNPACK", "builtin", "Micro")


def flatbuffer(report):
    return report.path / "model.tflite" if report.path.is_dir() else report.path


def dtypes_in(report):
    """The names of the types of all tensors in the file."""
    model = schema.ModelT.InitFromPackedBuf(flatbuffer(report).read_bytes(), 0)
    names = {number: name.lower() for name, number in vars(schema.TensorType).items()}
    return {names[x.type] for subgraph in model.subgraphs for x in subgraph.tensors}


def _by_position(path, where):
    if where == "Micro":
        micro = runtime.Interpreter.from_file(str(path), arena_size=2**20)
        return (lambda i, x: micro.set_input(x, i)), micro.invoke, micro.get_output
    builtin = OpResolverType.BUILTIN_WITHOUT_DEFAULT_DELEGATES
    kind = OpResolverType.AUTO if where == "XNNPACK" else builtin
    lite = Interpreter(str(path), experimental_op_resolver_type=kind)
    lite.allocate_tensors()
    inputs, outputs = lite.get_input_details(), lite.get_output_details()
    return (
        lambda i, x: lite.set_tensor(inputs[i]["index"], x),
        lite.invoke,
        lambda i: lite.get_tensor(outputs[i]["index"]),
    )


def stream(report, calls, where):
    """The first output of each call, in floats. Explicit state is passed on as its raw integers."""
    put, invoke, get = _by_position(flatbuffer(report), where)
    inputs, outputs = report.signatures["serving_default"].values()
    codes = {
        x["name"]: Quantiser(x["scale"], x["zero_point"], np.dtype(x["dtype"]))
        for x in report.quantization["codes"]
    }
    state = {
        name: np.zeros(json.loads(spec[spec.index("[") :]), spec[: spec.index("[")])
        for name, spec in inputs.items()
        if name not in calls[0]
    }
    found = []
    for feeds in calls:
        feeds = {n: codes[n].quantise(x) if n in codes else x for n, x in feeds.items()} | state
        for place, name in enumerate(inputs):
            put(place, feeds[name])
        invoke()
        results = {name: get(place).copy() for place, name in enumerate(outputs)}
        state = {name: results[f"new_{name}"] for name in state}
        name, y = next(iter(results.items()))
        found.append(codes[name].dequantise(y) if name in codes else y)
    return np.array(found)
