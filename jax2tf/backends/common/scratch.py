"""Temporary folders. One that a killed process leaves is removed when the next is made."""

import contextlib
import re
import shutil
import socket
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from filelock import FileLock

# In seconds. Some shared file systems keep locks to one machine, so others are judged by age.
ABANDONED_AFTER = 24 * 3600
_LOCK, _HOST = ".lock", ".host"


@contextlib.contextmanager
def folder(parent: Path | None, name: str) -> Iterator[Path]:
    """Gives a new hidden folder in `parent`, or with None among the system's temporary files."""
    parent = parent or Path(tempfile.gettempdir())
    sweep(parent)
    made = Path(tempfile.mkdtemp(prefix=f".{name[:40]}.jax2tf-", dir=parent))
    try:
        with contextlib.ExitStack() as stack:
            with contextlib.suppress(OSError, NotImplementedError):  # No locks: judged by age too.
                stack.enter_context(FileLock(made / _LOCK, fallback_to_soft=False))
                (made / _HOST).write_text(socket.gethostname())
            yield made
    finally:
        shutil.rmtree(made, ignore_errors=True)


def sweep(parent: Path) -> None:
    """Removes the folders whose makers were killed."""
    with contextlib.suppress(OSError):
        for entry in list(parent.iterdir()):
            is_scratch = re.fullmatch(r"(?s)\..*\.jax2tf-[a-z0-9_]{8}", entry.name)
            if is_scratch and not entry.is_symlink() and is_abandoned(entry):
                shutil.rmtree(entry, ignore_errors=True)


def is_abandoned(made: Path) -> bool:
    """Whether the folder's process has ended, which the system shows by freeing its lock."""
    try:
        host = made / _HOST
        is_from_here = host.exists() and host.read_text() == socket.gethostname()
        if not is_from_here and time.time() - made.stat().st_mtime < ABANDONED_AFTER:
            return False
        if host.exists():
            with FileLock(made / _LOCK, blocking=False, fallback_to_soft=False):
                pass
    except (OSError, NotImplementedError):  # A lock that is held raises a TimeoutError.
        return False
    return True
