"""A model's constants as one run of bytes: each stored once, aligned, and streamed to the file."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import BinaryIO

import numpy as np

from jax2tf.backends.common.quantised_constants import INT4
from jax2tf.backends.common.subgraph import Tensor
from jax2tf.ir import arrays


@dataclass(eq=False)
class StoredArray:
    array: np.ndarray
    dtype: np.dtype
    # Its number in the store, in the order in which arrays were added.
    index: int
    # In bytes from the start of the store. `WeightStore.lay_out` sets it.
    offset: int = 0

    @property
    def size(self) -> int:
        """In bytes."""
        return self.array.size * self.dtype.itemsize


class WeightStore:
    """Call `add` for every constant, then `lay_out`, and then `write`.

    Args:
      alignment: Each array's offset is a multiple of this.
      header: The bytes that the format wants just before an array, such as its length. Their
        number must not depend on the array's offset.
    """

    def __init__(
        self, alignment: int, header: Callable[[StoredArray], bytes] = lambda stored: b""
    ) -> None:
        self._alignment, self._header = alignment, header
        self._stored: dict[arrays.ArrayKey, StoredArray] = {}

    @property
    def arrays(self) -> list[StoredArray]:
        return list(self._stored.values())

    def add(self, x: Tensor) -> StoredArray:
        """Store a constant, unless one with the same bytes is there, in whatever shape."""
        assert x.data is not None
        array, dtype = x.data, x.dtype
        if dtype == INT4:
            array, dtype = _pack_int4(array), np.dtype(np.uint8)
        key = arrays.ArrayKey(array, dtype, any_shape=True)
        return self._stored.setdefault(key, StoredArray(array, dtype, len(self._stored)))

    def lay_out(self) -> None:
        """Set the offsets, smallest array first, so that only weights can pass a limit on them."""
        end = 0
        for stored in sorted(self.arrays, key=lambda stored: stored.size):
            end += len(self._header(stored))
            stored.offset = end + -end % self._alignment
            end = stored.offset + stored.size

    def write(self, file: BinaryIO) -> None:
        """Append the arrays a block at a time, so that no whole copy of one is made."""
        start = file.tell()
        for stored in sorted(self.arrays, key=lambda stored: (stored.offset, stored.size)):
            header = self._header(stored)
            file.write(header.rjust(start + stored.offset - file.tell(), b"\0"))
            file.writelines(arrays.blocks(stored.array, stored.dtype))


def _pack_int4(values: np.ndarray) -> np.ndarray:
    """Two int8 values in each byte, with the first in the low half."""
    flat = np.ravel(values).view(np.uint8)
    flat = np.append(flat, flat[:1]) if flat.size % 2 else flat
    packed: np.ndarray = (flat[::2] & 15) | (flat[1::2] << 4)
    return packed
