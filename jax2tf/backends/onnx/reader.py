"""An existing model in ONNX, or a folder of them: what it holds, and running it."""

import contextlib
import json
import math
from collections import Counter
from collections.abc import Iterator, Mapping

import ml_dtypes
import onnx

from jax2tf import dtypes
from jax2tf.backends.common.about import About
from jax2tf.backends.common.reader import Contents, Port, Reader, Run, SignaturePorts
from jax2tf.backends.onnx import origin, snippets
from jax2tf.backends.onnx.runtime import OnnxRuntime


class OnnxReader(Reader):
    runtime = "ONNX Runtime"
    snippets = staticmethod(snippets.snippets)

    def contents(self) -> Contents:
        files = sorted(self.path.glob(f"*{origin.SUFFIX}")) if self.path.is_dir() else [self.path]
        files.sort(key=lambda file: file.stem != "serving_default")
        signatures, ops, constants, fields = {}, Counter[str](), dict[object, tuple[str, int]](), {}
        for file in files:
            model = onnx.load(file, "protobuf", load_external_data=False)
            name, graph = file.stem if self.path.is_dir() else model.graph.name, model.graph
            weights = {x.name for x in graph.initializer}
            signatures[name] = SignaturePorts(
                {x.name: _port(x.type) for x in graph.input if x.name not in weights},
                {y.name: _port(y.type) for y in graph.output},
            )
            for each in _with_nested(graph):
                ops.update(node.op_type for node in each.node)
                values = (x.t for node in each.node for x in node.attribute if x.HasField("t"))
                for x in (*each.initializer, *values):
                    # Signatures share what is in the file of weights.
                    constants[str(x.external_data) if x.external_data else object()] = _stored(x)
            for entry in model.metadata_props:
                with contextlib.suppress(ValueError):  # Another tool's text.
                    fields[entry.key] = json.loads(entry.value)
        fields["description"] = origin.without_note(model.doc_string)
        weight_bytes = Counter[str]()
        for dtype, size in constants.values():
            weight_bytes[dtype] += size
        opsets = " and ".join(f"{x.domain} opset {x.version}".strip() for x in model.opset_import)
        oldest = f"any with {opsets}, and IR version {model.ir_version}"
        return Contents(signatures, ops, weight_bytes, About.from_dict(fields), oldest)

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        with OnnxRuntime() as ort:
            yield {self.runtime: lambda name, x: ort.run(origin.model_path(self.path, name), x)}


def _with_nested(graph: onnx.GraphProto) -> Iterator[onnx.GraphProto]:
    yield graph
    for attribute in (x for node in graph.node for x in node.attribute if x.HasField("g")):
        yield from _with_nested(attribute.g)


def _dtype_name(number: int) -> str:
    is_string = number == onnx.TensorProto.STRING
    return "string" if is_string else onnx.helper.tensor_dtype_to_np_dtype(number).name


def _stored(x: onnx.TensorProto) -> tuple[str, int]:
    """A constant's dtype and bytes."""
    dtype = onnx.helper.tensor_dtype_to_np_dtype(x.data_type)
    bits = ml_dtypes.finfo(dtype).bits if dtypes.is_float(dtype) else dtypes.bits(dtype)
    return _dtype_name(x.data_type), math.prod(x.dims) * bits // 8


def _port(kind: onnx.TypeProto) -> Port:
    if not kind.HasField("tensor_type"):
        return Port(str(kind.WhichOneof("value")).removesuffix("_type"), ("...",))
    x = kind.tensor_type
    shape = tuple(
        n.dim_value if n.HasField("dim_value") else n.dim_param or "?" for n in x.shape.dim
    )
    return Port(_dtype_name(x.elem_type), shape if x.HasField("shape") else ("...",))
