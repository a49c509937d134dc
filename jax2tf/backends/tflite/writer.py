"""Serialises subgraphs as a .tflite flatbuffer, with LiteRT's own schema module."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import NamedTuple, TypeVar

import flatbuffers
import numpy as np
from ai_edge_litert import schema_py_generated as schema

from jax2tf import dims
from jax2tf.backends.common.naming import TensorNames
from jax2tf.backends.common.subgraph import (
    Attribute,
    EntryPoint,
    Operator,
    Subgraph,
    Tensor,
    all_subgraphs,
    constant,
)
from jax2tf.backends.common.weights import StoredArray, WeightStore
from jax2tf.backends.tflite.opcodes import ACTIVATION, POOLS, group, static_sizes
from jax2tf.backends.tflite.origin import IDENTIFIER, PADDING
from jax2tf.backends.tflite.state import RESOURCE
from jax2tf.backends.tflite.versions import BLOCKWISE_MARKER, oldest_runtime, version_of

# Kernels use a buffer where it lies in the file only if it is aligned.
_ALIGNMENT = 16
# A flatbuffer cannot point further than 2 GB. This leaves room for the tables.
_LARGEST_INSIDE = 2**31 - 2**27
_SCHEMA_VERSION = 3
_REDUCTIONS = group("SUM MEAN REDUCE_PROD REDUCE_ALL REDUCE_ANY REDUCE_MAX REDUCE_MIN")
# The operators whose table of options is not named after them.
_OPTIONS = {
    **dict.fromkeys(POOLS, "Pool2D"),
    **dict.fromkeys(_REDUCTIONS, "Reducer"),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    # With options, its new shape would be read from them.
    "RESHAPE": "",
}
_OPTIONS_BY_NAME = {name.lower(): name for name in vars(schema.BuiltinOptions)}
_ENUMS = {"padding": schema.Padding, ACTIVATION: schema.ActivationFunctionType}
_Table = TypeVar("_Table")
# The sizes that dynamic dimensions have until the caller resizes the inputs.
InitialSizes = Mapping[str, int]


def write(
    entry_points: Sequence[EntryPoint],
    initial_sizes: Sequence[InitialSizes],
    path: Path,
    metadata: Mapping[str, bytes],
) -> None:
    """Write the tables, and then stream the weights and the named `metadata` after them."""
    weights = WeightStore(_ALIGNMENT, header=_vector_length)
    model = _ModelTables(entry_points, initial_sizes, weights).model(metadata)
    weights.lay_out()
    tables = _pack(model, weights, tables_size=_ALIGNMENT)
    if not all(map(_is_inside, weights.arrays)):
        # These need their offsets in the file, on which the size of the tables does not depend.
        tables = _pack(model, weights, len(tables))
    with path.open("wb") as file:
        file.write(tables)
        weights.write(file)
        file.write(PADDING)


def _is_inside(stored: StoredArray) -> bool:
    """Whether the flatbuffer can point at it as one of its own vectors."""
    return stored.offset + stored.size <= _LARGEST_INSIDE


def _vector_length(stored: StoredArray) -> bytes:
    return (stored.size if _is_inside(stored) else 0).to_bytes(4, "little")


class _BufferTable(NamedTuple):
    """Replaces the schema's `BufferT`, which would copy the data and not align it."""

    stored: StoredArray
    tables_size: int

    def Pack(self, builder: flatbuffers.Builder) -> int:
        builder.Prep(_ALIGNMENT, 0)
        builder.StartObject(3)
        if _is_inside(self.stored):
            # A flatbuffer is built from its end, so the way to that end is already known. The field
            # points at the length, which is the 4 bytes before the data.
            builder.PrependUint32Slot(0, builder.Offset() + self.stored.offset, 0)
        else:
            builder.PrependUint64Slot(1, self.tables_size + self.stored.offset, 0)
            builder.PrependUint64Slot(2, self.stored.size, 0)
        return int(builder.EndObject())


class _SharingBuilder(flatbuffers.Builder):  # type: ignore[misc]
    """Writes equal vectors once: each signature repeats its weights' scales and zero points."""

    def __init__(self) -> None:
        super().__init__()
        self._offsets: dict[tuple[np.dtype, bytes], int] = {}

    def CreateNumpyVector(self, x: np.ndarray) -> int:
        if (key := (x.dtype, x.tobytes())) not in self._offsets:
            self._offsets[key] = super().CreateNumpyVector(x)
        return self._offsets[key]


def _pack(model: schema.ModelT, weights: WeightStore, tables_size: int) -> bytes:
    # Buffer 0 stands for no data.
    model.buffers = [schema.BufferT(), *(_BufferTable(x, tables_size) for x in weights.arrays)]
    builder = _SharingBuilder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return bytes(builder.Output())


class _ModelTables:
    """Builds the schema's objects for a model, and adds its constants to `weights`."""

    def __init__(
        self,
        entry_points: Sequence[EntryPoint],
        initial_sizes: Sequence[InitialSizes],
        weights: WeightStore,
    ) -> None:
        self._entry_points, self._weights = entry_points, weights
        # Entry points come first, since programs that know no signatures run subgraph 0.
        self._numbers = {x: number for number, x in enumerate(all_subgraphs(entry_points))}
        self._sizes = {
            subgraph: sizes
            for entry_point, sizes in zip(entry_points, initial_sizes, strict=True)
            for subgraph in all_subgraphs([entry_point])
        }
        self._opcodes: dict[tuple[str, int], int] = {}
        self._names = TensorNames()

    def model(self, metadata: Mapping[str, bytes]) -> schema.ModelT:
        subgraphs = list(map(self._subgraph, self._numbers))
        release = oldest_runtime(self._entry_points)
        metadata = {"min_runtime_version": release.min_runtime_version, **metadata}
        return _table(
            schema.ModelT,
            version=_SCHEMA_VERSION,
            description="jax2tf",
            metadata=[self._metadata(*entry) for entry in metadata.items()],
            subgraphs=subgraphs,
            operatorCodes=[_operator_code(*key) for key in self._opcodes],
            signatureDefs=[
                _table(
                    schema.SignatureDefT,
                    signatureKey=entry_point.subgraph.name,
                    subgraphIndex=number,
                    inputs=_tensor_maps(entry_point.input_names, subgraphs[number].inputs),
                    outputs=_tensor_maps(entry_point.output_names, subgraphs[number].outputs),
                )
                for number, entry_point in enumerate(self._entry_points)
            ],
        )

    def _metadata(self, name: str, data: bytes) -> schema.MetadataT:
        stored = self._weights.add(constant(np.frombuffer(data, np.uint8)))
        return _table(schema.MetadataT, name=name, buffer=1 + stored.index)

    def _subgraph(self, subgraph: Subgraph) -> schema.SubGraphT:
        numbers: dict[Tensor, int] = {}

        def indices(tensors: Sequence[Tensor | None]) -> list[int]:
            return [-1 if x is None else numbers.setdefault(x, len(numbers)) for x in tensors]

        table = _table(schema.SubGraphT, name=subgraph.name, inputs=indices(subgraph.inputs))
        table.operators = [
            self._operator(each, indices(each.inputs), indices(each.outputs))
            for each in subgraph.operators
        ]
        table.outputs = indices(subgraph.outputs)
        table.tensors = tensors = [
            self._tensor(x, index, self._sizes[subgraph]) for x, index in numbers.items()
        ]
        for x, index in numbers.items():
            if x.quantisation and x.quantisation.is_blockwise:  # Its scales are a further tensor.
                scales = x.quantisation.scales
                tensors[index].quantization = _blockwise(
                    len(tensors), x.shape[1] // scales.shape[1]
                )
                halves = Tensor(scales.shape, np.dtype(np.float16), scales)
                tensors.append(self._tensor(halves, len(tensors), {}))
                self._opcodes.setdefault(BLOCKWISE_MARKER, len(self._opcodes))
        return table

    def _tensor(self, x: Tensor, index: int, sizes: InitialSizes) -> schema.TensorT:
        table = _table(
            schema.TensorT,
            name=self._names.new(x, index),  # LiteRT's own tools know a tensor by its name.
            type=_tensor_type(x.dtype),
            shape=[dims.evaluate(dim, sizes) for dim in x.shape],
            hasRank=True,
        )
        if not dims.is_static(*x.shape):
            table.shapeSignature = static_sizes(x.shape)
        if x.data is not None and x.data.size:
            table.buffer = 1 + self._weights.add(x).index
        if x.quantisation and not x.quantisation.is_blockwise:
            scales, zero_point, axis = x.quantisation
            table.quantization = _table(
                schema.QuantizationParametersT,
                scale=scales.astype(np.float32),
                zeroPoint=np.full(scales.shape, zero_point, np.int64),
                quantizedDimension=axis,
            )
        return table

    def _operator(
        self, operator: Operator, inputs: list[int], outputs: list[int]
    ) -> schema.OperatorT:
        opcode = operator.opcode
        number = self._opcodes.setdefault((opcode, version_of(operator)), len(self._opcodes))
        table = _table(schema.OperatorT, opcodeIndex=number, inputs=inputs, outputs=outputs)
        stem = _OPTIONS.get(opcode, opcode.replace("_", ""))
        if name := _OPTIONS_BY_NAME.get(f"{stem}Options".lower()):
            fields = {key: self._option(key, value) for key, value in operator.attributes.items()}
            table.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            table.builtinOptions = _table(getattr(schema, f"{name}T"), **fields)
        assert name or not operator.attributes, f"{opcode} has no options"
        return table

    def _option(self, key: str, value: Attribute) -> object:
        if isinstance(value, Subgraph):
            return self._numbers[value]
        if isinstance(value, np.dtype):
            return _tensor_type(value)
        # A string names a member of the schema's enum for that field.
        return getattr(_ENUMS[key], value) if isinstance(value, str) else value


def _table(kind: type[_Table], **fields: object) -> _Table:
    table = kind()
    assert fields.keys() <= vars(table).keys(), f"{kind.__name__} lacks one of {list(fields)}"
    vars(table).update(fields)
    return table


def _tensor_type(dtype: np.dtype) -> int:
    return int(getattr(schema.TensorType, "RESOURCE" if dtype == RESOURCE else dtype.name.upper()))


def _blockwise(scales_index: int, block_size: int) -> schema.QuantizationParametersT:
    details = _table(
        schema.BlockwiseQuantizationT, scales=scales_index, zeroPoints=-1, blockSize=block_size
    )
    kind = schema.QuantizationDetails.BlockwiseQuantization
    return _table(schema.QuantizationParametersT, detailsType=kind, details=details)


def _operator_code(opcode: str, version: int) -> schema.OperatorCodeT:
    number = getattr(schema.BuiltinOperator, opcode)
    # Older runtimes read the code from a single byte.
    short = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table(
        schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=short, version=version
    )


def _tensor_maps(names: Sequence[str], indices: Sequence[int]) -> list[schema.TensorMapT]:
    return [
        _table(schema.TensorMapT, name=name, tensorIndex=index)
        for name, index in zip(names, indices, strict=True)
    ]
