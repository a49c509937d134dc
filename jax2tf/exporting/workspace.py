"""The staging folder of one export, in which its files are written, and trials of them."""

import gc
import itertools
from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common.destination import size_on_disk
from jax2tf.backends.common.interface import Backend, Samples, Written
from jax2tf.exporting import memory
from jax2tf.frontend.entry import Entry

_BYTES_WORTH_A_COLLECTION = 2**24


class Workspace:
    """Gives each export that is written a folder of its own, which also holds its sidecars."""

    def __init__(self, folder: Path, name: str) -> None:
        self._paths = (folder / str(number) / name for number in itertools.count())

    def new_path(self) -> Path:
        (path := next(self._paths)).parent.mkdir()
        return path

    def write(
        self, backend: Backend, entries: Sequence[Entry], samples: Samples
    ) -> tuple[Path, Written]:
        written = backend.write(entries, samples, path := self.new_path())
        if size_on_disk(path.parent) > _BYTES_WORTH_A_COLLECTION:
            gc.collect()  # A graph's nodes and values, and so its folded weights, form cycles.
            memory.release()
        return path, written
