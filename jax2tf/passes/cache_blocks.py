"""Recognising a cache, and reading or writing a block of it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import look_through

# In positions. Below this, reading all of a cache costs less than finding the part in use.
SMALLEST_CACHE = 128
UPDATE, SCATTERS = "dynamic_update_slice", ("scatter", "scatter-add")
VIEWS = ("reshape", "transpose")


def is_long(x: Value) -> bool:
    return x.ndim > 1 and dims.is_static(*x.shape) and max(x.shape) >= SMALLEST_CACHE


def is_cache(x: Value) -> bool:
    """Whether it is a long input, perhaps viewed, updated, or stacked with others."""
    source = look_through(x, *VIEWS, UPDATE, *SCATTERS, "concatenate")
    is_input = source.node is None and source.const is None
    return is_input and is_long(source) and dims.is_static(*x.shape)


def is_updated_cache(x: Value) -> bool:
    """Whether rows were written into `x`, or it is a cache with rows selected or added."""
    blend = x.made_by("select", "add")
    terms = [*blend.inputs[-2:]] if blend else []
    terms += [factor for y in terms if (node := y.made_by("mul")) for factor in node.inputs]
    is_blended = any(y.shape == x.shape and is_cache(y) for y in terms)
    return is_long(x) and (is_blended or x.made_by(UPDATE, *SCATTERS) is not None)


def ints(b: Builder, *numbers: int) -> list[Value]:
    return [b.constant(number, np.int32) for number in numbers]


class Block(NamedTuple):
    """A part of an array. Its starts are int32 scalars, which are clamped so that it fits."""

    starts: Sequence[Value]
    shape: dims.Shape

    @staticmethod
    def of(b: Builder, node: Node) -> Block | None:
        """What a slice or a dynamic slice reads, or an update writes, if its shape is static."""
        shape = (node.inputs[1] if node.op == UPDATE else node.output).shape
        starts = node.inputs[1 + (node.op == UPDATE) :]
        if node.op == "slice":
            first = node.params["start_indices"]
            if max(node.params["strides"]) > 1 or not dims.is_static(*first):
                return None
            starts = ints(b, *first)
        is_plain = dims.is_static(*shape) and all(x.dtype == dtypes.INT32 for x in starts)
        return Block(starts, shape) if is_plain else None

    def read(self, b: Builder, x: Value) -> Value:
        return b.op("dynamic_slice", x, *self.starts, shape=self.shape, slice_sizes=self.shape)

    def written(self, b: Builder, x: Value, rows: Value) -> Value:
        return rows if rows.shape == x.shape else b.op(UPDATE, x, rows, *self.starts, shape=x.shape)
