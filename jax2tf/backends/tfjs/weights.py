"""The weight shards of a TF.js model, and their manifest."""

from collections.abc import Hashable, Mapping
from pathlib import Path

import numpy as np

from jax2tf.ir import arrays
from jax2tf.quantise.rounding import Quantiser

SHARD_BYTES = 4 * 2**20
# Among the dtypes to store a weight in: the smallest that holds its whole numbers exactly.
EXACT_INTEGERS = "integers"
# In elements.
_SMALLEST_NARROWED = 1024


def write(
    weights: Mapping[str, np.ndarray], folder: Path, narrowed: Mapping[Hashable, str]
) -> list[dict[str, object]]:
    """Write the shards into `folder`, and return the `weightsManifest` of model.json.

    `narrowed` gives the dtype in which to store some float32 weights, by their `ArrayKey`.
    """
    entries: list[dict[str, object]] = []
    shards: list[str] = []
    pending = bytearray()

    def write_shard() -> None:
        shards.append(f"group1-shard{len(shards) + 1}.bin")
        (folder / shards[-1]).write_bytes(pending[:SHARD_BYTES])
        del pending[:SHARD_BYTES]

    for name, array in weights.items():
        entries.append({"name": name, "shape": list(array.shape), "dtype": array.dtype.name})
        kind = narrowed.get(arrays.ArrayKey(array)) if narrowed else None
        if kind and kind != EXACT_INTEGERS:
            array, entries[-1]["quantization"] = _quantise(array, kind)
        elif (kind or array.dtype == np.int32) and (narrow := _narrow_integers(array)):
            array, entries[-1]["quantization"] = narrow
        for block in arrays.blocks(array):
            pending += block
            while len(pending) >= SHARD_BYTES:
                write_shard()
    if pending or not shards:
        write_shard()
    return [{"paths": shards, "weights": entries}]


def _narrow_integers(array: np.ndarray) -> tuple[np.ndarray, dict[str, object]] | None:
    """Like `_quantise`, but exact: for whole numbers that span no more than 8 or 16 bits."""
    if array.size < _SMALLEST_NARROWED:
        return None
    low = int(array.min())
    if (dtype := np.min_scalar_type(int(array.max()) - low)).itemsize > 2:
        return None
    details = {"dtype": dtype.name, "original_dtype": array.dtype.name, "min": low, "scale": 1}
    return (array - low).astype(dtype), details


def _quantise(array: np.ndarray, kind: str) -> tuple[np.ndarray, dict[str, object]]:
    """The values to store, and the manifest's entry that tells TF.js how to expand them."""
    details: dict[str, object] = {"dtype": kind, "original_dtype": "float32"}
    if kind == "float16":
        return array.astype(np.float16), details
    quantiser = Quantiser.for_range(float(array.min()), float(array.max()), np.dtype(np.uint8))
    details |= {"min": -quantiser.zero_point * quantiser.scale, "scale": quantiser.scale}
    return quantiser.quantise(array), details
