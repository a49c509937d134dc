"""A model's constants: each stored once, aligned, and streamed to the file after the tables."""

from dataclasses import dataclass
from typing import BinaryIO

import flatbuffers
import numpy as np

from jax2tf.ir import arrays

# Kernels use a buffer where it lies in the file only if it is aligned.
ALIGNMENT = 16
# A flatbuffer cannot point further than 2 GB. This leaves room for the tables.
LARGEST_INSIDE = 2**31 - 2**27


@dataclass(eq=False)
class Buffer:
    array: np.ndarray
    dtype: np.dtype
    # From the end of the tables.
    start: int = 0
    # Where the tables end, for a buffer that lies beyond the flatbuffer's reach.
    base: int = ALIGNMENT

    @property
    def size(self) -> int:
        return self.array.size * self.dtype.itemsize

    @property
    def is_inside(self) -> bool:
        return self.start + self.size <= LARGEST_INSIDE

    def Pack(self, builder: flatbuffers.Builder) -> int:
        """In place of the schema's own `Buffer`, which would copy the data and not align it."""
        builder.Prep(ALIGNMENT, 0)
        builder.StartObject(3)
        if self.is_inside:
            # A flatbuffer is built from its end, so the way to that end is already known. The field
            # points at the length, which is the 4 bytes before the data.
            builder.PrependUint32Slot(0, builder.Offset() + self.start, 0)
        else:
            builder.PrependUint64Slot(1, self.base + self.start, 0)
            builder.PrependUint64Slot(2, self.size, 0)
        return builder.EndObject()


class Buffers:
    def __init__(self) -> None:
        self._distinct = arrays.Distinct[Buffer](lambda buffer: buffer.array)
        self.all = self._distinct.items

    def index(self, array: np.ndarray, dtype: np.dtype) -> int:
        """Counted from 1, since buffer 0 stands for no data."""
        return 1 + self._distinct.place(array, lambda: Buffer(array, dtype), dtype)

    def lay_out(self) -> None:
        """Small ones first, so that only weights can come to lie outside."""
        end = 0
        for buffer in sorted(self.all, key=lambda buffer: buffer.size):
            buffer.start = -(-(end + 4) // ALIGNMENT) * ALIGNMENT
            end = buffer.start + buffer.size

    def write(self, file: BinaryIO) -> None:
        base = file.tell()
        for buffer in sorted(self.all, key=lambda buffer: buffer.start):
            file.write(bytes(base + buffer.start - 4 - file.tell()))
            file.write((buffer.size * buffer.is_inside).to_bytes(4, "little"))
            for block in arrays.blocks(buffer.array, buffer.dtype):
                file.write(block)
        # XNNPACK may read a little beyond the end of a tensor.
        file.write(bytes(ALIGNMENT))
