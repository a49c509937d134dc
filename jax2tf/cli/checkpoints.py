"""Reads checkpoint files into trees of NumPy arrays. Nothing here unpickles."""

import json
import re
import zipfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import msgpack
import numpy as np
import safetensors

from jax2tf.cli.failures import summary
from jax2tf.errors import InputError, Jax2TfError, MissingDependencyError

Note = Callable[[str], None]

_FORMATS = "Orbax, Flax msgpack, safetensors, npz and Equinox's .eqx"
_SUFFIXES = (".msgpack", ".safetensors", ".npz", ".eqx")
_ORBAX_MARKS = ("_METADATA", "manifest.ocdbt", "_sharding")
_NPY_MAGIC = b"\x93NUMPY"
# Flax's msgpack extension types.
_ARRAY, _COMPLEX, _SCALAR = 1, 2, 3


class UnnamedArrays(list[np.ndarray]):
    """Arrays stored one after another, as Equinox saves a model."""


def read_checkpoint(path: str | Path, note: Note) -> Any:
    """The tree as it was saved. The format is told from the content, not from the name."""
    path = Path(path).expanduser()
    if not path.exists():
        raise InputError(f"there is no file or folder {path}")
    try:
        return _read_folder(path, note) if path.is_dir() else _read_file(path)
    except Jax2TfError:
        raise
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied") from None
    except Exception as error:  # Each reader has its own ways to fail on a damaged file.
        raise InputError(
            f"cannot read {path}: it is truncated or damaged; copy or save it again "
            f"({summary(error).splitlines()[0]:.200})"
        ) from error


def _read_file(file: Path) -> Any:
    with file.open("rb") as stream:
        head = stream.read(1 << 16)
    if not head:
        raise InputError(f"{file} is empty; copy or save it again")
    if head.startswith(b"PK"):
        return _read_npz(file)
    if head.startswith(_NPY_MAGIC):
        return _read_array_sequence(file, 0)
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return _read_safetensors(file)
    if re.match(rb"\x80[\x02-\x05]", head):
        raise _pickled(file)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer; fetch the weights with 'git lfs pull'")
    # Equinox's manual puts one line of hyperparameters before the arrays.
    if line := re.match(rb"\{[^\n]*\n(?=" + _NPY_MAGIC + b")", head):
        return _read_array_sequence(file, line.end())
    if file.name.endswith(".index.json"):
        return _read_shards(file)
    if 0x80 <= head[0] <= 0x9F or 0xDC <= head[0] <= 0xDF or 0xC7 <= head[0] <= 0xC9:
        return _read_msgpack(file)
    raise InputError(f"{file} is damaged, or is in none of the formats that load: {_FORMATS}")


def _pickled(file: Path) -> InputError:
    return InputError(
        f"{file} holds pickled objects, which can run code and are never loaded; if you trust "
        "it, load it yourself and save the arrays with flax.serialization.to_bytes"
    )


def _known_dtype(array: np.ndarray, file: Path) -> np.ndarray:
    """NumPy's files keep only the width of a dtype from ml_dtypes; at two bytes it is bfloat16."""
    if array.dtype.kind != "V":
        return array
    if array.dtype.itemsize != 2 or array.dtype.names:
        raise InputError(f"{file} does not record the dtype of its arrays; save as safetensors")
    return array.view(ml_dtypes.bfloat16)


def _read_npy(stream: Any, file: Path) -> np.ndarray:
    try:
        return _known_dtype(np.lib.format.read_array(stream, allow_pickle=False), file)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise _pickled(file) from None
        raise


def _read_npz(file: Path) -> dict[str, np.ndarray]:
    arrays = {}
    with zipfile.ZipFile(file) as archive:
        if any(name.endswith(".pkl") for name in archive.namelist()):
            raise _pickled(file)
        for name in archive.namelist():
            if not name.endswith(".npy"):
                raise InputError(f"{file} is a zip archive, but not an npz file; unpack it first")
            with archive.open(name) as stream:
                arrays[name.removesuffix(".npy")] = _read_npy(stream, file)
    return arrays


def _read_array_sequence(file: Path, start: int) -> UnnamedArrays:
    arrays, size = UnnamedArrays(), file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < size:
            arrays.append(_read_npy(stream, file))
    return arrays


def _read_safetensors(file: Path) -> dict[str, np.ndarray]:
    with safetensors.safe_open(file, framework="numpy") as tensors:
        return {name: tensors.get_tensor(name) for name in tensors.keys()}  # noqa: SIM118


def _read_shards(index: Path) -> dict[str, Any]:
    arrays: dict[str, Any] = {}
    for name in sorted(set(json.loads(index.read_text())["weight_map"].values())):
        shard = index.with_name(name)
        if not shard.is_file():
            raise InputError(f"{index} lists {name}, which is missing")
        _merge(arrays, _read_file(shard))
    return arrays


def _merge(tree: dict[str, Any], other: dict[str, Any]) -> None:
    for key, value in other.items():
        if isinstance(tree.get(key), dict):
            _merge(tree[key], value)
        else:
            tree[key] = value


def _read_msgpack(file: Path) -> Any:
    return msgpack.unpackb(
        file.read_bytes(), ext_hook=_extension, object_hook=_join_chunks, strict_map_key=False
    )


def _extension(code: int, payload: bytes) -> Any:
    if code in (_ARRAY, _SCALAR):
        shape, name, data = msgpack.unpackb(payload)
        return np.frombuffer(data, getattr(ml_dtypes, name, name)).reshape(shape)
    if code == _COMPLEX:
        return complex(*msgpack.unpackb(payload))
    raise ValueError(f"msgpack extension {code} is not one of Flax's")


def _join_chunks(node: dict[Any, Any]) -> Any:
    """Flax cuts arrays above 1 GiB into flat pieces, and stores tuples as {"0": ..., "1": ...}."""
    if "__msgpack_chunked_array__" not in node:
        return node
    shape, chunks = (
        [node[field][str(i)] for i in range(len(node[field]))] for field in ("shape", "chunks")
    )
    return np.concatenate(chunks).reshape(shape)


def _is_orbax_tree(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ORBAX_MARKS)


def _read_folder(folder: Path, note: Note) -> Any:
    if _is_orbax_tree(folder):
        return _read_orbax(folder)
    entries = sorted(folder.iterdir())

    steps = [
        (match[1], float(match[2]), entry)
        for entry in entries
        if (match := re.fullmatch(r"([A-Za-z_-]*)(\d+(?:\.\d+)?)", entry.name))
    ]
    if len({prefix for prefix, _, _ in steps}) == 1 and "_CHECKPOINT_METADATA" not in {
        entry.name for entry in entries
    }:
        latest = max(steps)[2]
        note(f"using the latest step, {latest}")
        return read_checkpoint(latest, note)

    if items := [entry for entry in entries if _is_orbax_tree(entry)]:
        if len(items) == 1:
            return _read_orbax(items[0])
        return {item.name: _read_orbax(item) for item in items}

    files = [entry for entry in entries if entry.name.endswith(".index.json")] or [
        entry for entry in entries if entry.suffix in _SUFFIXES
    ]
    if len(files) == 1:
        note(f"using {files[0]}")
        return read_checkpoint(files[0], note)
    names = ", ".join(entry.name for entry in (files or entries)[:10]) or "nothing"
    raise InputError(
        f"{folder} is not one checkpoint: it holds {names}; "
        f"give --params a file or folder in one of these formats: {_FORMATS}"
    )


def _read_orbax(folder: Path) -> Any:
    try:
        import orbax.checkpoint as ocp
    except ImportError:
        raise MissingDependencyError(
            f"{folder} is an Orbax checkpoint; to read it, pip install orbax-checkpoint"
        ) from None
    import jax

    def as_numpy(leaf: Any) -> Any:
        # Orbax would otherwise look for the devices that the arrays were trained on.
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(folder.resolve()).item_metadata.tree
        return checkpointer.restore(folder.resolve(), restore_args=jax.tree.map(as_numpy, layout))
