"""Reading the sections of a .litertlm file."""

import struct
import zlib
from pathlib import Path

from jax2tf.backends.common.format import is_installed
from jax2tf.backends.common.language import CARD, SENTENCEPIECE, TOKENIZER_JSON
from jax2tf.errors import InputError, MissingDependencyError

AUTHOR, OLDEST_ENGINE = "jax2tf", "LiteRT-LM 0.20"
# The header ends within the first block.
_MAGIC, _HEADER_START, _BLOCK = b"LITERTLM", 32, 16 * 1024


def is_export(path: Path) -> bool:
    return AUTHOR.encode() in _header(path)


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


def _header(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        start = file.read(_BLOCK)
    return start[_HEADER_START:] if start.startswith(_MAGIC) else b""


def _sections(path: Path) -> dict[str, range]:
    """Returns where each section lies, by its type."""
    if not is_installed("litert_lm_builder"):
        raise MissingDependencyError(f"to read {path.name}, pip install litert-lm-builder")
    from litert_lm_builder import litertlm_core
    from litert_lm_builder.litertlm_header_schema_py_generated import LiteRTLMMetaData

    try:
        table = LiteRTLMMetaData.GetRootAs(_header(path)).SectionMetadata()
        name = litertlm_core.any_section_data_type_to_string
        listed = map(table.Objects, range(table.ObjectsLength()))
        found = {name(x.DataType()): range(x.BeginOffset(), x.EndOffset()) for x in listed}
    except (ValueError, TypeError, AttributeError, struct.error):
        raise _damaged(path) from None
    if "TFLiteModel" not in found or max(x.stop for x in found.values()) > path.stat().st_size:
        raise _damaged(path)
    return found


def _damaged(path: Path) -> InputError:
    return InputError(f"{path} is damaged or cut short; copy or export it again")
