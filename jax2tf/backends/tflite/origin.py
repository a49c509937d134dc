"""Recognises the .tflite files that an export wrote, so that only those are overwritten."""

import struct
import zipfile
from pathlib import Path
from typing import IO

IDENTIFIER = b"TFL3"
# Places of fields in LiteRT's schema.fbs, and in its conversion_metadata.fbs.
_DESCRIPTION, _BUFFERS, _METADATA = 3, 4, 6
_FROM_SAVED_MODEL = 1


def is_export(path: Path) -> bool:
    """Whether an export wrote this file, and nothing has been added. LiteRT is not imported."""
    if not path.is_file():
        return False
    with path.open("rb") as file:
        # The metadata tools append labels and vocabularies as a zip archive.
        if file.read(8)[4:] != IDENTIFIER or zipfile.is_zipfile(file):
            return False
        try:
            return _is_ours(_FlatBufferFile(file))
        except (struct.error, LookupError, ValueError, OSError):
            return False


class _FlatBufferFile:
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

    def text(self, table: int, place: int) -> bytes:
        size = self.number(self.follow(self.field(table, place)))
        return self._file.read(min(size, 256))

    def tables(self, table: int, place: int) -> list[int]:
        start = self.follow(self.field(table, place))
        return [self.follow(start + 4 + 4 * i) for i in range(self.number(start))]


def _is_ours(read: _FlatBufferFile) -> bool:
    model = read.follow(0)
    if read.text(model, _DESCRIPTION) == b"jax2tf":
        return True
    # The first release left no mark: it gave a SavedModel to TensorFlow's converter, 2.22 or later.
    metadata = {read.text(entry, 0): entry for entry in read.tables(model, _METADATA)}
    place = read.number(read.field(metadata[b"CONVERSION_METADATA"], 1))
    data = read.follow(read.field(read.tables(model, _BUFFERS)[place], 0)) + 4
    environment = read.follow(read.field(read.follow(data), 0))
    version = tuple(map(int, read.text(environment, 0).split(b".")[:2]))
    return version >= (2, 22) and read.number(read.field(environment, 2)) == _FROM_SAVED_MODEL
