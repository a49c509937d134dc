"""Where an export goes: written beside its destination, and renamed into place when whole."""

import contextlib
import ctypes
import errno
import os
import re
import shutil
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path

from jax2tf.backends import FORMATS, Format, remote
from jax2tf.errors import ExportError, InputError

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2


def check_destination(path: Path, form: Format, overwrite: bool) -> None:
    with remote.reaching(path):
        _check(path if remote.is_remote(path) else _checked_parents(path), form, overwrite)


def _checked_parents(path: Path) -> Path:
    path = path.resolve()
    nearest = next(folder for folder in path.parents if folder.exists()) if path.parents else path
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is a file; choose another destination")
    return path


def _check(path: Path, form: Format, overwrite: bool) -> None:
    form.check_path(path)
    if form.versioned or not path.exists():
        return
    if path.is_dir() and not any(path.iterdir()) and not form.suffix:
        return
    if not any(each.is_export(path) for each in FORMATS.values()):
        raise InputError(
            f"{path} exists and holds something other than an export, so it is left alone even "
            "with overwrite; choose another destination"
        )
    if not overwrite:
        raise InputError(f"{path} holds an export; replace it with overwrite=True")


@contextlib.contextmanager
def workspace(path: Path, form: Format) -> Iterator[Path]:
    """A hidden folder on the destination's file system, removed whatever happens."""
    if remote.is_remote(path):
        parent = Path(tempfile.gettempdir())
    else:
        path = path.resolve()
        parent = path if form.versioned and path.is_dir() else path.parent
    try:
        parent.mkdir(parents=True, exist_ok=True)
        folder = tempfile.mkdtemp(prefix=f".{path.name[:40]}.jax2tf-", dir=parent)
        try:
            yield Path(folder)
        finally:
            shutil.rmtree(folder, ignore_errors=True)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error}; what was there is unchanged") from error


def put_in_place(staged: Path, path: Path, form: Format, overwrite: bool) -> Path:
    """Returns where the export now is, which for a versioned format is a folder under `path`."""
    check_destination(path, form, overwrite)  # Again: an export can take minutes.
    if remote.is_remote(path):
        with remote.reaching(path):
            path = path / str(_next_version(path)) if form.versioned else path
            remote.upload(staged, path, form.last_file)
        return path
    for part in [*staged.rglob("*"), staged]:
        _sync(part)
    if form.versioned:
        path = _add_version(staged, path)
    else:
        _replace(staged, path.resolve())
    with contextlib.suppress(OSError):  # The export is in place, which no error may deny.
        _sync(path.resolve().parent)
    return path


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def _replace(staged: Path, path: Path) -> None:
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


def _next_version(folder: Path) -> int:
    names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    return 1 + max((int(name) for name in names if re.fullmatch("[0-9]+", name)), default=0)


def _add_version(staged: Path, folder: Path) -> Path:
    folder.mkdir(parents=True, exist_ok=True)
    version = _next_version(folder)
    while True:
        destination = folder / str(version)
        try:
            # A rename cannot replace a folder with files in it, so of two exporters one wins.
            staged.rename(destination)
        except OSError as error:
            if error.errno not in (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR):
                raise ExportError(f"cannot add {destination}: {error.strerror}") from error
            version = max(version + 1, _next_version(folder))
        else:
            return destination


def _swap(a: Path, b: Path) -> bool:
    """Exchange two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _CURRENT_FOLDER
    return rename is not None and rename(here, bytes(a), here, bytes(b), _RENAME_EXCHANGE) == 0


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
