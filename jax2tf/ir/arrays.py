"""Telling arrays by their contents, without a whole copy of one."""

import hashlib
from collections.abc import Hashable, Iterator

import numpy as np

_BLOCK = 2**20


def blocks(array: np.ndarray, dtype: np.dtype | None = None) -> Iterator[memoryview]:
    """Its bytes in row-major order and little-endian, as they would be in `dtype`."""
    stored = (dtype or array.dtype).newbyteorder("<")
    for part in _parts(np.atleast_1d(array)):
        yield np.ascontiguousarray(part, stored).reshape(-1).view(np.uint8).data


def _parts(array: np.ndarray) -> Iterator[np.ndarray]:
    if array.size <= _BLOCK:
        yield array
    elif (rows := _BLOCK * len(array) // array.size) == 0:
        for row in array:
            yield from _parts(row)
    else:
        yield from (array[start : start + rows] for start in range(0, len(array), rows))


def digest(array: np.ndarray, dtype: np.dtype | None = None) -> bytes:
    hashed = hashlib.sha256()
    for block in blocks(array, dtype):
        hashed.update(block)
    return hashed.digest()


def glimpse(array: np.ndarray, dtype: np.dtype | None = None) -> Hashable:
    """The same for arrays with the same bytes, and quick; so only those need comparing."""
    some = array.flat[:: max(array.size // 64, 1)].astype(dtype or array.dtype)
    return array.size, some.dtype, some.tobytes()


def same_bytes(a: np.ndarray, b: np.ndarray, dtype: np.dtype | None = None) -> bool:
    return a.__array_interface__ == b.__array_interface__ or digest(a, dtype) == digest(b, dtype)
