"""Where a checkpoint is, and which of a folder's contents are meant."""

import dataclasses
import json
import os
import re
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType

import jax
import numpy as np

from jax2tf.backends import remote
from jax2tf.errors import InputError, Jax2TfError, MissingDependencyError, listing, summary
from jax2tf.frontend.trees import Tree
from jax2tf.loading import files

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
    """The tree as it was saved."""
    path = located(path)
    if remote.is_remote(path):
        with tempfile.TemporaryDirectory() as folder:
            with remote.reaching(path):
                copy = remote.download(path, Path(folder))
            return read_checkpoint(copy, lambda text: note(text.replace(folder, str(path.parent))))
    try:
        return _read_folder(path, note) if path.is_dir() else files.read_file(path)
    except Jax2TfError:
        raise
    except PermissionError:
        raise InputError(f"cannot read {path}: permission denied") from None
    except Exception as error:  # Each reader has its own ways to fail on a damaged file.
        raise InputError(
            f"cannot read {path}: it is truncated or damaged; copy or save it again "
            f"({summary(error).splitlines()[0]:.200})"
        ) from error


def _is_orbax_tree(folder: Path) -> bool:
    return any((folder / mark).exists() for mark in _ORBAX_MARKS)


def _step(entry: Path) -> tuple[str, float] | None:
    match = re.fullmatch(r"([A-Za-z_-]*)(\d+(?:\.\d+)?)", entry.name)
    return match and (match[1], float(match[2]))


def _own_files(folder: Path) -> list[Path]:
    """An index stands for its shards."""
    entries = [x for x in sorted(folder.iterdir()) if x.is_file() and x.name[0] != "."]
    indices = list(filter(files.is_index, entries))
    shards = {shard for index in indices for shard in files.shards_of(index).values()}
    return indices + [x for x in entries if x.suffix.lower() in SUFFIXES and x not in shards]


def _read_folder(folder: Path, note: Note) -> Tree:
    if _is_orbax_tree(folder):
        return _read_orbax(folder)
    entries, own = sorted(folder.iterdir()), _own_files(folder)
    is_one_step = (folder / "_CHECKPOINT_METADATA").exists()
    steps = {entry: step for entry in entries if (step := _step(entry)) and not is_one_step}
    items = [entry for entry in entries if _is_orbax_tree(entry) and entry not in steps]
    inner = [x for x in entries if x.is_dir() and (x in steps or _holds_weights(x))]

    def chosen(entry: Path, what: str) -> Tree:
        others = [x for x in dict.fromkeys([*own, *reversed(inner), *steps]) if x != entry]
        passed = f", and passing over {listing(x.name for x in others)}" if others else ""
        note(f"using {what}{entry}{passed}")
        for remark in _recorded_quality(folder, list(steps)) if others else ():
            note(f"{remark}; for another step, give the path of its folder")
        return read_checkpoint(entry, note)

    if items and (is_one_step or not (own or steps)):
        trees = {item.name: _read_orbax(item) for item in items}
        return trees if len(items) > 1 else trees[items[0].name]
    # An index says what the model is, whatever else lies beside it.
    candidates = list(filter(files.is_index, own)) or own
    if len(candidates) == 1 and not items:
        return chosen(candidates[0], "")
    if not own and len({prefix for prefix, _ in steps.values()}) == 1:
        return chosen(max(steps, key=steps.__getitem__), "the latest step, ")
    if not own and (legacy := _legacy_orbax(folder)):
        return _read_legacy_orbax(legacy)
    names = listing(entry.name for entry in own + items or entries) or "nothing"
    raise InputError(
        f"{folder} is not one checkpoint: it holds {names}; "
        f"give `params` a file or folder in one of these formats: {files.FORMATS}"
    )


def _holds_weights(folder: Path) -> bool:
    marks = (*_ORBAX_MARKS, "_CHECKPOINT_METADATA")
    return any(x.name in marks or x.suffix.lower() in SUFFIXES for x in folder.glob("*"))


def _recorded_quality(folder: Path, steps: list[Path]) -> Iterator[str]:
    """Orbax keeps each step's metrics but not how they rank; a Trainer keeps its best."""
    records = ((step, step / "metrics" / "metrics") for step in sorted(steps, key=_step))  # type: ignore[arg-type]
    metrics = {step.name: json.loads(file.read_bytes()) for step, file in records if file.is_file()}
    for name in dict.fromkeys(k for x in metrics.values() if isinstance(x, dict) for k in x):
        values = {s: x[name] for s, x in metrics.items() if isinstance(x.get(name), int | float)}
        if len(set(values.values())) > 1:
            low, high = (f(values, key=values.__getitem__) for f in (min, max))
            yield (
                f"by {name}, the best step is {low} if lower is better ({values[low]:g}), "
                f"and {high} if higher is ({values[high]:g})"
            )
    for place in [folder, *sorted(steps, key=_step, reverse=True)]:  # type: ignore[arg-type]
        if (state := place / "trainer_state.json").is_file():
            if best := json.loads(state.read_bytes()).get("best_model_checkpoint"):
                yield f"the trainer's best step is {Path(best).name}"
            return


def _legacy_orbax(folder: Path) -> Path | None:
    """Orbax once kept the tree in a msgpack file, alone or with a folder for each large array."""
    return next(filter(Path.is_file, (folder / "checkpoint", folder / "default/checkpoint")), None)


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

    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(folder.resolve()).item_metadata.tree
        return checkpointer.restore(folder.resolve(), restore_args=jax.tree.map(as_numpy, layout))
