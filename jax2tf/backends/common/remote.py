"""Addresses such as gs://bucket/model, through fsspec. No character in one is a pattern."""

from __future__ import annotations

import contextlib
import os
import re
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import TYPE_CHECKING, TypeGuard, cast

from jax2tf.errors import ExportError, InputError, Jax2TfError, MissingDependencyError, summary

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

    class Address(Path):
        """The static type of a `UPath`: it passes for a `Path`, and has its store and its key."""

        fs: AbstractFileSystem
        path: str


_PACKAGES = {"gs": "gcsfs", "gcs": "gcsfs", "s3": "s3fs"}
_DOWNLOADS_AT_ONCE = 8


def location(path: str | os.PathLike[str]) -> Path:
    """Returns a `Path`, or for an address a `UPath`, which has the methods that a store can."""
    address = re.match(r"([a-z][a-z0-9+]+)://", str(path))
    if not address or address[1] == "file":
        local = Path(str(path).removeprefix("file://") if address else path).expanduser()
        if not local.is_absolute() and re.fullmatch(r"[a-z][a-z0-9+]+:", "".join(local.parts[:1])):
            raise InputError(
                f"a Path drops a slash of {local.parts[0]}//; give the address as a string"
            )
        return local
    import fsspec
    from upath import UPath

    try:
        fsspec.get_filesystem_class(scheme := address[1])
    except ImportError as error:
        way_out = f"pip install {_PACKAGES[scheme]}" if scheme in _PACKAGES else str(error)
        raise MissingDependencyError(f"to reach {scheme}:// addresses, {way_out}") from None
    except ValueError:
        raise InputError(
            f"fsspec knows no {scheme}:// addresses; export to a local path, then upload it"
        ) from None
    # A UPath may carry an endpoint and credentials.
    return cast(Path, path if isinstance(path, UPath) else UPath(str(path)))


def is_remote(path: Path) -> TypeGuard[Address]:
    return not isinstance(path, Path)


@contextlib.contextmanager
def reaching(path: Path) -> Iterator[None]:
    """Forgets the store's cached listings, which miss other jobs' work, and words its errors."""
    try:
        if is_remote(path):
            path.fs.invalidate_cache()
        yield
    except Exception as error:
        if isinstance(error, Jax2TfError) or not is_remote(path):
            raise
        raise ExportError(
            f"cannot reach {path}; check the address and your credentials ({summary(error)})"
        ) from error


def entries(folder: Path) -> list[str]:
    """Returns the relative names of all that lies under a folder. Local folders' end in /."""
    if is_remote(folder):
        start = folder.path.rstrip("/") + "/"
        found = (x.removeprefix(start) for x in folder.fs.find(folder.path) if x.startswith(start))
        return [name for name in found if name and not name.endswith("/")]
    return [
        Path(parent, name).relative_to(folder).as_posix()
        + "/" * (name in folders and not Path(parent, name).is_symlink())
        for parent, folders, files in os.walk(folder, onerror=_raise)
        for name in sorted(folders + files)
    ]


def _raise(error: OSError) -> None:
    raise error


def download(path: Address, copy: Path) -> None:
    """Copies a file or folder from a store. fsspec's own `get` would read the path as a pattern."""

    def fetch(name: str) -> None:
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        path.fs.get_file((path / name).path if name else path.path, str(copy / name))

    names = entries(path) if path.is_dir() else [""]
    with ThreadPoolExecutor(_DOWNLOADS_AT_ONCE) as pool:
        list(pool.map(fetch, (name for name in names if ".." not in name.split("/"))))
