"""Putting a finished file or folder at a path, so that no reader meets half of it."""

import contextlib
import ctypes
import errno
import os
import shutil
import sys
import uuid
from collections.abc import Mapping, Sequence
from pathlib import Path

from jax2tf.backends.common import remote

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR)


def add(staged: Path, path: Path) -> bool:
    """Puts `staged` at `path` unless that is taken, and says whether it did. Of two, one wins."""
    try:
        if remote.is_remote(path):
            if path.exists():  # Spares an upload that would be refused.
                return False
            path.fs.put_file(str(staged), path.path, mode="create")
        elif staged.is_dir():
            if os.name != "posix" and path.is_dir():
                path.rmdir()
            os.rename(staged, path)  # This replaces an empty folder, and nothing else.
        else:
            _add_file(staged, path)
    except OSError as error:
        if isinstance(error, FileExistsError) or error.errno in _TAKEN:
            return False
        raise
    return True


def _add_file(staged: Path, path: Path) -> None:
    try:
        os.link(staged, path)
    except OSError:  # FAT and many network drives have no links.
        path.touch(exist_ok=False)
        os.replace(staged, path)


def replace(staged: Path, path: Path) -> None:
    """Puts `staged` in the place of what `path` holds. In an object store, both are files."""
    if remote.is_remote(path):
        path.fs.put_file(str(staged), path.path)  # A single object appears at once.
    elif not path.exists() or (path.is_file() and staged.is_file()):
        os.replace(staged, path)
    elif not _swap(staged, path):
        replace_all([path], {staged: path})


def replace_all(old: Sequence[Path], new: Mapping[Path, Path]) -> None:
    """Takes `old` away, then moves each key of `new` to its value, in order. Undone on failure.

    With the main file first in `old` and last in `new`, no model is ever beside another's weights.
    A process that is killed meanwhile leaves the old files under hidden names.
    """
    suffix = f".previous-{uuid.uuid4().hex[:8]}"
    hidden = {path: path.with_name(f".{path.name[:200]}{suffix}-{n}") for n, path in enumerate(old)}
    with contextlib.ExitStack() as undo:
        for path, aside in hidden.items():
            _move(path, aside)
            undo.callback(_move, aside, path)
        for staged, path in new.items():
            if not add(staged, path):
                raise FileExistsError(f"{path} is in the way; move it")
            undo.callback(_remove, path)
        undo.pop_all()
    with contextlib.suppress(OSError):  # The new files are in place, which no error may deny.
        for aside in hidden.values():
            _remove(aside)


def _move(source: Path, target: Path) -> None:
    if remote.is_remote(source) and remote.is_remote(target):
        source.fs.cp_file(source.path, target.path)
        _remove(source)
    else:
        os.rename(source, target)


def _remove(path: Path) -> None:
    if remote.is_remote(path):
        path.fs.rm_file(path.path)
    elif path.is_dir():
        shutil.rmtree(path)
    else:
        path.unlink()


def _swap(a: Path, b: Path) -> bool:
    """Exchanges two paths in one step, and says whether the system could."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _CURRENT_FOLDER
    return rename is not None and rename(here, bytes(a), here, bytes(b), _RENAME_EXCHANGE) == 0


def sync(path: Path) -> None:
    """Flushes a file, or a folder's list of names, to the disk."""
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)
