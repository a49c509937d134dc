"""Where an export goes: written beside its destination, and renamed into place when whole."""

import contextlib
import ctypes
import errno
import functools
import itertools
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from jax2tf.backends import FORMATS, Format
from jax2tf.backends.common import remote, scratch, upload
from jax2tf.errors import ExportError, InputError, listing

_CURRENT_FOLDER, _RENAME_EXCHANGE = -100, 2
_TAKEN = (errno.EEXIST, errno.ENOTEMPTY, errno.ENOTDIR, errno.EISDIR)


def check_destination(path: Path, form: Format, overwrite: bool) -> None:
    try:
        with remote.reaching(path):
            path = path if remote.is_remote(path) else _checked_parents(path)
            form.check_path(path)
            if not form.versioned:
                _check_contents(path, form, overwrite)
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error}; what was there is unchanged") from error


def _checked_parents(path: Path) -> Path:
    path = path.resolve()
    nearest = next(folder for folder in path.parents if folder.exists()) if path.parents else path
    if not nearest.is_dir():
        raise InputError(f"cannot write {path}: {nearest} is a file; choose another destination")
    return path


def _check_contents(path: Path, form: Format, overwrite: bool) -> None:
    """Raises unless all that `path` holds may be replaced."""
    if not path.exists() or (path.is_dir() and _is_vacant(path, form)):
        return
    held = next((each for each in FORMATS.values() if each.is_export(path)), None)
    if held is None:
        raise InputError(
            f"{path} exists and holds something other than an export of jax2tf's, so it is left "
            "alone even with overwrite; move it, or choose another destination"
        )
    names = remote.entries(path) if path.is_dir() else []
    names = [x for x in names if x.rpartition("/")[2] != ".DS_Store" and not upload.is_hidden(x)]
    if added := held.added_files(path, names):
        raise InputError(
            f"{path} holds something other than an export: {listing(added)}. So it is left alone "
            "even with overwrite; move that out, or choose another destination"
        )
    if not overwrite:
        raise InputError(f"{path} holds an export; replace it with overwrite=True")
    if remote.is_remote(path) and bool(held.last_file) != bool(form.last_file):
        raise InputError(
            f"{path} holds a {held.title}, and a store cannot swap a file and a folder; delete it, "
            "or choose another destination"
        )


def _is_vacant(folder: Path, form: Format) -> bool:
    if form.last_file is None:
        return False
    if not remote.is_remote(folder):
        return not any(folder.iterdir())
    names = {name for name in remote.entries(folder) if not upload.is_hidden(name)}
    return not names or names <= upload.half_written(folder, form.last_file)


@contextlib.contextmanager
def workspace(path: Path, form: Format) -> Iterator[Path]:
    """A hidden folder on the destination's file system, removed whatever happens."""
    try:
        parent = None
        if not remote.is_remote(path):
            path = path.resolve()
            parent = path.parent
            if form.versioned and path.is_dir():
                scratch.sweep(parent)  # Where the first version was written.
                parent = path
            parent.mkdir(parents=True, exist_ok=True)
        with scratch.folder(parent, path.name) as folder:
            yield folder
    except OSError as error:
        raise ExportError(f"cannot write {path}: {error}; what was there is unchanged") from error


def put_in_place(staged: Path, path: Path, form: Format, overwrite: bool) -> Path:
    """Returns where the export now is, which for a versioned format is a folder under `path`."""
    if remote.is_remote(path):
        check_destination(path, form, overwrite)  # Again: an export can take minutes.
        with remote.reaching(path):
            return _upload(staged, path, form, overwrite)
    for part in [*staged.rglob("*"), staged]:
        _sync(part)
    check_destination(path, form, overwrite)
    if form.versioned:
        path.mkdir(parents=True, exist_ok=True)
        path = next(version for version in _versions(path) if add(staged, version))
    elif not add(staged, path.resolve()):
        check_destination(path, form, overwrite)  # Another export may have come just now.
        replace(staged, path.resolve())
    with contextlib.suppress(OSError):  # The export is in place, which no error may deny.
        _sync(path.resolve().parent)
    return path


def _upload(staged: Path, path: Any, form: Format, overwrite: bool) -> Path:
    if form.last_file is None:
        if not add(staged, path):
            check_destination(path, form, overwrite)
            replace(staged, path)
        return path
    check = functools.partial(
        _check_contents, form=form, overwrite=overwrite and not form.versioned
    )
    goals = functools.partial(_versions, path) if form.versioned else lambda: iter([path])
    goal = upload.put_folder(staged, goals, check, form.last_file)
    upload.sweep(goal, form.last_file, is_version=form.versioned)
    return goal


def add(staged: Path, path: Any) -> bool:
    """Puts `staged` at `path` if that is free, in one step: of two that try, one gets False."""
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


def _sync(path: Path) -> None:
    if path.is_dir() and os.name != "posix":
        return
    descriptor = os.open(path, os.O_RDONLY if path.is_dir() else os.O_RDWR)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def replace(staged: Path, path: Any) -> None:
    """Puts `staged` in the place of what `path` holds. At an address, both are files."""
    if remote.is_remote(path):
        path.fs.put_file(str(staged), path.path)  # A single object appears at once.
    elif not path.exists() or (path.is_file() and staged.is_file()):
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


def _versions(folder: Path) -> Iterator[Path]:
    """The next version, and those after it."""
    with remote.reaching(folder):
        names = [entry.name for entry in folder.iterdir()] if folder.exists() else []
    latest = max((int(name) for name in names if re.fullmatch("[0-9]+", name)), default=0)
    return (folder / str(number) for number in itertools.count(latest + 1))


def _swap(a: Path, b: Path) -> bool:
    """Exchange two paths in one step, where the system can."""
    rename = getattr(ctypes.CDLL(None), "renameat2", None) if sys.platform == "linux" else None
    here = _CURRENT_FOLDER
    return rename is not None and rename(here, bytes(a), here, bytes(b), _RENAME_EXCHANGE) == 0


def size_on_disk(path: Path) -> int:
    return sum(file.stat().st_size for file in [path, *path.rglob("*")] if file.is_file())
