"""Saving the input on which an export failed, so that it can be replayed."""

import tempfile
import zipfile
from pathlib import Path

import numpy as np

from jax2tf.backends.common.interface import Samples


def saved(calls: Samples) -> str:
    """A sentence that says where they are. The folder is new, and only its owner can read it."""
    if not any(call.feeds for call in calls):
        return ""
    try:
        folder = Path(tempfile.mkdtemp(prefix="jax2tf-failed-"))
        for number, call in enumerate(calls, 1):
            file = folder / f"{number:0{len(str(len(calls)))}}-{call.entry.name}.npz"
            _write(file, call.feeds)
    except OSError as error:
        return f"The input could not be saved: {error}."
    if len(calls) == 1:
        return f"The input is saved; replay it with examples=[dict(np.load({str(file)!r}))]."
    return (
        f"The {len(calls)} calls that led there are saved in {folder}; to replay them, give "
        "examples from those files in order, each as dict(np.load(file))."
    )


def _write(file: Path, feeds: dict[str, np.ndarray]) -> None:
    """As `np.savez`, which has no room for an input named "file", and does not know bfloat16."""
    with zipfile.ZipFile(file, "w") as archive:
        for name, x in feeds.items():
            with archive.open(f"{name}.npy", "w", force_zip64=True) as member:
                np.save(member, x.astype(np.float32) if x.dtype.kind == "V" else x)
