"""Recognises the files that an export wrote, so that only those are overwritten.

A model's producer and description precede its graph, so its first bytes tell. ONNX is not imported.
"""

from collections.abc import Sequence
from pathlib import Path

SUFFIX, PRODUCER = ".onnx", "jax2tf"
# In a folder: the weights of all signatures.
SHARED_WEIGHTS = "weights.data"
# ModelProto's second field, which follows the two bytes of its IR version.
_PRODUCER_FIELD = b"\x12\x06" + PRODUCER.encode()


def is_single_file(path: Path) -> bool:
    return path.suffix.lower() == SUFFIX


def model_path(path: Path, signature: str) -> Path:
    """The file of one signature of the export at `path`."""
    return path if is_single_file(path) else path / f"{signature}{SUFFIX}"


def description(model: Path, weights: str) -> str:
    """The description of a model whose weights are in another file."""
    return f"The weights of {model.name} are in {weights}."


def is_export(path: Path) -> bool:
    if path.is_dir():
        return any(_refers_to(file, SHARED_WEIGHTS) for file in path.iterdir())
    return _start_of(path)[2:].startswith(_PRODUCER_FIELD)


def sidecars(path: Path) -> list[str]:
    return [name for name in [f"{path.name}.data"] if _refers_to(path, name)]


def added_files(folder: Path, names: Sequence[str]) -> list[str]:
    return [x for x in names if x != SHARED_WEIGHTS and not _refers_to(folder / x, SHARED_WEIGHTS)]


def _refers_to(model: Path, weights: str) -> bool:
    start = _start_of(model)
    return start[2:].startswith(_PRODUCER_FIELD) and description(model, weights).encode() in start


def _start_of(path: Path) -> bytes:
    if not path.is_file():
        return b""
    with path.open("rb") as file:
        return file.read(1024)
