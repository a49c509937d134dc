"""Reading one checkpoint file into a tree of NumPy arrays. Nothing here unpickles."""

import json
import re
import zipfile
from collections.abc import Iterable
from pathlib import Path
from typing import IO

import jax
import ml_dtypes
import msgpack
import numpy as np
import safetensors
from numpy.typing import DTypeLike

from jax2tf.errors import InputError, MissingDependencyError
from jax2tf.frontend.trees import Tree, path_name

FORMATS = "Orbax, Flax msgpack, safetensors, npz and Equinox's .eqx"
_NPY_MAGIC = b"\x93NUMPY"
# The library's NumPy reader has no float8.
_SAFETENSORS_DTYPES: dict[str, DTypeLike] = {
    **{f"F{bits}": f"<f{bits // 8}" for bits in (16, 32, 64)},
    **{f"{kind}{n * 8}": f"<{kind.lower()}{n}" for kind in "IU" for n in (1, 2, 4, 8)},
    "BOOL": "?",
    "C64": "<c8",
    "BF16": ml_dtypes.bfloat16,
    "F8_E4M3": ml_dtypes.float8_e4m3fn,
    "F8_E5M2": ml_dtypes.float8_e5m2,
    "F8_E8M0": ml_dtypes.float8_e8m0fnu,
    "F8_E4M3FNUZ": ml_dtypes.float8_e4m3fnuz,
    "F8_E5M2FNUZ": ml_dtypes.float8_e5m2fnuz,
}


class UnnamedArrays(list[np.ndarray]):
    """Arrays stored one after another, as Equinox saves a model."""


class JsonError(InputError):
    """The file is JSON, but not an index of shards."""


def is_index(file: Path) -> bool:
    return file.name.lower().endswith(".index.json")


def read_file(file: Path) -> Tree:
    """Read a file in any of the `FORMATS`, which is told from its content and not its name."""
    with file.open("rb") as stream:
        head = stream.read(1 << 16)
    if not head:
        raise InputError(f"{file} is empty; copy or save it again")
    # First, since its leading bytes are a length, which can spell any other format's mark.
    if head[8:9] == b"{" and head[4:8] == bytes(4):
        return _read_safetensors(file)
    if head.startswith(b"PK"):
        return _read_npz(file)
    if head.startswith(_NPY_MAGIC):
        return _read_array_sequence(file, 0)
    if re.match(rb"\x80[\x02-\x05]", head):
        raise _pickle_error(file)
    if head.startswith(b"version https://git-lfs"):
        raise InputError(f"{file} is a Git LFS pointer; fetch the weights with 'git lfs pull'")
    # Equinox's manual puts one line of hyperparameters before the arrays.
    if line := re.match(rb"\{[^\n]*\n(?=" + _NPY_MAGIC + b")", head):
        return _read_array_sequence(file, line.end())
    if is_index(file):
        return _read_shards(file)
    if 0x80 <= head[0] <= 0x9F or 0xDC <= head[0] <= 0xDF or 0xC7 <= head[0] <= 0xC9:
        return _read_msgpack(file)
    if re.match(rb"(\xef\xbb\xbf)?\s*[{\[]", head):
        raise JsonError(f"{file} is JSON, and weights load only from {FORMATS}")
    raise InputError(f"{file} is damaged, or is in none of the formats that load: {FORMATS}")


def _pickle_error(file: Path) -> InputError:
    return InputError(
        f"{file} holds pickled objects, which can run code and are never loaded; if you trust "
        "it, load it yourself and save the arrays with flax.serialization.to_bytes"
    )


def _restore_dtype(array: np.ndarray, file: Path) -> np.ndarray:
    """Make the byte order native, and read two-byte voids as bfloat16, which NumPy saves so."""
    if array.dtype.kind != "V":
        return array.astype(array.dtype.newbyteorder("="), copy=False)
    if array.dtype.itemsize != 2 or array.dtype.names:
        raise InputError(f"{file} does not record the dtype of its arrays; save as safetensors")
    return np.asarray(array.view(ml_dtypes.bfloat16))


def _read_npy(stream: IO[bytes], file: Path) -> np.ndarray:
    try:
        return _restore_dtype(np.lib.format.read_array(stream, allow_pickle=False), file)
    except ValueError as error:
        if "allow_pickle" in str(error):
            raise _pickle_error(file) from None
        raise


def _read_npz(file: Path) -> dict[str, np.ndarray]:
    with zipfile.ZipFile(file) as archive:
        names = archive.namelist()
        if any(name.endswith(".pkl") for name in names):
            raise _pickle_error(file)
        if not all(name.endswith(".npy") for name in names):
            raise InputError(f"{file} is a zip archive, but not an npz file; unpack it first")
        return {name.removesuffix(".npy"): _read_npy(archive.open(name), file) for name in names}


def _read_array_sequence(file: Path, start: int) -> UnnamedArrays:
    arrays, size = UnnamedArrays(), file.stat().st_size
    with file.open("rb") as stream:
        stream.seek(start)
        while stream.tell() < size:
            arrays.append(_read_npy(stream, file))
    return arrays


def _read_safetensors(file: Path) -> dict[str, np.ndarray]:
    arrays = {}
    for name, tensor in sorted(safetensors.deserialize(file.read_bytes())):
        if (dtype := _SAFETENSORS_DTYPES.get(tensor["dtype"])) is None:
            raise InputError(f"{name} in {file} is {tensor['dtype']}; save it in a wider type")
        arrays[name] = np.frombuffer(tensor["data"], dtype).reshape(tensor["shape"])
    return arrays


def shards_of(index: Path) -> dict[str, Path]:
    """The file that holds each weight, according to an index."""
    text = index.read_bytes()
    try:
        shards = {name: Path(shard) for name, shard in json.loads(text)["weight_map"].items()}
    except (ValueError, LookupError, TypeError, AttributeError):
        raise InputError(
            f"{index} is damaged, or has no weight_map; copy or save it again"
        ) from None
    return {name: index.parent / shard.as_posix() for name, shard in shards.items()}


def _read_shards(index: Path) -> dict[str, Tree]:
    """Read each weight from the shard that the index names; others may hold stale copies."""
    shards, arrays = shards_of(index), {}
    for shard in dict.fromkeys(shards.values()):
        if not shard.is_file() or is_index(shard):
            raise InputError(f"{index} lists {shard.name}, which is missing")
        leaves = jax.tree.leaves_with_path(read_file(shard))
        held = {path_name(path): x for path, x in leaves}
        for name in (name for name, home in shards.items() if home == shard):
            if name not in held:
                raise InputError(
                    f"{index} says that {name} is in {shard.name}, which lacks it; copy or save "
                    "the checkpoint again"
                )
            arrays[name] = held[name]
    return {name: arrays[name] for name in shards}


def _read_msgpack(file: Path) -> Tree:
    try:
        from flax.serialization import msgpack_restore
    except ImportError:
        raise MissingDependencyError(f"{file} is Flax's; to read it, pip install flax") from None
    # Flax writes the integer keys of an NNX list, and does not read them.
    packed = msgpack.packb(
        msgpack.unpackb(file.read_bytes(), strict_map_key=False, object_pairs_hook=_with_str_keys)
    )
    return msgpack_restore(packed)


def _with_str_keys(pairs: Iterable[tuple[object, Tree]]) -> dict[str, Tree]:
    return {str(key): child for key, child in pairs}
