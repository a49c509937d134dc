"""A SavedModel, alone or as the next version in a folder for TF Serving."""

import dataclasses
import re
from pathlib import Path

from jax2tf.backends.common import attachments
from jax2tf.backends.common.format import Format
from jax2tf.backends.savedmodel import origin
from jax2tf.backends.savedmodel.options import SavedModelOptions
from jax2tf.backends.tensorflow import NEEDS_TENSORFLOW
from jax2tf.errors import InputError


def _check_path(path: Path) -> None:
    if re.search(r"\[.+\]", str(path)):
        raise InputError(
            f"TensorFlow reads the brackets in {path} as a pattern, and could not load a model "
            "from there; choose a path without them"
        )


def _check_folder_of_versions(path: Path) -> None:
    _check_path(path)
    if path.is_file():
        raise InputError(f"{path} is a file; TF Serving needs a folder to keep versions in")
    if (path / origin.GRAPH).exists():
        raise InputError(
            f"{path} is itself a SavedModel; name the folder that holds the numbered versions"
        )


SAVED_MODEL = Format(
    name="savedmodel",
    title="SavedModel",
    backend=f"{__name__}.backend:SavedModel",
    runner=f"{__name__}.runner:load",
    reader=f"{__name__}.reader:SavedModelReader",
    options=SavedModelOptions,
    capabilities=frozenset({"signatures", "state", "preprocess", "postprocess"}),
    last_file=origin.GRAPH,
    is_export=origin.is_export,
    attachments=lambda path: attachments.read(path / origin.EXTRA),
    added_files=origin.added_files,
    check_path=_check_path,
    needs=(NEEDS_TENSORFLOW,),
)

SERVING = dataclasses.replace(
    SAVED_MODEL,
    name="serving",
    backend=f"{__name__}.serving:Serving",
    versioned=True,
    check_path=_check_folder_of_versions,
    needs=(
        NEEDS_TENSORFLOW,
        ("tensorflow_serving", "the `serving` extra: pip install tensorflow-serving-api"),
    ),
)
