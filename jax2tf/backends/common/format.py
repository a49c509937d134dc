"""What a format declares about itself. Nothing heavy is imported, so checks are quick."""

from __future__ import annotations

import contextlib
import importlib.util
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Literal

from jax2tf.backends.common.attachments import Attachments
from jax2tf.backends.common.options import FormatOptions
from jax2tf.errors import MissingDependencyError

if TYPE_CHECKING:
    from jax2tf.backends.common.interface import Backend, Settings
    from jax2tf.backends.common.reader import Reader

# What a model may have that not every format can hold.
Capability = Literal["signatures", "state", "preprocess", "postprocess"]


@dataclass(frozen=True, kw_only=True)
class Format:
    """A format's name, its options, what it can hold, and the shape of its exports on disk."""

    # The value of `to`.
    name: str
    # The name in messages.
    title: str
    # Its `Backend` class, as "module:name", which is imported on first use.
    backend: str
    # Its `Reader` class, likewise.
    reader: str
    # If it can hold a language model: the function that loads one, as "module:name".
    runner: str | None = None
    only_language_models: bool = False
    # The modules that writing needs, each with the way to install it.
    needs: tuple[tuple[str, str], ...]
    options: type[FormatOptions] = FormatOptions
    capabilities: frozenset[Capability] = frozenset()
    # Whether state is always passed as inputs and outputs, without `explicit_state`.
    state_is_explicit: bool = False
    # The values of `quantize`.
    quantizations: tuple[str, ...] = ()

    # Whether this file or folder holds a model of this format that an export wrote.
    is_export: Callable[[Path], bool]
    # Reads what `Settings.attachments` stored with such a model, and none of its weights.
    attachments: Callable[[Path], Attachments] = lambda path: {}
    # Raises for a path that only this format cannot use.
    check_path: Callable[[Path], None] = lambda path: None

    # A format may be a file or a folder, or declare both: then a file holds only one signature.
    # For an export that is a file: its suffix, and the names of the files beside it to which it
    # refers, such as external weights.
    suffix: str | None = None
    sidecars: Callable[[Path], Sequence[str]] = lambda path: ()

    # For an export that is a folder: the file by which a loader knows that it is whole.
    last_file: str | None = None
    # Given such a folder and the names in it, those that the export did not write.
    added_files: Callable[[Path, Sequence[str]], list[str]] = lambda path, names: list(names)
    # Whether each export is a new numbered folder under the path.
    versioned: bool = False

    def is_file(self, path: Path) -> bool:
        """Whether an export at `path` is a file. For a format that has both, the suffix decides."""
        return self.last_file is None or path.suffix.lower() == self.suffix

    def missing(self) -> str | None:
        """Returns what to install to write this format, or None if all is there."""
        absent = (way for module, way in self.needs if not is_installed(module))
        return next((f"an export to {self.name} needs {way}" for way in absent), None)

    def load(self, settings: Settings, options: FormatOptions | None = None) -> Backend:
        with self._naming_what_is_missing():
            backend: type[Backend] = pkgutil.resolve_name(self.backend)
        return backend(settings, options or self.options())

    def read(self, path: Path) -> Reader:
        with self._naming_what_is_missing():
            reader: type[Reader] = pkgutil.resolve_name(self.reader)
        return reader(path)

    @contextlib.contextmanager
    def _naming_what_is_missing(self) -> Iterator[None]:
        try:
            yield
        except ModuleNotFoundError as error:
            raise MissingDependencyError(self.missing() or str(error)) from error


def is_installed(module: str) -> bool:
    return importlib.util.find_spec(module) is not None
