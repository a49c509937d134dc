"""Recognises the files that an export wrote, and reads their attachments.

A model's producer and description precede its graph, so its first bytes tell. ONNX is not imported.
"""

import base64
import io
import re
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import IO

from jax2tf.backends.common import attachments as in_folder
from jax2tf.errors import InputError

SUFFIX, PRODUCER = ".onnx", "jax2tf"
# In a folder: the weights of all signatures.
SHARED_WEIGHTS = "weights.data"
# A key of metadata_props. In JSON, by input, the output that may be bound to the same buffer.
IN_PLACE = "in_place"
# ModelProto's second field, which follows the two bytes of its IR version.
_PRODUCER_FIELD = b"\x12\x06" + PRODUCER.encode()
_METADATA_PROPS = 14


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def model_path(path: Path, signature: str) -> Path:
    """The file of one signature of the export at `path`."""
    return path if is_single_file(path) else path / f"{signature}{SUFFIX}"


def description(model: Path, weights: str) -> str:
    """Starts the description of a model whose weights are in another file."""
    return f"The weights of {model.name} are in {weights}."


def without_note(text: str) -> str:
    """A model's description, without that start."""
    return re.sub(r"\AThe weights of .* are in .*\.data\.(\n\n|\Z)", "", text)


def is_export(path: Path) -> bool:
    if path.is_dir():
        return any(_refers_to(file, SHARED_WEIGHTS) for file in path.iterdir())
    return _start_of(path)[2:].startswith(_PRODUCER_FIELD)


def sidecars(path: Path) -> list[str]:
    return [name for name in [f"{path.name}.data"] if _refers_to(path, name)]


def added_files(folder: Path, names: Sequence[str]) -> list[str]:
    own = {SHARED_WEIGHTS, *in_folder.file_names(folder)}
    return [x for x in names if x not in own and not _refers_to(folder / x, SHARED_WEIGHTS)]


def as_properties(files: in_folder.Attachments) -> dict[str, str]:
    """Attachments as a single file's metadata_props, which hold only text."""
    return {in_folder.PREFIX + name: base64.b64encode(x).decode() for name, x in files.items()}


def attachments(path: Path) -> dict[str, bytes]:
    if path.is_dir():
        return in_folder.read(path)
    try:
        with path.open("rb") as file:
            entries = [
                file.read(size) for number, size in _fields(file) if number == _METADATA_PROPS
            ]
        pairs = ([x.read(size) for _, size in _fields(x)] for x in map(io.BytesIO, entries))
        return {
            key.decode().removeprefix(in_folder.PREFIX): base64.b64decode(b"".join(value))
            for key, *value in pairs
            if key.startswith(in_folder.PREFIX.encode())
        }
    except (ValueError, IndexError):
        raise InputError(f"{path} is damaged or cut short; copy or export it again") from None


def _fields(file: IO[bytes]) -> Iterator[tuple[int, int]]:
    """Yields the number and size of each field of bytes, with the file at the field's start."""
    end, at = file.seek(0, 2), 0
    while at < end:
        file.seek(at)
        tag, value = _varint(file), _varint(file)
        size = value if tag & 7 else 0
        if (at := file.tell() + size) > end or tag & 7 not in (0, 2):
            raise ValueError(tag)
        if size:
            yield tag >> 3, size


def _varint(file: IO[bytes]) -> int:
    value = shift = 0
    while (byte := file.read(1)[0]) & 128:
        value, shift = value | (byte & 127) << shift, shift + 7
    return value | byte << shift


def _refers_to(model: Path, weights: str) -> bool:
    start = _start_of(model)
    return start[2:].startswith(_PRODUCER_FIELD) and description(model, weights).encode() in start


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1024)
