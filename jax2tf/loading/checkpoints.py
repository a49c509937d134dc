"""Where a checkpoint is, and which of a folder's contents are meant."""

import contextlib
import dataclasses
import json
import os
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jax2tf.backends.common import remote, scratch
from jax2tf.errors import InputError, Jax2TfError, MissingDependencyError, listing, summary
from jax2tf.frontend.trees import Tree
from jax2tf.loading import files
from jax2tf.loading.steps import (
    STEP_MARK,
    Step,
    is_temporary,
    is_unfinished,
    recorded_quality,
    step_of,
)

Note = Callable[[str], None]

SUFFIXES = (".msgpack", ".safetensors", ".npz", ".eqx")
_ORBAX_MARKS = ("_METADATA", "manifest.ocdbt", "_sharding")


@dataclasses.dataclass(frozen=True)
class Checkpoint:
    """Saved weights, and how to read them. A plain path will do where the defaults suit.

    Attributes:
      path: An Orbax, Flax msgpack, safetensors, npz or Equinox file or folder, or its address.
      key: The part of it to use, such as "ema_params".
      ignore_extra: Accept weights that the model lacks.
      ignore_missing: Let variables that the checkpoint lacks keep the model's own values.
    """

    path: str | os.PathLike[str]
    _: dataclasses.KW_ONLY
    key: str = ""
    ignore_extra: bool = False
    ignore_missing: bool = False


def located(path: str | os.PathLike[str]) -> Path:
    found = remote.location(path)
    with remote.reaching(found):
        if not (str(path) and found.exists()):
            raise InputError(f"there is no file or folder {str(path)!r}")
    return found


def read_checkpoint(path: str | os.PathLike[str], note: Note) -> Tree:
    """The tree as it was saved. From an address, only what is chosen is downloaded."""
    found = located(path)
    with _reading(found), remote.reaching(found):
        return _read_folder(found, note) if found.is_dir() else _read(found, files.read_file)


@contextlib.contextmanager
def _reading(path: Path) -> Iterator[None]:
    try:
        yield
    except Jax2TfError:
        raise
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied") from None
    except Exception as error:  # Each reader has its own ways to fail on a damaged file.
        raise InputError(
            f"cannot read {path}: it is truncated or damaged; copy or save it again "
            f"({summary(error).splitlines()[0]:.200})"
        ) from error


def _read(path: Path, reader: Callable[[Path], Tree]) -> Tree:
    with on_disk(path) as local, _reading(local):
        return reader(local)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """A local path as it is; for an address, a copy, which for an index has its shards."""
    if not remote.is_remote(path):
        yield path
        return
    with scratch.folder(None, "checkpoint") as folder:
        copy = folder / "copy" / path.name
        try:
            with remote.reaching(path):
                remote.download(path, copy)
                for shard in set(files.shards_of(copy).values()) if files.is_index(copy) else ():
                    if not shard.resolve().is_relative_to(copy.parent.resolve()):
                        raise InputError(
                            f"{path} lists {shard.name} outside its own folder; download them both"
                        )
                    source = path.parent / shard.relative_to(copy.parent).as_posix()
                    if source.is_file():
                        remote.download(source, shard)
            yield copy
        except InputError as error:
            error.args = (str(error).replace(str(copy.parent), str(path.parent).rstrip("/")),)
            raise


def _is_orbax_tree(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ORBAX_MARKS)


def _own_files(entries: list[Path]) -> list[Path]:
    """An index stands for its shards."""
    entries = [x for x in entries if x.name[0] != "." and x.is_file()]
    indices = list(filter(files.is_index, entries))
    shards = {shard for index in indices for shard in files.shards_of(index).values()}
    return indices + [x for x in entries if x.suffix.lower() in SUFFIXES and x not in shards]


def _steps(entries: list[Path]) -> dict[Path, Step]:
    """In order. Where names differ in more than their number, only those that hold weights."""
    steps = {entry: step for entry in entries if (step := step_of(entry))}
    if len({step.prefix for step in steps.values()}) > 1:
        steps = {x: step for x, step in steps.items() if x.is_file() or _holds_weights(x)} or steps
    return dict(sorted(steps.items(), key=lambda pair: pair[1]))


def _read_folder(folder: Path, note: Note) -> Tree:
    entries = sorted(folder.iterdir())
    is_one_step = (folder / STEP_MARK).exists()
    if (is_one_step or is_temporary(folder)) and is_unfinished(folder):
        raise InputError(
            f"{folder} is still being written, or its job was killed; give a finished step"
        )
    if _is_orbax_tree(folder):
        return _read(folder, _read_orbax)
    own, steps = _own_files(entries), {} if is_one_step else _steps(entries)
    unfinished = list(filter(is_temporary, entries))
    while steps and is_unfinished(next(reversed(steps)), list(steps)[:-1]):
        unfinished.append(steps.popitem()[0])
    folders = [x for x in entries if x not in unfinished and x.is_dir()]
    items = [x for x in folders if x not in steps and _is_orbax_tree(x)]
    inner = [x for x in folders if x in steps or _holds_weights(x)]

    def chosen(entry: Path, what: str) -> Tree:
        others = [x for x in dict.fromkeys([*own, *reversed(inner), *steps]) if x != entry]
        passed = f", and passing over {listing(x.name for x in others)}" if others else ""
        note(f"using {what}{entry}{passed}")
        if unfinished:
            note(f"passing over what is still being written: {listing(x.name for x in unfinished)}")
        for remark in recorded_quality(folder, list(steps)) if others else ():
            note(f"{remark}; for another step, give the path of its folder")
        return read_checkpoint(entry, note)

    if items and (is_one_step or not (own or steps)):
        trees = {item.name: _read(item, _read_orbax) for item in items}
        return trees if len(items) > 1 else trees[items[0].name]
    # An index says what the model is, whatever else lies beside it.
    candidates = list(filter(files.is_index, own)) or own
    if len(candidates) == 1 and not items:
        return chosen(candidates[0], "")
    if not own and len({step.prefix for step in steps.values()}) == 1:
        return chosen(next(reversed(steps)), "the latest step, ")
    if not own and (legacy := _legacy_orbax(folder)):
        return _read(legacy.parent, lambda local: _read_legacy_orbax(local / legacy.name))
    if unfinished and not (own or steps):
        raise InputError(
            f"{folder} holds no finished step, only {listing(x.name for x in unfinished)}; wait "
            "until one is saved"
        )
    names = listing(entry.name for entry in own + items or entries) or "nothing"
    raise InputError(
        f"{folder} is not one checkpoint: it holds {names}; "
        f"give `params` a file or folder in one of these formats: {files.FORMATS}"
    )


def _holds_weights(folder: Path) -> bool:
    marks = (*_ORBAX_MARKS, STEP_MARK)
    with contextlib.suppress(PermissionError):  # As on lost+found.
        return any(x.name in marks or x.suffix.lower() in SUFFIXES for x in folder.iterdir())
    return False


def _legacy_orbax(folder: Path) -> Path | None:
    """Orbax once kept the tree in a msgpack file, alone or with a folder for each large array."""
    places = folder / "checkpoint", folder / "default/checkpoint"
    return next((place for place in places if place.is_file()), None)


def _read_legacy_orbax(file: Path) -> Tree:
    def restored(leaf: object) -> object:
        if not (isinstance(leaf, str) and leaf.startswith("PLACEHOLDER://")):
            return leaf
        _orbax(file.parent)
        import tensorstore

        place = file.parent.resolve() / leaf.removeprefix("PLACEHOLDER://")
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(place)}}
        return tensorstore.open(spec).result().read().result()

    return jax.tree.map(restored, files.read_file(file))


def _orbax(folder: Path) -> ModuleType:
    try:
        import orbax.checkpoint
    except ImportError:
        raise MissingDependencyError(
            f"{folder} is an Orbax checkpoint; to read it, pip install orbax-checkpoint"
        ) from None
    return orbax.checkpoint


def _read_orbax(folder: Path) -> Tree:
    ocp = _orbax(folder)

    def as_numpy(leaf: object) -> object:
        # Orbax would otherwise look for the devices that the arrays were trained on.
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    # ArraySave keeps its array in a folder with the name of an old checkpoint's msgpack file.
    if (folder / "checkpoint").is_dir() and (folder / "_METADATA").exists():
        layout = json.loads((folder / "_METADATA").read_bytes())["tree_metadata"]
        if list(layout) == ["('checkpoint',)"]:
            with ocp.Checkpointer(ocp.ArrayCheckpointHandler()) as checkpointer:
                wanted = ocp.args.ArrayRestore(restore_args=ocp.RestoreArgs(np.ndarray))
                return checkpointer.restore(folder.resolve(), args=wanted)
    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(folder.resolve()).item_metadata.tree
        return checkpointer.restore(folder.resolve(), restore_args=jax.tree.map(as_numpy, layout))
