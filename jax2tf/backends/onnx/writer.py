"""Writing models to files. Weights are streamed there, since protobuf would copy them twice."""

import functools
from collections.abc import Callable, Sequence
from pathlib import Path

import onnx
import onnx_ir as ir

from jax2tf.backends.common import attachments
from jax2tf.backends.common.about import About
from jax2tf.backends.common.subgraph import EntryPoint, Subgraph, Tensor, all_subgraphs
from jax2tf.backends.common.weights import StoredArray, WeightStore
from jax2tf.backends.onnx import model, origin
from jax2tf.ir import arrays

# Protobuf holds less than 2 GiB. The rest is left for the graph.
LARGEST_EMBEDDED = 2**31 - 2**27
# Smaller constants stay in the graph, where shape inference reads them.
_LEAST_ELEMENTS = 128
# Of external weights, so that a runtime can map them into memory.
_ALIGNMENT = 64
_Build = Callable[..., onnx.ModelProto]


def write(
    entry_points: Sequence[EntryPoint],
    opset: int,
    path: Path,
    about: About,
    files: attachments.Attachments,
) -> None:
    """Write one model at `path`, or a folder there with a model for each entry point."""
    store = WeightStore(_ALIGNMENT)
    operands = (x for subgraph in all_subgraphs(entry_points) for x in subgraph.operands())
    weights = {x: store.add(x) for x in dict.fromkeys(operands) if _is_weight(x)}
    inside = files if origin.is_single_file(path) else {}
    build = functools.partial(model.build, opset=opset, about=about, files=inside)
    if not origin.is_single_file(path):
        path.mkdir()
        attachments.write(path, files)
        data = path / origin.SHARED_WEIGHTS
    elif sum(x.size for x in _by_shape(weights)) > LARGEST_EMBEDDED:
        data = path.with_name(f"{path.name}.data")
    else:
        (entry_point,) = entry_points
        _write_embedded(entry_point.subgraph, build, weights, path)
        return
    store.lay_out()
    with data.open("wb") as file:
        store.write(file)
    for main, _, _ in entry_points:
        _write_external(main, build, weights, origin.model_path(path, main.name), data.name)


def _is_weight(x: Tensor) -> bool:
    return x.data is not None and x.data.size >= _LEAST_ELEMENTS


def _by_shape(weights: dict[Tensor, StoredArray]) -> list[StoredArray]:
    """Each array once for each of its shapes, since embedded initializers share no bytes."""
    return list({(stored, x.shape): stored for x, stored in weights.items()}.values())


def _small(x: Tensor, name: str) -> ir.TensorProtocol:
    assert x.data is not None
    return ir.Tensor(x.data.astype(x.dtype), name=name)


def _write_external(
    main: Subgraph, build: _Build, weights: dict[Tensor, StoredArray], path: Path, location: str
) -> None:
    def store(x: Tensor, name: str) -> ir.TensorProtocol:
        if x not in weights:
            return _small(x, name)
        place = location, weights[x].offset, weights[x].size
        return ir.ExternalTensor(
            *place, model.data_type(x.dtype), shape=ir.Shape(x.shape), name=name
        )

    built = build(main, store=store, note=origin.description(path, location))
    path.write_bytes(built.SerializeToString())


def _write_embedded(
    main: Subgraph, build: _Build, weights: dict[Tensor, StoredArray], path: Path
) -> None:
    """Write the model with its graph last, and the weights as the last fields of that graph."""
    fields: list[tuple[bytes, StoredArray]] = []

    def store(x: Tensor, name: str) -> ir.TensorProtocol | None:
        if x not in weights:
            return _small(x, name)
        tensor = onnx.TensorProto(name=name, dims=x.shape, data_type=model.data_type(x.dtype))
        size = weights[x].size
        start = tensor.SerializeToString() + _field(tensor.RAW_DATA_FIELD_NUMBER, size)
        field = _field(onnx.GraphProto.INITIALIZER_FIELD_NUMBER, len(start) + size)
        fields.append((field + start, weights[x]))
        return None

    built = build(main, store=store)
    graph = built.graph.SerializeToString()
    built.ClearField("graph")
    length = len(graph) + sum(len(start) + stored.size for start, stored in fields)
    with path.open("wb") as file:
        file.write(built.SerializeToString() + _field(built.GRAPH_FIELD_NUMBER, length) + graph)
        for start, stored in fields:
            file.write(start)
            file.writelines(arrays.blocks(stored.array, stored.dtype))


def _field(number: int, length: int) -> bytes:
    """The start of a protobuf field of `length` bytes: its tag, and the length as a varint."""
    digits = [length >> shift & 127 for shift in range(0, max(length.bit_length(), 1), 7)]
    return bytes([number << 3 | 2, *(digit | 128 for digit in digits[:-1]), digits[-1]])
