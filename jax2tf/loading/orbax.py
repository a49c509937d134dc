"""Reading Orbax checkpoints into trees of NumPy arrays."""

import json
from pathlib import Path

import jax
import numpy as np

from jax2tf.errors import MissingDependencyError
from jax2tf.frontend.trees import Tree
from jax2tf.loading import files
from jax2tf.loading.calling import LibraryObject

# Files by which a folder is known to hold one saved tree.
MARKER_FILES = ("_METADATA", "manifest.ocdbt", "_sharding")


def is_tree(folder: Path) -> bool:
    return any((folder / name).exists() for name in MARKER_FILES)


def read_tree(folder: Path) -> Tree:
    ocp = _import_orbax(folder)

    def as_numpy(leaf: object) -> object:
        # Orbax would otherwise look for the devices that the arrays were trained on.
        is_array = isinstance(leaf, ocp.metadata.ArrayMetadata)
        return ocp.RestoreArgs(restore_type=np.ndarray if is_array else None)

    # ArraySave keeps its one array in a folder named "checkpoint".
    if (folder / "checkpoint").is_dir() and (folder / "_METADATA").exists():
        layout = json.loads((folder / "_METADATA").read_bytes())["tree_metadata"]
        if list(layout) == ["('checkpoint',)"]:
            with ocp.Checkpointer(ocp.ArrayCheckpointHandler()) as checkpointer:
                wanted = ocp.args.ArrayRestore(restore_args=ocp.RestoreArgs(np.ndarray))
                return checkpointer.restore(folder.resolve(), args=wanted)
    with ocp.PyTreeCheckpointer() as checkpointer:
        layout = checkpointer.metadata(folder.resolve()).item_metadata.tree
        return checkpointer.restore(folder.resolve(), restore_args=jax.tree.map(as_numpy, layout))


def find_aggregate_file(folder: Path) -> Path | None:
    """The msgpack file in which early versions of Orbax kept the tree, if the folder has one."""
    candidates = folder / "checkpoint", folder / "default/checkpoint"
    return next((file for file in candidates if file.is_file()), None)


def read_aggregate_file(file: Path) -> Tree:
    """Read that file. A placeholder in it stands for a large array in a folder beside it."""

    def restored(leaf: object) -> object:
        if not (isinstance(leaf, str) and leaf.startswith("PLACEHOLDER://")):
            return leaf
        _import_orbax(file.parent)
        import tensorstore

        folder = file.parent.resolve() / leaf.removeprefix("PLACEHOLDER://")
        spec = {"driver": "zarr", "kvstore": {"driver": "file", "path": str(folder)}}
        return tensorstore.open(spec).result().read().result()

    return jax.tree.map(restored, files.read_file(file))


def _import_orbax(folder: Path) -> LibraryObject:
    try:
        import orbax.checkpoint
    except ImportError:
        raise MissingDependencyError(
            f"{folder} is an Orbax checkpoint; to read it, pip install orbax-checkpoint"
        ) from None
    return orbax.checkpoint
