"""The dtypes in which TF.js holds arrays."""

import numpy as np

from jax2tf.errors import ExportError

# What TF.js holds each TensorFlow dtype in.
_STORAGE = {
    **dict.fromkeys(["float16", "float32", "float64"], "float32"),
    **dict.fromkeys(["int8", "uint8", "int32", "int64"], "int32"),
    **dict.fromkeys(["complex64", "complex128"], "complex64"),
    "bool": "bool",
}


def storage_dtype(dtype: str, what: str) -> str:
    """The TF.js dtype that holds `dtype`; `what` names the tensor in the error."""
    if dtype not in _STORAGE:
        raise ExportError(f"TF.js has no {dtype} for {what}; use float32, int32 or bool")
    return _STORAGE[dtype]


def to_storage(array: np.ndarray, what: str) -> np.ndarray:
    """Cast an array to the dtype in which TF.js holds it."""
    stored = np.asarray(array, storage_dtype(array.dtype.name, what))
    if array.dtype == np.int64 and not np.array_equal(stored, array):
        raise ExportError(f"{what} does not fit in int32, the widest integer of TF.js")
    return stored
