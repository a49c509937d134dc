"""Reading the file that --example names."""

import json

import numpy as np

from jax2tf.backends.common import remote
from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.loading.checkpoints import Note, existing_path, read_checkpoint
from jax2tf.loading.files import JsonError, UnnamedArrays


def read_example(file: str, note: Note) -> Tree:
    """Read a JSON file or a checkpoint file, as a dict of arrays or as `UnnamedArrays`."""
    try:
        return read_checkpoint(file, note)
    except JsonError:
        with remote.reaching(path := existing_path(file)):
            text = path.read_bytes()
    try:
        parsed = json.loads(text)
        if isinstance(parsed, dict):
            return {name: _array(lists) for name, lists in parsed.items()}
        return UnnamedArrays([_array(parsed)])
    except (ValueError, RecursionError) as error:
        raise InputError(
            f"cannot read --example {file} as JSON ({error}); give each input a number or nested "
            'lists of numbers, as in {"x": [[1.5, 2], [3, 4]]}'
        ) from None


def _array(lists: object) -> np.ndarray:
    if (array := np.asarray(lists)).dtype.kind not in "biuf":
        raise ValueError("it holds something other than numbers")
    return array
