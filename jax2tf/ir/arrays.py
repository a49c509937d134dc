"""Telling arrays by their contents, without a whole copy of one."""

import hashlib
from collections.abc import Callable, Hashable, Iterator
from typing import Generic, TypeVar

import numpy as np

_BLOCK = 2**20
_Item = TypeVar("_Item")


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


class Distinct(Generic[_Item]):
    """One item for each array of other bytes. `read` gives an item's array again."""

    def __init__(self, read: Callable[[_Item], np.ndarray]) -> None:
        self.items: list[_Item] = []
        self._read = read
        self._similar: dict[Hashable, list[int]] = {}

    def place(
        self,
        array: np.ndarray,
        make: Callable[[], _Item],
        dtype: np.dtype | None = None,
        kind: Hashable = None,
    ) -> int:
        """Among the items, of that for this array in `dtype`. Other kinds are kept apart."""
        # Only arrays that agree in a few elements are worth comparing.
        some = array.flat[:: max(array.size // 64, 1)].astype(dtype or array.dtype)
        similar = self._similar.setdefault((kind, array.size, some.dtype, some.tobytes()), [])
        for place in similar:
            other = self._read(self.items[place])
            is_view = other.__array_interface__ == array.__array_interface__
            if is_view or digest(other, dtype) == digest(array, dtype):
                return place
        self.items.append(make())
        similar.append(len(self.items) - 1)
        return similar[-1]
