"""The weight shards of a TF.js model, and their manifest."""

from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import arrays
from jax2tf.quantise.rounding import Grid

SHARD_BYTES = 4 * 2**20


def write(
    weights: Mapping[str, np.ndarray], folder: Path, narrowed: Mapping[Hashable, str]
) -> list[dict[str, object]]:
    """Writes the shards into `folder` and returns the `weightsManifest` of model.json."""
    entries: list[dict[str, object]] = []
    shards: list[str] = []
    pending = bytearray()

    def flush() -> None:
        shards.append(f"group1-shard{len(shards) + 1}.bin")
        (folder / shards[-1]).write_bytes(pending)
        pending.clear()

    for name, array in weights.items():
        entry: dict[str, object] = {
            "name": name,
            "shape": list(array.shape),
            "dtype": array.dtype.name,
        }
        array = np.asarray(array, order="C")  # One at a time, since a transposed one is copied.
        if narrowed and array.dtype == np.float32 and (kind := narrowed.get(fingerprint(array))):
            array, entry["quantization"] = _quantize(array, kind)
        entries.append(entry)
        data = array.astype(array.dtype.newbyteorder("<"), copy=False).reshape(-1).view(np.uint8)
        while data.size:
            room = SHARD_BYTES - len(pending)
            pending += data[:room].data
            data = data[room:]
            if len(pending) == SHARD_BYTES:
                flush()
    if pending or not shards:
        flush()
    return [{"paths": shards, "weights": entries}]


def fingerprint(array: np.ndarray) -> Hashable:
    """By which a weight is known again once it has been through TensorFlow."""
    return array.shape, arrays.digest(array, dtypes.FLOAT32)


def _quantize(array: np.ndarray, kind: str) -> tuple[np.ndarray, dict[str, object]]:
    """The codes, and how to read them."""
    details: dict[str, object] = {"dtype": kind, "original_dtype": "float32"}
    if kind == "float16":
        return array.astype(np.float16), details
    grid = Grid.spanning(float(array.min()), float(array.max()), np.dtype(np.uint8))
    return grid.codes(array), details | {"min": -grid.zero * grid.scale, "scale": grid.scale}
