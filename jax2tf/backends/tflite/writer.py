"""A model as a flatbuffer, through LiteRT's own schema module."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import TypeVar

import flatbuffers
import numpy as np

from jax2tf import dims
from jax2tf.backends.tflite import IDENTIFIER
from jax2tf.backends.tflite.aliasing import copy_shared_operands
from jax2tf.backends.tflite.buffers import Buffers
from jax2tf.backends.tflite.model import (
    INT4,
    RESOURCE,
    Operator,
    Option,
    Signature,
    Subgraph,
    Tensor,
)
from jax2tf.backends.tflite.versions import version_of
from jax2tf.frontend.source import scope_of

try:
    from ai_edge_litert import schema_py_generated as schema
except ImportError:  # The file can still be written, though not run.
    from jax2tf.backends.tensorflow.compat import litert_schema

    schema = litert_schema()

_Table = TypeVar("_Table")
_SCHEMA_VERSION = 3
_FLOAT16 = np.dtype(np.float16)
# The options of these are not named after them.
_OPTIONS = {
    **dict.fromkeys(("MAX_POOL_2D", "AVERAGE_POOL_2D"), "Pool2D"),
    **dict.fromkeys(
        ("SUM", "MEAN", "REDUCE_PROD", "REDUCE_ALL", "REDUCE_ANY", "REDUCE_MAX", "REDUCE_MIN"),
        "Reducer",
    ),
    **dict.fromkeys(("MAXIMUM", "MINIMUM"), "MaximumMinimum"),
    # With options, its new shape would be read from them.
    "RESHAPE": "",
}
_OPTIONS_BY_NAME = {name.lower(): name for name in vars(schema.BuiltinOptions)}
_ENUMS = {"padding": schema.Padding, "fusedActivationFunction": schema.ActivationFunctionType}


def write(signatures: Sequence[Signature], path: Path) -> dict[str, int]:
    """Returns the op counts."""
    copy_shared_operands(signatures)
    writer = _Writer(signatures)
    model, buffers = writer.model(), writer.buffers
    buffers.lay_out()
    if outside := [buffer for buffer in buffers.all if not buffer.is_inside]:
        # Their offsets count from the start of the file. The tables' size does not depend on them.
        base = len(_packed(model))
        for buffer in outside:
            buffer.base = base
    with path.open("wb") as file:
        file.write(_packed(model))
        buffers.write(file)
    codes = (operator.code for subgraph in writer.numbers for operator in subgraph.operators)
    return dict(Counter(codes).most_common())


def _packed(model: schema.ModelT) -> bytearray:
    builder = flatbuffers.Builder()
    builder.Finish(model.Pack(builder), file_identifier=IDENTIFIER)
    return builder.Output()


def _table(kind: type[_Table], **fields: object) -> _Table:
    table = kind()
    assert fields.keys() <= vars(table).keys(), f"{kind.__name__} lacks one of {list(fields)}"
    vars(table).update(fields)
    return table


def _type(dtype: np.dtype) -> int:
    return getattr(schema.TensorType, "RESOURCE" if dtype == RESOURCE else dtype.name.upper())


class _Writer:
    def __init__(self, signatures: Sequence[Signature]) -> None:
        self.buffers, self._signatures = Buffers(), signatures
        # Signatures first, since programs that know none run subgraph 0.
        self._sizes = {each.subgraph: each.first_sizes for each in signatures}
        self._sizes |= {
            inner: each.first_sizes for each in signatures for inner in each.subgraph.nested()
        }
        self.numbers = {subgraph: number for number, subgraph in enumerate(self._sizes)}
        self._codes: dict[tuple[str, int], int] = {}
        self._names = Counter[str]()

    def _unique(self, name: str) -> str:
        """In the whole model, since LiteRT's own tools know a tensor by its name."""
        self._names[name] += 1
        return name if self._names[name] == 1 else f"{name};{self._names[name]}"

    def model(self) -> schema.ModelT:
        subgraphs = list(map(self._subgraph, self.numbers))
        return _table(
            schema.ModelT,
            version=_SCHEMA_VERSION,
            description="jax2tf",
            subgraphs=subgraphs,
            operatorCodes=[_operator_code(*key) for key in self._codes],
            buffers=[schema.BufferT(), *self.buffers.all],
            signatureDefs=[
                _table(
                    schema.SignatureDefT,
                    signatureKey=signature.subgraph.name,
                    subgraphIndex=number,
                    inputs=_tensor_maps(signature.inputs, subgraphs[number].inputs),
                    outputs=_tensor_maps(signature.outputs, subgraphs[number].outputs),
                )
                for number, signature in enumerate(self._signatures)
            ],
        )

    def _subgraph(self, subgraph: Subgraph) -> schema.SubGraphT:
        places: dict[Tensor, int] = {}

        def indices(tensors: Sequence[Tensor | None]) -> list[int]:
            return [-1 if x is None else places.setdefault(x, len(places)) for x in tensors]

        inputs = indices(subgraph.inputs)
        operators = [
            self._operator(each, indices(each.inputs), indices(each.outputs))
            for each in subgraph.operators
        ]
        outputs = indices(subgraph.outputs)
        tensors = [self._tensor(x, place, self._sizes[subgraph]) for x, place in places.items()]
        for x, table in zip(places, tensors):
            if x.encoding and (scales := x.encoding.scales).ndim == 2:
                table.quantization = _by_block(len(tensors), x.shape[1] // scales.shape[1])
                tensors.append(
                    self._tensor(Tensor(scales.shape, _FLOAT16, scales), len(tensors), {})
                )
        return _table(
            schema.SubGraphT,
            name=subgraph.name,
            inputs=inputs,
            operators=operators,
            outputs=outputs,
            tensors=tensors,
        )

    def _tensor(self, x: Tensor, place: int, sizes: dict[str, int]) -> schema.TensorT:
        table = _table(
            schema.TensorT,
            name=self._unique(x.name or f"{_origin(x)}/{place}"),
            type=_type(x.dtype),
            shape=[dims.evaluate(dim, sizes) for dim in x.shape],
            hasRank=True,
        )
        if not dims.is_static(*x.shape):
            table.shapeSignature = [int(dim) if dims.is_static(dim) else -1 for dim in x.shape]
        if x.data is not None and x.dtype == INT4:
            table.buffer = self.buffers.index(_packed_nibbles(x.data), np.dtype(np.uint8))
        elif x.data is not None and x.data.size:
            table.buffer = self.buffers.index(x.data, x.dtype)
        if x.encoding is not None and x.encoding.scales.ndim == 1:
            scales, zero, axis = x.encoding
            table.quantization = _table(
                schema.QuantizationParametersT,
                scale=scales.astype(np.float32),
                zeroPoint=np.full(scales.shape, zero, np.int64),
                quantizedDimension=axis,
            )
        return table

    def _operator(
        self, operator: Operator, inputs: list[int], outputs: list[int]
    ) -> schema.OperatorT:
        number = self._codes.setdefault((operator.code, version_of(operator)), len(self._codes))
        table = _table(schema.OperatorT, opcodeIndex=number, inputs=inputs, outputs=outputs)
        stem = _OPTIONS.get(operator.code, operator.code.replace("_", ""))
        if name := _OPTIONS_BY_NAME.get(f"{stem}Options".lower()):
            fields = {key: self._option(key, value) for key, value in operator.options.items()}
            table.builtinOptionsType = getattr(schema.BuiltinOptions, name)
            table.builtinOptions = _table(getattr(schema, f"{name}T"), **fields)
        assert name or not operator.options, f"{operator.code} has no options"
        return table

    def _option(self, key: str, value: Option) -> int | float | bytes | tuple[int, ...]:
        if isinstance(value, Subgraph):
            return self.numbers[value]
        if isinstance(value, np.dtype):
            return _type(value)
        return getattr(_ENUMS[key], value) if isinstance(value, str) else value


def _packed_nibbles(codes: np.ndarray) -> np.ndarray:
    """The low half of a byte comes first."""
    flat = np.ravel(codes).view(np.uint8)
    flat = np.append(flat, flat[:1]) if flat.size % 2 else flat
    return (flat[::2] & 15) | (flat[1::2] << 4)


def _by_block(scales: int, size: int) -> schema.QuantizationParametersT:
    details = _table(schema.BlockwiseQuantizationT, scales=scales, zeroPoints=-1, blockSize=size)
    kind = schema.QuantizationDetails.BlockwiseQuantization
    return _table(schema.QuantizationParametersT, detailsType=kind, details=details)


def _origin(x: Tensor) -> str:
    node = x.value and x.value.node
    return f"{scope_of(node.source)}/{node.op}".lstrip("/") if node else "tensor"


def _operator_code(code: str, version: int) -> schema.OperatorCodeT:
    number = getattr(schema.BuiltinOperator, code)
    # Older runtimes read the code from a single byte.
    short = min(number, schema.BuiltinOperator.PLACEHOLDER_FOR_GREATER_OP_CODES)
    return _table(
        schema.OperatorCodeT, builtinCode=number, deprecatedBuiltinCode=short, version=version
    )


def _tensor_maps(names: Sequence[str], places: Sequence[int]) -> list[schema.TensorMapT]:
    return [
        _table(schema.TensorMapT, name=n, tensorIndex=i) for n, i in zip(names, places, strict=True)
    ]
