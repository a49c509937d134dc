"""Where an export goes: written beside its destination, and renamed into place when whole."""

import contextlib
import ctypes
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jax2tf.errors import ExportError, InputError

FORMATS = ("savedmodel", "serving", "tfjs", "tflite")
_SAVED_MODEL_PARTS = {
    "saved_model.pb",
    "fingerprint.pb",
    "variables",
    "assets",
    "assets.extra",
    "debug",
}
_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def _is_export(path: Path) -> bool:
    """Whether replacing `path` would lose nothing but an export."""
    if path.is_file():
        with path.open("rb") as file:
            return file.read(8)[4:] == b"TFL3"
    names = {entry.name for entry in path.iterdir()} - {".DS_Store"}
    if "saved_model.pb" in names:
        return names <= _SAVED_MODEL_PARTS
    shards = {name for name in names if name.startswith("group") and name.endswith(".bin")}
    return names - shards == {"model.json"}


def check_destination(path: Path, to: str, overwrite: bool) -> None:
    if to not in FORMATS:
        raise InputError(f"cannot export to {to!r}; choose one of {', '.join(FORMATS)}")
    # A Path keeps only one of the slashes in "gs://", and would be written as a local folder.
    if not path.is_absolute() and re.fullmatch(r"[a-z][a-z0-9+]+:", "".join(path.parts[:1])):
        raise InputError(
            f"cannot write to a {path.parts[0]}// address; export to a local path, then upload it"
        )
    path = path.resolve()
    if to != "tfjs" and re.search(r"\[.+\]", str(path)):
        raise InputError(
            f"TensorFlow reads the brackets in {path} as a pattern, and could not load a model "
            "from there; choose a path without them"
        )
    nearest = next(folder for folder in path.parents if folder.exists()) if path.parents else path
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is a file; choose another destination")
    if to == "serving" or not path.exists():
        return
    if path.is_dir() and not any(path.iterdir()) and to != "tflite":
        return
    if not _is_export(path):
        raise InputError(
            f"{path} exists and holds something other than an export, so it is left alone even "
            "with overwrite; choose another destination"
        )
    if not overwrite:
        raise InputError(f"{path} holds an export; replace it with --overwrite (overwrite=True)")


@contextlib.contextmanager
def workspace(path: Path, to: str) -> Iterator[Path]:
    """A hidden folder on the destination's file system, removed whatever happens."""
    parent = path if to == "serving" and path.is_dir() else path.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f".{path.name[:40]}.jax2tf-", dir=parent)
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error}; what was there is unchanged") from error


def put_in_place(staged: Path, path: Path, to: str, overwrite: bool) -> None:
    check_destination(path, to, overwrite)  # Again: an export can take minutes.
    for file in [staged, *staged.rglob("*")]:
        if file.is_file():
            with file.open("rb+") as handle:
                os.fsync(handle.fileno())
    if not path.exists() or (path.is_file() and staged.is_file()):
        os.replace(staged, path)
    elif not _swap(staged, path):
        # Beside the workspace and not in it, so that it survives a kill between the two renames.
        previous = staged.parent.with_name(staged.parent.name + ".previous")
        os.rename(path, previous)
        try:
            os.rename(staged, path)
        except BaseException:
            os.rename(previous, path)
            raise
        os.rename(previous, staged)


def _swap(a: Path, b: Path) -> bool:
    """Exchange two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _CURRENT_FOLDER
    return rename is not None and rename(here, bytes(a), here, bytes(b), _RENAME_EXCHANGE) == 0


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
