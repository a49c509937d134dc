"""Refusing sizes that would exhaust the machine, before anything is allocated."""

import math
from collections.abc import Mapping

from jax2tf import dims
from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.sizes import shape_at
from jax2tf.frontend.source import Source

# The formats count in 32 bits, and a request cannot be larger.
_MAX_IO_BYTES = 2**31 - 1
# Unless a compiler can fuse the array away.
_MAX_INTERMEDIATE_ELEMENTS = 2**34


def largest_array(entry: Entry, sizes: Mapping[str, int]) -> int:
    """The number of elements in the largest array whose shape depends on a dynamic dimension."""
    inner = (var.aval for equation in compat.equations(entry.jaxpr) for var in equation.outvars)
    shapes = [*entry.input_shapes, *(getattr(aval, "shape", ()) for aval in inner)]
    return max(math.prod(shape_at(shape, sizes)) for shape in shapes if not dims.is_static(*shape))


def check_sizes(entry: Entry, sizes: Mapping[str, int], *, compiled: bool) -> None:
    """Raise if an input, an output or an intermediate value would be too large at these sizes."""
    for side, types in (("input", entry.inputs), ("output", entry.outputs)):
        for name, (declared, dtype) in types.items():
            shape = list(shape_at(declared, sizes))
            if (size := math.prod(shape) * dtype.itemsize) > _MAX_IO_BYTES:
                raise InputError(
                    f"the {side} '{name}' of {entry.name} would be {dtype}{shape}, "
                    f"{size / 1e9:,.1f} GB, and the limit is 2 GiB; use smaller inputs, or compute "
                    "it in pieces"
                )
    for equation in () if compiled else compat.equations(entry.jaxpr):
        for var in equation.outvars if equation.primitive.name != "broadcast_in_dim" else ():
            shape = list(shape_at(getattr(var.aval, "shape", ()), sizes))
            if math.prod(shape) > _MAX_INTERMEDIATE_ELEMENTS:
                raise InputError(
                    f"{equation.primitive.name} at {Source.of(equation)} makes an array of shape "
                    f"{shape}, and the limit is 2^34 elements; use smaller inputs, or compute it "
                    "in pieces with lax.map"
                )
