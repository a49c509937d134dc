"""Putting a folder in an object store, which can neither rename nor lock one.

The files go to a hidden folder beside the target. The export then claims the target with one more
object, and copies them there only if a fresh listing shows no rival's claim. Of two that claim at
once, at least one sees the other.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import json
import random
import re
import socket
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from jax2tf.backends.common import remote, scratch
from jax2tf.errors import ExportError, InputError, summary

if TYPE_CHECKING:
    from jax2tf.backends.common.remote import Address

# The target's name, the machine, the time, and the scratch folder that is locked there meanwhile.
_HIDDEN = re.compile(
    r"(?s)\.(?P<target>.*)\.jax2tf-(?P<machine>[0-9a-f]{8})-(?P<time>\d+)-(?P<token>[a-z0-9_]{8})"
    r"(?P<claim>\.claim)?"
)
_TOKEN = "upload"
# In seconds. A claim lasts only while the store copies its own objects.
_CLAIM_LASTS, _LONGEST_PAUSE = 3600, 0.5
_ATTEMPTS = 6


def is_hidden(name: str) -> bool:
    """Whether a name is that of an upload's hidden folder or claim, or lies under one."""
    return bool(_HIDDEN.fullmatch(name.partition("/")[0]))


def put_folder(
    staged: Path,
    targets: Callable[[], Iterator[Address]],
    check: Callable[[Address], None],
    last: str,
) -> Address:
    """Uploads a folder to the first of `targets` that no other export is writing; returns that.

    `check` raises if what a target holds may not be replaced. The file `last` arrives last.
    """
    names = sorted(remote.entries(staged), key=lambda name: name == last)
    names = [name for name in names if not name.endswith("/")]
    with scratch.folder(None, _TOKEN) as token:
        hidden = _beside(next(targets()), token)
        store = hidden.fs
        with contextlib.ExitStack() as undo:
            undo.callback(_discard, hidden)
            for name in names:
                store.put_file(str(staged / name), (hidden / name).path)
            target, claim = _claimed(targets, token)
            undo.callback(_discard, claim)
            check(target)
            earlier = [name for name in remote.entries(target) if not is_hidden(name)]
            store.pipe_file(claim.path, json.dumps([*earlier, *names]).encode())
            undo.pop_all()
        try:
            for name in sorted(earlier, key=lambda name: name != last):
                store.rm_file((target / name).path)
            for name in names:
                store.cp_file((hidden / name).path, (target / name).path)
        except Exception as error:
            raise ExportError(
                f"cannot finish {target} ({summary(error)}); export again, or take the whole "
                f"export from {hidden}"
            ) from error
        _discard(hidden)
        _discard(claim)
    return target


def half_written(target: Address, last: str) -> set[str]:
    """Returns the files at `target` that an export left when it was killed while copying there."""
    if (target / last).exists():
        return set()
    dead = (x for x, parts in _hidden_beside(target) if _claims(parts, target) and _is_dead(parts))
    return {name for claim in dead for name in json.loads(claim.read_bytes())}


def sweep(target: Address, last: str, *, is_version: bool) -> None:
    """Removes what killed exports left beside `target`, and the versions that they half wrote."""
    with contextlib.suppress(Exception):  # The export is in place, which no error may deny.
        for entry, parts in list(_hidden_beside(target)):
            other = target.parent / parts["target"]
            is_earlier = (
                is_version and other.name.isdecimal() and int(other.name) < int(target.name)
            )
            if (other.name == target.name or is_earlier) and _is_dead(parts):
                for name in half_written(other, last) & set(remote.entries(other)):
                    other.fs.rm_file((other / name).path)
                _discard(entry)


def _beside(target: Address, token: Path, suffix: str = "") -> Address:
    mark = f"{_machine_id()}-{int(time.time())}-{token.name[-8:]}"
    return target.parent / f".{target.name}.jax2tf-{mark}{suffix}"


def _machine_id() -> str:
    """Returns an id that is equal for processes which see the same temporary files."""
    found = Path(tempfile.gettempdir()).stat()
    place = socket.gethostname(), tempfile.gettempdir(), found.st_dev, found.st_ino
    return hashlib.sha256(repr(place).encode()).hexdigest()[:8]


def _hidden_beside(target: Address) -> Iterator[tuple[Address, re.Match[str]]]:
    target.fs.invalidate_cache()
    with contextlib.suppress(FileNotFoundError):
        for path in target.fs.ls(target.parent.path, detail=False):
            if parts := _HIDDEN.fullmatch(path.rstrip("/").rpartition("/")[2]):
                yield target.parent / parts[0], parts


def _claims(parts: re.Match[str], target: Address) -> bool:
    return bool(parts["claim"]) and parts["target"] == target.name


def _is_dead(parts: re.Match[str]) -> bool:
    if parts["machine"] == _machine_id():
        token = Path(tempfile.gettempdir(), f".{_TOKEN}.jax2tf-{parts['token']}")
        return not token.exists() or scratch.is_abandoned(token)
    age = time.time() - int(parts["time"])
    return age > (_CLAIM_LASTS if parts["claim"] else scratch.ABANDONED_AFTER)


def _claimed(targets: Callable[[], Iterator[Address]], token: Path) -> tuple[Address, Address]:
    """Claims a target, and returns both. Rivals that meet step back, and retry at random."""
    rivals: Sequence[Address] = ()
    for attempt in range(1, _ATTEMPTS + 1):
        for target in itertools.islice(targets(), None if attempt == _ATTEMPTS else 1):
            claim = _beside(target, token, ".claim")
            with contextlib.ExitStack() as undo:
                undo.callback(_discard, claim)
                claim.fs.pipe_file(claim.path, b"[]")
                others = (pair for pair in _hidden_beside(target) if pair[0].name != claim.name)
                rivals = [
                    x for x, parts in others if _claims(parts, target) and not _is_dead(parts)
                ]
                # A rival may have taken this version between our listing and our claim.
                if not rivals and (target.name == next(targets()).name or not target.exists()):
                    undo.pop_all()
                    return target, claim
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE))
    raise InputError(
        f"another export is writing {target}; choose another destination, or if none is running, "
        f"delete {rivals[0]}"
    )


def _discard(path: Address) -> None:
    """Deletes a file or folder. fsspec's own `rm` would read the path as a pattern."""
    with contextlib.suppress(Exception):  # What stays goes with a later export.
        path.fs.invalidate_cache()
        found = path.fs.find(path.path, withdirs=True, detail=True)
        for name in sorted(found, reverse=True):
            if found[name]["type"] != "directory":
                path.fs.rm_file(name)
            elif path.fs.isdir(name):  # In most stores a folder goes with its last file.
                path.fs.rmdir(name)
