"""TFLite Metadata, as MediaPipe and Android Studio read it.

It is a flatbuffer of metadata_schema.fbs in a metadata buffer. The label files that it names are in
a zip archive at the end of the model.
"""

from __future__ import annotations

import contextlib
import io
import zipfile
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import flatbuffers

from jax2tf.backends.common.about import About
from jax2tf.backends.tflite.origin import FlatBufferFile, archive_comment

if TYPE_CHECKING:
    from jax2tf.backends.common.subgraph import EntryPoint, Tensor

NAME = "TFLITE_METADATA"
# Places of fields. Each table starts with a name and a description.
_NAME, _DESCRIPTION = 0, 1
_SUBGRAPHS, _MIN_PARSER_VERSION = 3, 7  # In ModelMetadata.
_INPUTS, _OUTPUTS = 2, 3  # In SubGraphMetadata.
_FILES = 6  # In TensorMetadata.
_TYPE = 2  # In AssociatedFile.
_AXIS_LABELS, _VALUE_LABELS = 2, 3

# By a field's place: a string, a byte, or a vector of tables.
_Table = Mapping[int, "str | int | Sequence[_Table]"]


def buffers(about: About, name: str, entry_points: Sequence[EntryPoint]) -> dict[str, bytes]:
    """The metadata buffer by its name, unless there is nothing to say."""
    if not about:
        return {}
    files = dict(zip(about.labels, about.label_files()))

    def given(name: str) -> _Table:
        return {_NAME: name, _DESCRIPTION: about.input_descriptions.get(name, "")}

    def returned(name: str, y: Tensor) -> _Table:
        kind = _VALUE_LABELS if y.dtype.kind in "iu" and not y.quantisation else _AXIS_LABELS
        return {_NAME: name, _FILES: [{_NAME: files[name], _TYPE: kind}] if name in files else []}

    subgraphs: list[_Table] = [
        {
            _NAME: subgraph.name,
            _INPUTS: list(map(given, input_names)),
            _OUTPUTS: list(map(returned, output_names, subgraph.outputs)),
        }
        for subgraph, input_names, output_names in entry_points
    ]
    model: _Table = {
        _NAME: name,
        _DESCRIPTION: about.description,
        _SUBGRAPHS: subgraphs,
        _MIN_PARSER_VERSION: "1.0.0",
    }
    builder = flatbuffers.Builder()
    builder.Finish(_pack(builder, model), file_identifier=b"M001")
    return {NAME: bytes(builder.Output())}


def _pack(builder: flatbuffers.Builder, table: _Table) -> int:
    offsets = {}
    for place, value in table.items():
        if value and isinstance(value, str):
            offsets[place] = builder.CreateString(value, errors="replace")
        elif value and not isinstance(value, str | int):
            items = [_pack(builder, item) for item in value]
            builder.StartVector(4, len(items), 4)
            for item in reversed(items):
                builder.PrependUOffsetTRelative(item)
            offsets[place] = builder.EndVector()
    builder.StartObject(1 + max(table))
    for place, value in table.items():
        if isinstance(value, int):
            builder.PrependInt8Slot(place, value, 0)
        elif place in offsets:
            builder.PrependUOffsetTRelativeSlot(place, offsets[place], 0)
    return int(builder.EndObject())


def append_labels(about: About, path: Path) -> None:
    """They are not compressed, since readers use them where they lie."""
    if files := about.label_files():
        with path.open("r+b") as file:
            file.seek(0, io.SEEK_END)
            with zipfile.ZipFile(file, "w") as archive:
                archive.comment = archive_comment(len(files))
                for name, data in files.items():
                    archive.writestr(zipfile.ZipInfo(name), data)


def read(data: bytes, path: Path, subgraphs: Mapping[int, tuple[list[str], list[str]]]) -> About:
    """Reads any tool's metadata. `subgraphs` has, by number, the names of inputs and outputs."""
    file = FlatBufferFile(io.BytesIO(data))

    def text(table: int, place: int) -> str:
        with contextlib.suppress(LookupError):
            return file.text(table, place, len(data)).decode(errors="replace")
        return ""

    def tables(table: int, place: int) -> list[int]:
        with contextlib.suppress(LookupError):
            return file.tables(table, place)
        return []

    def has_labels(table: int) -> bool:
        with contextlib.suppress(LookupError):
            return file.number(file.field(table, _TYPE), "b") in (_AXIS_LABELS, _VALUE_LABELS)
        return False

    meanings, labels = dict[str, str](), {}
    for number, subgraph in enumerate(tables(model := file.follow(0), _SUBGRAPHS)):
        inputs, outputs = subgraphs.get(number, ([], []))
        meanings |= {n: text(x, _DESCRIPTION) for n, x in zip(inputs, tables(subgraph, _INPUTS))}
        for name, output in zip(outputs, tables(subgraph, _OUTPUTS)):
            if listed := next(filter(has_labels, tables(output, _FILES)), None):
                # Tools that rewrite a model drop the archive.
                with (
                    contextlib.suppress(zipfile.BadZipFile, KeyError),
                    zipfile.ZipFile(path) as end,
                ):
                    lines = end.read(text(listed, _NAME)).splitlines()
                    labels[name] = [line.decode(errors="replace") for line in lines]
    return About(text(model, _DESCRIPTION), {n: x for n, x in meanings.items() if x}, labels)
