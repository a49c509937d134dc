"""Finding a checkpoint, choosing among a folder's contents, and reading the one that is meant."""

import contextlib
import dataclasses
import os
from collections.abc import Callable, Iterator
from pathlib import Path

from jax2tf.backends.common import remote, scratch
from jax2tf.errors import InputError, Jax2TfError, listing, summary
from jax2tf.frontend.trees import Tree
from jax2tf.loading import files, orbax
from jax2tf.loading.steps import STEP_MARK, Step, best_steps, is_temporary, is_unfinished, step_of

# Tells the user of a choice that was made for them.
Note = Callable[[str], None]

SUFFIXES = (".msgpack", ".safetensors", ".npz", ".eqx")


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


def existing_path(path: str | os.PathLike[str]) -> Path:
    """The path of an existing file or folder, local or remote."""
    found = remote.location(path)
    with remote.reaching(found):
        if not (str(path) and found.exists()):
            raise InputError(f"there is no file or folder {str(path)!r}")
    return found


def read_checkpoint(path: str | os.PathLike[str], note: Note) -> Tree:
    """Read the tree as it was saved. From an address, only the part that is used is downloaded."""
    found = existing_path(path)
    with _explaining_failures(found), remote.reaching(found):
        return _read_folder(found, note) if found.is_dir() else _read(found, files.read_file)


@contextlib.contextmanager
def _explaining_failures(path: Path) -> Iterator[None]:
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
    with on_disk(path) as local, _explaining_failures(local):
        return reader(local)


@contextlib.contextmanager
def on_disk(path: Path) -> Iterator[Path]:
    """Yield a local path: the given one, or a temporary download, with an index's shards."""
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


def _weight_files(entries: list[Path]) -> list[Path]:
    """The files that hold weights, with an index in place of its shards."""
    entries = [x for x in entries if x.name[0] != "." and x.is_file()]
    indices = list(filter(files.is_index, entries))
    shards = {shard for index in indices for shard in files.shards_of(index).values()}
    return indices + [x for x in entries if x.suffix.lower() in SUFFIXES and x not in shards]


def _steps(entries: list[Path]) -> dict[Path, Step]:
    """The entries named like steps, in order. If their prefixes differ, only those with weights."""
    steps = {entry: step for entry in entries if (step := step_of(entry))}
    if len({step.prefix for step in steps.values()}) > 1:
        steps = {x: step for x, step in steps.items() if x.is_file() or _holds_weights(x)} or steps
    return dict(sorted(steps.items(), key=lambda pair: pair[1]))


def _read_folder(folder: Path, note: Note) -> Tree:
    """Read a folder as one Orbax tree, its several items, its one file, or its latest step."""
    entries = sorted(folder.iterdir())
    is_one_step = (folder / STEP_MARK).exists()
    if (is_one_step or is_temporary(folder)) and is_unfinished(folder):
        raise InputError(
            f"{folder} is still being written, or its job was killed; give a finished step"
        )
    if orbax.is_tree(folder):
        return _read(folder, orbax.read_tree)
    weight_files, steps = _weight_files(entries), {} if is_one_step else _steps(entries)
    unfinished = list(filter(is_temporary, entries))
    while steps and is_unfinished(next(reversed(steps)), list(steps)[:-1]):
        unfinished.append(steps.popitem()[0])
    folders = [x for x in entries if x not in unfinished and x.is_dir()]
    items = [x for x in folders if x not in steps and orbax.is_tree(x)]
    subfolders = [x for x in folders if x in steps or _holds_weights(x)]

    def read_chosen(entry: Path, what: str) -> Tree:
        others = [
            x for x in dict.fromkeys([*weight_files, *reversed(subfolders), *steps]) if x != entry
        ]
        passed = f", and passing over {listing(x.name for x in others)}" if others else ""
        note(f"using {what}{entry}{passed}")
        if unfinished:
            note(f"passing over what is still being written: {listing(x.name for x in unfinished)}")
        for remark in best_steps(folder, list(steps)) if others else ():
            note(f"{remark}; for another step, give the path of its folder")
        return read_checkpoint(entry, note)

    if items and (is_one_step or not (weight_files or steps)):
        trees = {item.name: _read(item, orbax.read_tree) for item in items}
        return trees if len(items) > 1 else trees[items[0].name]
    # An index says what the model is, whatever else lies beside it.
    candidates = list(filter(files.is_index, weight_files)) or weight_files
    if len(candidates) == 1 and not items:
        return read_chosen(candidates[0], "")
    if not weight_files and len({step.prefix for step in steps.values()}) == 1:
        return read_chosen(next(reversed(steps)), "the latest step, ")
    if not weight_files and (aggregate := orbax.find_aggregate_file(folder)):
        return _read(
            aggregate.parent, lambda local: orbax.read_aggregate_file(local / aggregate.name)
        )
    if unfinished and not (weight_files or steps):
        raise InputError(
            f"{folder} holds no finished step, only {listing(x.name for x in unfinished)}; wait "
            "until one is saved"
        )
    names = listing(entry.name for entry in weight_files + items or entries) or "nothing"
    raise InputError(
        f"{folder} is not one checkpoint: it holds {names}; "
        f"give `params` a file or folder in one of these formats: {files.FORMATS}"
    )


def _holds_weights(folder: Path) -> bool:
    marks = (*orbax.MARKER_FILES, STEP_MARK)
    with contextlib.suppress(PermissionError):  # As on lost+found.
        return any(x.name in marks or x.suffix.lower() in SUFFIXES for x in folder.iterdir())
    return False
