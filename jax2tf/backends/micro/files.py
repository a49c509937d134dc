"""The files in an export's folder, and telling them from the user's own."""

from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common import attachments

MODEL, HEADER = "model.tflite", "model.h"
RESOLVER, RUNNER, SELF_TEST = "op_resolver.h", "runner.h", "self_test.h"
# The first line of each header.
MARK = "// Written by jax2tf. The next export replaces this file.\n"


def _is_marked(file: Path) -> bool:
    if not file.is_file():
        return False
    with file.open("rb") as text:  # Version control may have changed the line ends.
        return MARK.strip().encode() in text.read(2 * len(MARK))


def is_export(path: Path) -> bool:
    return _is_marked(path / HEADER)


def added_files(path: Path, names: Sequence[str]) -> list[str]:
    headers = (name for name in (HEADER, RESOLVER, RUNNER, SELF_TEST) if _is_marked(path / name))
    return sorted(set(names) - {MODEL, *headers, *attachments.file_names(path)})
