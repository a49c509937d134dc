"""Sizes that would exhaust the machine, refused before anything is allocated."""

import math
from collections.abc import Mapping

from jax2tf import dims
from jax2tf.dims import Shape
from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.source import Source

# In bytes. The formats count in 32 bits, and a request cannot be larger.
LARGEST_PORT = 2**31 - 1
# In elements, for an array on the way that no compiler fuses out of existence.
LARGEST_INTERMEDIATE = 2**34


def _at(shape: Shape, sizes: Mapping[str, int]) -> list[int]:
    return [dims.evaluate(dim, sizes) for dim in shape]


def largest_array(entry: Entry, sizes: Mapping[str, int]) -> int:
    """In elements, among those whose size depends on a dynamic dimension."""
    inner = (var.aval for equation in compat.equations(entry.jaxpr) for var in equation.outvars)
    shapes = [*entry.input_shapes, *(getattr(aval, "shape", ()) for aval in inner)]
    return max(math.prod(_at(shape, sizes)) for shape in shapes if not dims.is_static(*shape))


def check_sizes(entry: Entry, sizes: Mapping[str, int], *, compiled: bool) -> None:
    for side, ports in (("input", entry.inputs), ("output", entry.outputs)):
        for name, (shape, dtype) in ports.items():
            if (size := math.prod(real := _at(shape, sizes)) * dtype.itemsize) > LARGEST_PORT:
                raise InputError(
                    f"the {side} '{name}' of {entry.name} would be {dtype}{real}, "
                    f"{size / 1e9:,.1f} GB, and the limit is 2 GiB; use smaller inputs, or compute "
                    "it in pieces"
                )
    for equation in () if compiled else compat.equations(entry.jaxpr):
        for var in equation.outvars if equation.primitive.name != "broadcast_in_dim" else ():
            if math.prod(real := _at(getattr(var.aval, "shape", ()), sizes)) > LARGEST_INTERMEDIATE:
                raise InputError(
                    f"{equation.primitive.name} at {Source.of(equation)} "
                    f"makes an array of shape {real}, and the limit is 2^34 elements; use smaller "
                    "inputs, or compute it in pieces with lax.map"
                )
