"""An existing .tflite file: what it holds, and running it."""

import contextlib
import functools
from collections import Counter
from collections.abc import Iterator, Mapping

import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tf.backends.common.about import About
from jax2tf.backends.common.reader import Contents, Port, Reader, Run, SignaturePorts
from jax2tf.backends.tflite import metadata, origin, snippets
from jax2tf.backends.tflite.runtime import LiteRt

_OPS = {number: name for name, number in vars(schema.BuiltinOperator).items() if name.isupper()}
_TYPES = {n: name.lower() for name, n in vars(schema.TensorType).items() if name.isupper()}


class TfliteReader(Reader):
    runtime = "LiteRT"
    snippets = staticmethod(snippets.snippets)

    def contents(self) -> Contents:
        model = schema.ModelT.InitFromPackedBuf(np.memmap(self.path, mode="r").data, 0)
        ops, op_dtypes, stored_as = Counter[str](), Counter[str](), dict[int, str]()
        for subgraph in model.subgraphs:
            stored_as |= {x.buffer: _TYPES[x.type] for x in subgraph.tensors or ()}
            for operator in subgraph.operators or ():
                ops[_op_name(model.operatorCodes[operator.opcodeIndex])] += 1
                results = [] if operator.outputs is None else operator.outputs[:1]
                op_dtypes.update(_TYPES[subgraph.tensors[index].type] for index in results)
        weights = Counter[str]()
        for index, dtype in stored_as.items():
            buffer = model.buffers[index]
            weights[dtype] += buffer.size if buffer.data is None else len(buffer.data)
        signatures, names = {}, {}
        # A file without signatures shows its first subgraph, under the name "".
        for signature in model.signatureDefs or [schema.SignatureDefT(signatureKey=b"")]:
            subgraph = model.subgraphs[signature.subgraphIndex]
            inputs = _ports(subgraph, subgraph.inputs, signature.inputs)
            outputs = _ports(subgraph, subgraph.outputs, signature.outputs)
            signatures[signature.signatureKey.decode()] = SignaturePorts(inputs, outputs)
            names[signature.subgraphIndex] = list(inputs), list(outputs)
        found = origin.metadata(self.path)
        about = (
            metadata.read(data, self.path, names) if (data := found.get(metadata.NAME)) else None
        )
        return Contents(signatures, ops, +weights, about or About(), _min_runtime(found), op_dtypes)

    @contextlib.contextmanager
    def runtimes(self) -> Iterator[Mapping[str, Run]]:
        with LiteRt() as litert:
            yield {self.runtime: functools.partial(litert.run, self.path)}


def _op_name(code: schema.OperatorCodeT) -> str:
    number = max(code.builtinCode, code.deprecatedBuiltinCode)
    return code.customCode.decode() if code.customCode else _OPS.get(number, f"op {number}")


def _ports(
    subgraph: schema.SubGraphT, indices: np.ndarray | None, maps: list[schema.TensorMapT] | None
) -> dict[str, Port]:
    """In the subgraph's order, by which some interfaces go."""
    found: dict[str, Port] = {}
    for index in () if indices is None else indices:
        x = subgraph.tensors[index]
        shape = () if x.shape is None else tuple(map(int, x.shape))
        sizes = shape if x.shapeSignature is None else map(int, x.shapeSignature)
        port = Port(_TYPES[x.type], tuple("?" if n < 0 else n for n in sizes), allowed_shape=shape)
        if (q := x.quantization) and q.scale is not None and len(q.scale) and "int" in port.dtype:
            port = port._replace(scale=float(q.scale[0]), zero_point=int(q.zeroPoint[0]))
        names = [each.name for each in maps or () if each.tensorIndex == index] or [x.name]
        found |= {name.decode(): port for name in names}
    return found


def _min_runtime(found: Mapping[str, bytes]) -> str:
    if origin.MIN_RUNTIME in found:
        return found[origin.MIN_RUNTIME].decode()
    version = found.get("min_runtime_version", b"").rstrip(b"\0").decode()
    return f"TensorFlow Lite {version}" if version else ""
