"""A graph model for TF.js: model.json and its shards of weights."""

import json
from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common import attachments
from jax2tf.backends.common.format import Format
from jax2tf.backends.tensorflow import NEEDS_TENSORFLOW


def _own_files(path: Path) -> set[str]:
    """Returns model.json and the shards that it lists, or nothing if jax2tf did not write it."""
    if not (path / "model.json").is_file():
        return set()
    try:
        model = json.loads((path / "model.json").read_bytes())
        shards = {name for group in model["weightsManifest"] for name in group["paths"]}
        return {"model.json", *shards} if model["convertedBy"] == "jax2tf" else set()
    except (ValueError, LookupError, TypeError, RecursionError):
        return set()


def _added_files(path: Path, names: Sequence[str]) -> list[str]:
    return sorted(set(names) - _own_files(path) - set(attachments.file_names(path)))


TFJS = Format(
    name="tfjs",
    title="TF.js model",
    backend=f"{__name__}.backend:Tfjs",
    reader=f"{__name__}.reader:TfjsReader",
    quantizations=("float16", "uint8"),
    last_file="model.json",
    is_export=lambda path: bool(_own_files(path)),
    attachments=attachments.read,
    added_files=_added_files,
    needs=(NEEDS_TENSORFLOW,),
)
