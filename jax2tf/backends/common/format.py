"""What a format declares about itself. Nothing heavy is imported, so checks are quick."""

from __future__ import annotations

import importlib
import importlib.util
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jax2tf.errors import MissingDependencyError

if TYPE_CHECKING:
    from jax2tf.backends.common.interface import Backend, Settings

Option = Literal[
    "jit_compile",
    "trainable",
    "preprocess",
    "postprocess",
    "signatures",
    "state",
    "buckets",
    "save_options",
    "delegate",
]


@dataclass(frozen=True, kw_only=True)
class Format:
    # As `to` takes it, and as messages call it.
    name: str
    title: str
    # The class that does the work, as "module:name".
    backend: str
    options: frozenset[Option]
    quantizations: tuple[str, ...] = ()
    # For a format of one file, the end of its name.
    suffix: str | None = None
    # For a format of several files, the one by which a loader knows that all are there.
    last_file: str | None = None
    delegates: tuple[str, ...] = ()
    # Whether each export is a new numbered folder under the path.
    versioned: bool = False
    # Whether this file or folder holds a model of this format that an export wrote.
    is_export: Callable[[Path], bool]
    # Those of the names in such a folder that the export did not write.
    added_files: Callable[[Path, Sequence[str]], list[str]] = lambda path, names: list(names)
    # Raises for a path that only this format cannot use.
    check_path: Callable[[Path], None] = lambda path: None
    # What writing needs: modules of which one has to be installed, and the way to get one.
    needs: tuple[tuple[tuple[str, ...], str], ...]

    def missing(self) -> str | None:
        """None if the format can be written here, else what to install."""
        absent = (way for modules, way in self.needs if not any(map(is_installed, modules)))
        return next((f"an export to {self.name} needs {way}" for way in absent), None)

    def load(self, settings: Settings) -> Backend:
        module, name = self.backend.split(":")
        try:
            return getattr(importlib.import_module(module), name)(settings)
        except ModuleNotFoundError as error:
            raise MissingDependencyError(self.missing() or str(error)) from error


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
