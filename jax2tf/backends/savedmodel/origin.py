"""Which files of a SavedModel's folder an export wrote. TensorFlow need not be installed."""

import re
from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common import attachments

GRAPH = "saved_model.pb"
EXTRA = "assets.extra"
WARMUP_FILE = f"{EXTRA}/tf_serving_warmup_requests"
_PARTS = re.compile(
    r"saved_model\.pb|fingerprint\.pb|debug/saved_model_debug_info\.pb"
    r"|variables/variables\.(index|data-\d+-of-\d+)|(variables|assets|assets\.extra|debug)/"
)
_LENGTH = rb"[\x80-\xff]*[\x00-\x7f]"
# A record's header, then predict_log.request.model_spec, which in ours names no model.
_OUR_WARMUP = re.compile(rb"(?s).{12}" + _LENGTH.join([b"\x32", b"\x0a", b"\x0a", b"\x1a"]))


def is_export(path: Path) -> bool:
    """Whether the saved object has the attributes that we give it."""
    if not (path / GRAPH).is_file():
        return False
    graph = (path / GRAPH).read_bytes()
    return _encoded_field("regularization_losses") in graph and (
        _encoded_field("processing") in graph or b"__inference_<lambda>_" in graph
    )


def added_files(path: Path, names: Sequence[str]) -> list[str]:
    """Those of the files in an export's folder that someone else put there."""
    attached = {f"{EXTRA}/{name}" for name in attachments.file_names(path / EXTRA)}
    others = [name for name in names if not _PARTS.fullmatch(name) and name not in attached]
    graph = (path / GRAPH).read_bytes() if others else b""

    def is_ours(name: str) -> bool:
        if name == WARMUP_FILE and path.name.isdecimal():
            with (path / name).open("rb") as file:
                return bool(_OUR_WARMUP.match(file.read(64)))
        # An AssetFileDef holds a tensor's name, and then the file's.
        folder, _, asset = name.partition("/")
        return folder == "assets" and b":0" + _encoded_field(asset) in graph

    return [name for name in others if not is_ours(name)]


def _encoded_field(text: str) -> bytes:
    """The bytes of a protocol buffer's field 2 that holds `text`, of less than 16 kB."""
    size = len(encoded := text.encode(errors="replace"))
    return bytes([0x12, size] if size < 128 else [0x12, size & 127 | 128, size >> 7]) + encoded
