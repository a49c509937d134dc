"""Building blocks of decompositions, most of them one kernel each.

Unlike `lax`, they do not compare dynamic dimensions, which JAX often cannot.
"""

import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.dims import Dim
from jax2tf.frontend.kernel import kernel
from jax2tf.frontend.trees import Tree
from jax2tf.ir.target import Condition, Feature

Combine = Callable[[Sequence[Array], Sequence[Array]], Sequence[Array]]
Binary = Callable[[Array, Array], Array]
Features = frozenset[Feature]
# Up to here, float32 holds every integer.
EXACT_IN_FLOAT32 = 2**24


def has(capability: str | Feature) -> Condition:
    return lambda node, target: target.has(capability)


def lacks(capability: str | Feature) -> Condition:
    return lambda node, target: not target.has(capability)


def on_dtype(test: Callable[[np.dtype], bool]) -> Condition:
    """A condition on the dtype of the first operand."""
    return lambda node, target: test(node.inputs[0].dtype)


def is_complex(dtype: np.dtype) -> bool:
    return dtype.kind == "c"


def like(x: Array, value: ArrayLike) -> np.ndarray:
    """A constant in the dtype of `x`."""
    return np.array(value, x.dtype)


def where(which: Array | np.generic, yes: Tree, no: Tree) -> Array:
    """`jnp.where` as one `select`, on operands that are scalars or of one rank."""
    dtype = next(x.dtype for x in (yes, no) if hasattr(x, "dtype"))
    yes, no = (x if hasattr(x, "dtype") else np.array(x, dtype) for x in (yes, no))
    shape = lax.broadcast_shapes(which.shape, yes.shape, no.shape)
    return kernel("select", which, yes, no, shape=shape, dtype=dtype)


def elementwise(op: str, *operands: Array | np.ndarray) -> Array:
    """The elementwise kernel `op`, on operands that are scalars or of one rank."""
    return kernel(op, *operands, shape=lax.broadcast_shapes(*(x.shape for x in operands)))


def clamp_finite(x: Array, low: float, high: float) -> Array:
    """Clamp with the runtime's own kernels, whatever those give for NaN."""
    return elementwise("minimum", elementwise("maximum", x, like(x, low)), like(x, high))


def reshape(x: Array, *shape: Dim) -> Array:
    return x if x.shape == shape else kernel("reshape", x, shape=shape)


def flatten(x: Array) -> Array:
    return reshape(x, math.prod(x.shape))


def replace_axis(shape: Sequence[Dim], axis: int, *sizes: Dim) -> tuple[Dim, ...]:
    """The shape with `sizes` in the place of `axis`."""
    return (*shape[:axis], *sizes, *shape[axis + 1 :])


def slice_block(
    x: Array, starts: Sequence[Dim], sizes: Sequence[Dim], strides: Sequence[int] | None = None
) -> Array:
    """A slice with these starts and strides, whose shape is `sizes`."""
    strides = tuple(strides or (1,) * x.ndim)
    spans = (n if step == 1 else max_dim((n - 1) * step + 1, 0) for n, step in zip(sizes, strides))
    limits = tuple(a + n for a, n in zip(starts, spans))
    params = {"start_indices": tuple(starts), "limit_indices": limits, "strides": strides}
    return kernel("slice", x, shape=sizes, dtype=x.dtype, **params)


def slice_axis(x: Array, axis: int, start: Dim, size: Dim, stride: int = 1) -> Array:
    """`size` elements along one axis, from `start` on."""
    starts, strides = (
        replace_axis((0,) * x.ndim, axis, start),
        replace_axis((1,) * x.ndim, axis, stride),
    )
    return slice_block(x, starts, replace_axis(x.shape, axis, size), strides)


def pad_edges(x: Array, value: ArrayLike, padding: Sequence[tuple[Dim, Dim]]) -> Array:
    if all(low == 0 and high == 0 for low, high in padding):
        return x
    shape = [low + dim + high for dim, (low, high) in zip(x.shape, padding)]
    return kernel("pad_edges", x, jnp.asarray(value, x.dtype), shape=shape, padding=tuple(padding))


def pad_axis(x: Array, value: ArrayLike, axis: int, low: Dim, high: Dim) -> Array:
    return pad_edges(x, value, replace_axis(((0, 0),) * x.ndim, axis, (low, high)))


def take(x: Array | np.ndarray, indices: Array, axis: int = 0) -> Array:
    """Gather along an axis. The int32 `indices` must be in range."""
    return kernel("take", x, indices, shape=replace_axis(x.shape, axis, *indices.shape), axis=axis)


def dim_value(dim: Dim) -> Array | np.int32:
    """A dimension as an int32 scalar."""
    if dims.is_static(dim):
        return np.int32(dim)
    return kernel("dim_as_value", shape=(), dtype=np.int32, dim=dim)


def arange(length: Dim) -> Array:
    return kernel("range", shape=(length,), dtype=np.int32)


def iota_along(x: Array, axis: int) -> Array:
    """Each element's index along `axis`, in a shape that broadcasts against `x`."""
    return reshape(arange(x.shape[axis]), *replace_axis((1,) * x.ndim, axis, x.shape[axis]))


def scale_index(index: Array, dim: Dim) -> Array:
    """`index * dim`. Offsets into an array cannot overflow, so this is exact on every runtime."""
    return index if dim == 1 else kernel("small_mul", index, dim_value(dim), shape=index.shape)


def block_offsets(sizes: Sequence[Dim], steps: Sequence[Dim]) -> Array:
    """The flat offsets of a block of `sizes`, whose axes are `steps` apart, in row-major order."""
    offsets = arange(1)
    for count, step in zip(sizes, steps):
        if count != 1:
            offsets = outer_sum(offsets, scale_index(arange(count), step))
    return offsets


def outer_sum(a: Array, b: Array) -> Array:
    """Every `a[i] + b[j]`, flattened."""
    return flatten(lax.add(reshape(a, *a.shape, 1), reshape(b, 1, *b.shape)))


def row_major_steps(shape: Sequence[Dim]) -> list[Dim]:
    return [math.prod(shape[axis + 1 :]) for axis in range(len(shape))]


def as_index(x: Array) -> Array:
    """Convert to int32, so that an index which is out of range stays out of range."""
    if dtypes.bits(x.dtype) > 32 or x.dtype == np.uint32:
        x = lax.min(x, like(x, 2**31 - 1))
        x = x if dtypes.is_unsigned(x.dtype) else lax.max(x, like(x, -1))
    return lax.convert_element_type(x, np.int32)


def clip_index(index: Array, highest: Dim) -> Array:
    return lax.min(lax.max(index, np.int32(0)), dim_value(highest))


def prefix_scan(combine: Combine, arrays: Sequence[Array], axis: int) -> Sequence[Array]:
    """An inclusive scan with an associative `combine`, in log2(n) steps (Hillis and Steele)."""
    length = arrays[0].shape[axis]

    def step(distance: ArrayLike, current: Sequence[Array]) -> list[Array]:
        earlier = lax.max(arange(length) - distance, np.int32(0))
        merged = combine([take(x, earlier, axis) for x in current], current)
        reaches = iota_along(current[0], axis) >= distance
        return [
            where(reshape(reaches, *reaches.shape, *(1,) * (old.ndim - reaches.ndim)), new, old)
            for new, old in zip(merged, current)
        ]

    if not dims.is_static(length):
        return lax.while_loop(
            lambda state: state[0] < dim_value(length),
            lambda state: (state[0] + state[0], step(*state)),
            (np.int32(1), list(arrays)),
        )[1]
    for power in range(max(length - 1, 0).bit_length()):
        arrays = step(np.int32(2**power), arrays)
    return arrays
