"""Reading the sections of a .litertlm file."""

import io
import struct
import zlib
from pathlib import Path

from jax2tf.backends.common.format import is_installed
from jax2tf.backends.common.language import CARD, SENTENCEPIECE, TOKENIZER_JSON
from jax2tf.errors import InputError, MissingDependencyError

AUTHOR = "jax2tf"
# The header ends within the first block.
_MAGIC, _BLOCK = b"LITERTLM", 16 * 1024


def is_export(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        start = file.read(_BLOCK)
    return start.startswith(_MAGIC) and AUTHOR.encode() in start


def attachments(path: Path) -> dict[str, bytes]:
    """Returns the card and the tokenizer."""
    names = {"GenericBinaryData": CARD, "SP_Tokenizer": SENTENCEPIECE}
    names["HF_Tokenizer_Zlib"] = TOKENIZER_JSON
    sections, found = _sections(path), {}
    with path.open("rb") as file:
        for kind in names.keys() & sections.keys() if is_export(path) else ():
            file.seek(sections[kind].start)
            found[names[kind]] = file.read(len(sections[kind]))
    try:
        if TOKENIZER_JSON in found:  # Its length comes first.
            found[TOKENIZER_JSON] = zlib.decompress(found[TOKENIZER_JSON][8:])
    except zlib.error:
        raise _damaged(path) from None
    return found


def copy_graph(path: Path, target: Path) -> Path:
    """Writes the .tflite file that is inside, and returns its path."""
    section = _sections(path)["TFLiteModel"]
    with path.open("rb") as source, target.open("wb") as copy:
        source.seek(section.start)
        for start in section[:: 2**24]:
            copy.write(source.read(min(2**24, section.stop - start)))
    return target


def _sections(path: Path) -> dict[str, range]:
    """Returns where each section lies, by its type."""
    if not is_installed("litert_lm_builder"):
        raise MissingDependencyError(f"to read {path.name}, pip install litert-lm-builder")
    from litert_lm_builder import litertlm_core, litertlm_peek

    try:
        table = litertlm_peek.read_litertlm_header(str(path), io.StringIO()).SectionMetadata()
        name = litertlm_core.any_section_data_type_to_string
        listed = map(table.Objects, range(table.ObjectsLength()))
        found = {name(x.DataType()): range(x.BeginOffset(), x.EndOffset()) for x in listed}
    except (ValueError, TypeError, AttributeError, OverflowError, MemoryError, struct.error):
        raise _damaged(path) from None
    if "TFLiteModel" not in found or max(x.stop for x in found.values()) > path.stat().st_size:
        raise _damaged(path)
    return found


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged or cut short; copy or export it again")
