"""Recognises the .tflite files that an export wrote, and reads attachments, without LiteRT."""

import contextlib
import struct
import zipfile
from pathlib import Path
from typing import IO

from jax2tf.backends.common.attachments import PREFIX
from jax2tf.errors import InputError

IDENTIFIER = b"TFL3"
# Places of fields in LiteRT's schema.fbs, and in its conversion_metadata.fbs.
_DESCRIPTION, _BUFFERS, _METADATA = 3, 4, 6
_FROM_SAVED_MODEL = 1
_MALFORMED = (struct.error, LookupError, ValueError, OSError)
# What an export ends in. XNNPACK may read a little beyond the end of a tensor.
PADDING = bytes(16)
# The metadata that names the oldest runtime as the report does.
MIN_RUNTIME = "min_runtime"


def is_export(path: Path) -> bool:
    """Whether an export wrote this file, and nothing has been added."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        if file.read(8)[4:] != IDENTIFIER or _has_added_files(file):
            return False
        try:
            return _is_ours(FlatBufferFile(file))
        except _MALFORMED:
            return False


def _has_added_files(file: IO[bytes]) -> bool:
    """The metadata tools append labels and vocabularies as a zip archive."""
    if not zipfile.is_zipfile(file):
        return False
    file.seek(-len(PADDING), 2)
    if file.read() == PADDING:  # An attachment may be an archive too.
        return False
    with contextlib.suppress(zipfile.BadZipFile), zipfile.ZipFile(file) as archive:
        return archive.comment != archive_comment(len(archive.filelist))
    return True


def archive_comment(count: int) -> bytes:
    """Marks the archive of the label files that an export appended."""
    return f"jax2tf: {count}".encode()


def attachments(path: Path) -> dict[str, bytes]:
    return {x.removeprefix(PREFIX): y for x, y in metadata(path).items() if x.startswith(PREFIX)}


def metadata(path: Path) -> dict[str, bytes]:
    """The metadata buffers, by name. Raises if any of the file's buffers is cut short."""
    with path.open("rb") as file, contextlib.suppress(*_MALFORMED):
        read = FlatBufferFile(file)
        ends = [sum(_extent(read, buffer)) for buffer in read.tables(read.follow(0), _BUFFERS)]
        if max(ends) <= file.seek(0, 2):
            return {name: read.span(*_extent(read, at)) for name, at in _metadata(read).items()}
    raise InputError(f"{path} is damaged or cut short; copy or export it again")


class FlatBufferFile:
    """Follows a flatbuffer's offsets in a file, which may be too large or remote to read whole."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file = file

    def number(self, at: int, kind: str = "<I") -> int:
        self._file.seek(at)
        return int(struct.unpack(kind, self._file.read(struct.calcsize(kind)))[0])

    def follow(self, at: int) -> int:
        return at + self.number(at)

    def field(self, table: int, place: int) -> int:
        slots, slot = table - self.number(table, "<i"), 4 + 2 * place
        if slot >= self.number(slots, "<H") or not (offset := self.number(slots + slot, "<H")):
            raise LookupError(place)
        return table + offset

    def text(self, table: int, place: int, most: int = 256) -> bytes:
        size = self.number(self.follow(self.field(table, place)))
        return self._file.read(min(size, most))

    def span(self, at: int, size: int) -> bytes:
        self._file.seek(at)
        return self._file.read(size)

    def tables(self, table: int, place: int) -> list[int]:
        start = self.follow(self.field(table, place))
        return [self.follow(start + 4 + 4 * i) for i in range(self.number(start))]


def _metadata(read: FlatBufferFile) -> dict[str, int]:
    """The place of each metadata entry's buffer, by its name."""
    model = read.follow(0)
    try:
        entries = read.tables(model, _METADATA)
    except LookupError:
        return {}
    buffers = read.tables(model, _BUFFERS)
    return {read.text(x, 0).decode(): buffers[read.number(read.field(x, 1))] for x in entries}


def _extent(read: FlatBufferFile, buffer: int) -> tuple[int, int]:
    """The offset and the size of a buffer's data."""
    with contextlib.suppress(LookupError):
        vector = read.follow(read.field(buffer, 0))
        return vector + 4, read.number(vector)
    with contextlib.suppress(LookupError):  # Past 2 GB, the buffer has them as fields.
        return read.number(read.field(buffer, 1), "<Q"), read.number(read.field(buffer, 2), "<Q")
    return 0, 0


def _is_ours(read: FlatBufferFile) -> bool:
    model = read.follow(0)
    if read.text(model, _DESCRIPTION) == b"jax2tf":
        return True
    # The first release left no mark: it gave a SavedModel to TensorFlow's converter, 2.22 or later.
    data = read.follow(read.field(_metadata(read)["CONVERSION_METADATA"], 0)) + 4
    environment = read.follow(read.field(read.follow(data), 0))
    version = tuple(map(int, read.text(environment, 0).split(b".")[:2]))
    return version >= (2, 22) and read.number(read.field(environment, 2)) == _FROM_SAVED_MODEL
