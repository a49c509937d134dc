"""Test cases that are stored with an export: a few calls, with JAX's answers.

Their file is a zip archive. `cases.json` in it lists the calls, and each array is a member with its
elements in row-major order, little-endian. An array of strings is in the JSON, as base64.
"""

import base64
import hashlib
import json
import zipfile
import zlib
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Literal, NamedTuple, NotRequired, TypedDict

import numpy as np

from jax2tf import dtypes
from jax2tf.backends.common.protocol import Arrays
from jax2tf.backends.common.timeouts import TimeLimit
from jax2tf.errors import InputError, summary

VERSION = 1
NAME, _INDEX = "cases.zip", "cases.json"
_NARROW = {x.name: x for x in dtypes.HALVES | dtypes.FLOAT8 | dtypes.TINY_INTEGERS}


class Expected(NamedTuple):
    """JAX's value of an output, and how far the export's may be from it.

    The error of "element" is the largest `|got - value| / (|value| + unit)`. That of "rms" is the
    root mean square difference over `unit`, or for integers the share that differ. "logits" is as
    "rms", without what is common to a row.
    """

    values: np.ndarray
    measure: Literal["element", "rms", "logits"]
    limit: float
    unit: float


class Call(NamedTuple):
    """One call of a signature. Values are real ones, also where the file takes quantised ones."""

    signature: str
    inputs: Arrays
    # For explicit state: by input, the output of the call before that goes there.
    carried: dict[str, str]
    # An output that JAX itself does not settle, as at a tie, is left out.
    expected: dict[str, Expected]


class StoredCases(NamedTuple):
    # In the order in which they have to run.
    calls: Sequence[Call]
    # The SHA-256 of each of the export's files, by its name; "" for an export that is a file.
    digests: Mapping[str, str]
    time_limit: TimeLimit


class _Array(TypedDict):
    dtype: str
    shape: list[int]
    member: NotRequired[str]
    strings: NotRequired[list[str]]


def path_for(export: Path, *, is_file: bool) -> Path:
    """Where an export's test cases lie: beside a file, or in a folder."""
    if not is_file:
        return export / NAME
    beside = export.with_name(f"{export.name}.{NAME}")
    # An export to a link goes where the link leads.
    is_link = isinstance(export, Path) and export.is_symlink() and not beside.exists()
    return path_for(export.resolve(), is_file=True) if is_link else beside


def is_ours(path: Path) -> bool:
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return zipfile.is_zipfile(file) and _INDEX in zipfile.ZipFile(file).namelist()


def digests(export: Path, names: Iterable[str]) -> dict[str, str]:
    """Of those of the named files that exist. They are in a folder, or beside a file."""
    found = {}
    for name in names:
        path = (export if export.is_dir() else export.parent) / name if name else export
        if path.is_file():
            with path.open("rb") as file:
                found[name] = hashlib.file_digest(file, "sha256").hexdigest()
    return found


def write(cases: StoredCases, path: Path) -> None:
    with zipfile.ZipFile(path, "x", zipfile.ZIP_DEFLATED, compresslevel=1) as archive:

        def stored(x: np.ndarray) -> _Array:
            if x.dtype == object:
                strings = [base64.b64encode(text).decode() for text in x.flat]
                return {"dtype": "string", "shape": list(x.shape), "strings": strings}
            archive.writestr(member := f"{len(archive.filelist)}.bin", x.tobytes())
            return {"dtype": x.dtype.name, "shape": list(x.shape), "member": member}

        calls = [
            {
                "signature": call.signature,
                "inputs": {name: stored(x) for name, x in call.inputs.items()},
                "carried": call.carried,
                "expected": {
                    name: y._asdict() | {"values": stored(y.values)}
                    for name, y in call.expected.items()
                },
            }
            for call in cases.calls
        ]
        index = {"version": VERSION, **cases._asdict(), "calls": calls}
        archive.writestr(_INDEX, json.dumps(index, indent=1))


def read(path: Path) -> StoredCases:
    try:
        with path.open("rb") as file, zipfile.ZipFile(file) as archive:
            index = json.loads(archive.read(_INDEX))
            if (version := index["version"]) == VERSION:
                calls = [
                    Call(
                        call["signature"],
                        {name: _array(archive, x) for name, x in call["inputs"].items()},
                        dict(call["carried"]),
                        {
                            name: Expected(**y | {"values": _array(archive, y["values"])})
                            for name, y in call["expected"].items()
                        },
                    )
                    for call in index["calls"]
                ]
                return StoredCases(calls, dict(index["digests"]), TimeLimit(*index["time_limit"]))
    except (zipfile.BadZipFile, zlib.error, OSError, ValueError, LookupError, TypeError) as error:
        raise InputError(
            f"{path} is damaged, or holds no test cases ({summary(error)}); give the file that an "
            "export with test_cases=True wrote"
        ) from None
    raise InputError(f"{path} holds test cases of version {version}; upgrade jax2tf to read them")


def _array(archive: zipfile.ZipFile, spec: _Array) -> np.ndarray:
    if spec["dtype"] == "string":
        return np.array([*map(base64.b64decode, spec["strings"])], object).reshape(spec["shape"])
    dtype = _NARROW.get(spec["dtype"], spec["dtype"])
    return np.frombuffer(archive.read(spec["member"]), dtype).reshape(spec["shape"])
