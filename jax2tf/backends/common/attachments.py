"""Attachments, the named files that travel with an export, as a folder holds them.

They lie there under their own names. An index lists them, so that they are told from files that
the user has added.
"""

import json
from collections.abc import Mapping
from pathlib import Path

Attachments = Mapping[str, bytes]
INDEX = "attachments.json"
# Starts an attachment's key, where a format keeps it among its own metadata.
PREFIX = "jax2tf/"


def write(folder: Path, files: Attachments) -> None:
    if files:
        folder.mkdir(exist_ok=True)
        for name, data in {**files, INDEX: json.dumps({"jax2tf": list(files)}).encode()}.items():
            with (folder / name).open("xb") as file:
                file.write(data)


def read(folder: Path) -> dict[str, bytes]:
    return {name: (folder / name).read_bytes() for name in file_names(folder)[1:]}


def file_names(folder: Path) -> list[str]:
    """The index and the files that it lists, or nothing if there is no index of ours."""
    if not (folder / INDEX).is_file():
        return []
    try:
        names = json.loads((folder / INDEX).read_bytes())["jax2tf"]
        return [INDEX, *(name for name in names if Path(name).name == name)]
    except (ValueError, LookupError, TypeError):
        return []
