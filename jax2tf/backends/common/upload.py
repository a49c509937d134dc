"""Putting a folder in an object store, which can neither rename nor lock one.

The files go to a hidden folder beside the goal. The export then claims the goal with one more
object, and copies them there only if a fresh listing shows no rival's claim. Of two that claim at
once, at least one sees the other.
"""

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
from typing import Any

from jax2tf.backends.common import remote, scratch
from jax2tf.errors import ExportError, InputError, summary

# The goal's name, the machine, the time, and the scratch folder that is locked there meanwhile.
_HIDDEN = re.compile(
    r"(?s)\.(?P<goal>.*)\.jax2tf-(?P<place>[0-9a-f]{8})-(?P<time>\d+)-(?P<token>[a-z0-9_]{8})"
    r"(?P<claim>\.claim)?"
)
_TOKEN = "upload"
# In seconds. A claim lasts only while the store copies its own objects.
_CLAIM_LASTS, _LONGEST_PAUSE = 3600, 0.5
_ATTEMPTS = 6


def is_hidden(name: str) -> bool:
    return bool(_HIDDEN.fullmatch(name.partition("/")[0]))


def put_folder(
    staged: Path, goals: Callable[[], Iterator[Any]], check: Callable[[Any], None], last: str
) -> Path:
    """Returns the first of `goals` that no other export is writing, once it holds the files.

    `check` raises if what a goal holds may not be replaced. The file `last` arrives last.
    """
    names = sorted(remote.entries(staged), key=lambda name: name == last)
    names = [name for name in names if not name.endswith("/")]
    with scratch.folder(None, _TOKEN) as token:
        hidden = _beside(next(goals()), token)
        store = hidden.fs
        with contextlib.ExitStack() as undo:
            undo.callback(_discard, hidden)
            for name in names:
                store.put_file(str(staged / name), (hidden / name).path)
            goal, claim = _claimed(goals, token)
            undo.callback(_discard, claim)
            check(goal)
            earlier = [name for name in remote.entries(goal) if not is_hidden(name)]
            store.pipe_file(claim.path, json.dumps([*earlier, *names]).encode())
            undo.pop_all()
        try:
            for name in sorted(earlier, key=lambda name: name != last):
                store.rm_file((goal / name).path)
            for name in names:
                store.cp_file((hidden / name).path, (goal / name).path)
        except Exception as error:
            raise ExportError(
                f"cannot finish {goal} ({summary(error)}); export again, or take the whole export "
                f"from {hidden}"
            ) from error
        _discard(hidden)
        _discard(claim)
    return goal


def half_written(goal: Any, last: str) -> set[str]:
    """The files at `goal` that an export left when it was killed while copying there."""
    if (goal / last).exists():
        return set()
    dead = (x for x, parts in _hidden_beside(goal) if _claims(parts, goal) and _is_dead(parts))
    return {name for claim in dead for name in json.loads(claim.read_bytes())}


def sweep(goal: Any, last: str, *, is_version: bool) -> None:
    """Removes what killed exports left beside `goal`, and the versions that they half wrote."""
    with contextlib.suppress(Exception):  # The export is in place, which no error may deny.
        for entry, parts in list(_hidden_beside(goal)):
            other = goal.parent / parts["goal"]
            is_earlier = is_version and other.name.isdecimal() and int(other.name) < int(goal.name)
            if (other.name == goal.name or is_earlier) and _is_dead(parts):
                for name in half_written(other, last) & set(remote.entries(other)):
                    other.fs.rm_file((other / name).path)
                _discard(entry)


def _beside(goal: Any, token: Path, suffix: str = "") -> Any:
    mark = f"{_place()}-{int(time.time())}-{token.name[-8:]}"
    return goal.parent / f".{goal.name}.jax2tf-{mark}{suffix}"


def _place() -> str:
    """Equal for processes that see the same temporary files."""
    found = Path(tempfile.gettempdir()).stat()
    place = socket.gethostname(), tempfile.gettempdir(), found.st_dev, found.st_ino
    return hashlib.sha256(repr(place).encode()).hexdigest()[:8]


def _hidden_beside(goal: Any) -> Iterator[tuple[Any, re.Match[str]]]:
    goal.fs.invalidate_cache()
    with contextlib.suppress(FileNotFoundError):
        for path in goal.fs.ls(goal.parent.path, detail=False):
            if parts := _HIDDEN.fullmatch(path.rstrip("/").rpartition("/")[2]):
                yield goal.parent / parts[0], parts


def _claims(parts: re.Match[str], goal: Any) -> bool:
    return bool(parts["claim"]) and parts["goal"] == goal.name


def _is_dead(parts: re.Match[str]) -> bool:
    if parts["place"] == _place():
        token = Path(tempfile.gettempdir(), f".{_TOKEN}.jax2tf-{parts['token']}")
        return not token.exists() or scratch.is_abandoned(token)
    age = time.time() - int(parts["time"])
    return age > (_CLAIM_LASTS if parts["claim"] else scratch.ABANDONED_AFTER)


def _claimed(goals: Callable[[], Iterator[Any]], token: Path) -> tuple[Any, Any]:
    """A goal and our claim on it. Rivals that meet both step back, and try again at random."""
    rivals: Sequence[Any] = ()
    for attempt in range(1, _ATTEMPTS + 1):
        for goal in itertools.islice(goals(), None if attempt == _ATTEMPTS else 1):
            claim = _beside(goal, token, ".claim")
            with contextlib.ExitStack() as undo:
                undo.callback(_discard, claim)
                claim.fs.pipe_file(claim.path, b"[]")
                others = (pair for pair in _hidden_beside(goal) if pair[0].name != claim.name)
                rivals = [x for x, parts in others if _claims(parts, goal) and not _is_dead(parts)]
                # A rival may have taken this version between our listing and our claim.
                if not rivals and (goal.name == next(goals()).name or not goal.exists()):
                    undo.pop_all()
                    return goal, claim
        time.sleep(random.SystemRandom().uniform(0, _LONGEST_PAUSE))
    raise InputError(
        f"another export is writing {goal}; choose another destination, or if none is running, "
        f"delete {rivals[0]}"
    )


def _discard(path: Any) -> None:
    """One by one, since fsspec's own `rm` reads a path as a pattern."""
    with contextlib.suppress(Exception):  # What stays goes with a later export.
        path.fs.invalidate_cache()
        found = path.fs.find(path.path, withdirs=True, detail=True)
        for name in sorted(found, reverse=True):
            if found[name]["type"] != "directory":
                path.fs.rm_file(name)
            elif path.fs.isdir(name):  # In most stores a folder goes with its last file.
                path.fs.rmdir(name)
