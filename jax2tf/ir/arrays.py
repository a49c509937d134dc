"""Reading and comparing large arrays without making a whole copy of one."""

import functools
import hashlib
import weakref
from collections.abc import Callable, Hashable, Iterator

import numpy as np

_BLOCK = 2**20
_SAMPLED_ELEMENTS = 64
_SMALLEST_INTERNED = 2**16
_INTERNED: weakref.WeakValueDictionary[Hashable, np.ndarray] = weakref.WeakValueDictionary()


def blocks(array: np.ndarray, dtype: np.dtype | None = None) -> Iterator[memoryview]:
    """Yield the array's bytes a block at a time: row-major, little-endian, cast to `dtype`."""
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


def interned(array: np.ndarray) -> np.ndarray:
    """An array with the same bytes that is still in use, or else this one, which must not change.

    Each signature derives its own constants from the weights. Interned, they take memory once.
    """
    if array.size < _SMALLEST_INTERNED or not (array.flags.owndata and array.flags.forc):
        return array
    flat = array.ravel("K")
    sample = flat[:: array.size // _SAMPLED_ELEMENTS].tobytes()
    found = _INTERNED.setdefault((array.shape, array.strides, array.dtype, sample), array)
    pairs = zip(_parts(flat.view(np.uint8)), _parts(found.ravel("K").view(np.uint8)))
    return found if found is array or all(np.array_equal(*pair) for pair in pairs) else array


class ArrayKey:
    """A dictionary key that is equal for arrays with the same bytes. It de-duplicates weights.

    The hash samples a few elements, so only arrays that agree in those are read whole.

    Args:
      array: It must not change while the key is in use.
      dtype: Compare the array as it would be after a cast to this.
      any_shape: Let arrays of different shapes be equal.
    """

    def __init__(
        self, array: np.ndarray, dtype: np.dtype | None = None, *, any_shape: bool = False
    ) -> None:
        # Whoever keeps a copy of the array may replace this, so that the original is freed.
        self.read: Callable[[], np.ndarray] = lambda: array
        self._dtype = dtype or array.dtype
        sample = array.flat[:: max(array.size // _SAMPLED_ELEMENTS, 1)].astype(self._dtype)
        self._summary = array.size if any_shape else array.shape, self._dtype, sample.tobytes()

    def __hash__(self) -> int:
        return hash(self._summary)

    def __eq__(self, other: object) -> bool:
        if not isinstance(other, ArrayKey) or self._summary != other._summary:
            return False
        first, second = self.read(), other.read()
        is_same_memory = first.__array_interface__ == second.__array_interface__
        return is_same_memory or self._digest == other._digest

    @functools.cached_property
    def _digest(self) -> bytes:
        hashed = hashlib.sha256()
        for block in blocks(self.read(), self._dtype):
            hashed.update(block)
        return hashed.digest()
