"""Small tools for stacks of matrices. Any dimension may be dynamic."""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf.dims import Dim

State = TypeVar("State")


def loop(start: Dim, stop: Dim, body: Callable[[Array, State], State], state: State) -> State:
    """`fori_loop` with an int32 counter, whether or not 64-bit types are on."""
    return lax.fori_loop(jnp.asarray(start, jnp.int32), jnp.asarray(stop, jnp.int32), body, state)


def arange(size: Dim) -> Array:
    return lax.iota(jnp.int32, size)


def indices(a: Array) -> tuple[Array, Array]:
    """Row and column numbers that broadcast against `a`."""
    return arange(a.shape[-2])[:, None], arange(a.shape[-1])[None, :]


def identity(batch: tuple[Dim, ...], m: Dim, n: Dim, dtype: np.dtype) -> Array:
    ones = arange(m)[:, None] == arange(n)[None, :]
    return jnp.broadcast_to(ones.astype(dtype), (*batch, m, n))


def is_empty(a: Array) -> bool:
    return 0 in a.shape


def is_complex(a: Array) -> bool:
    return jnp.issubdtype(a.dtype, jnp.complexfloating)


def adjoint(a: Array) -> Array:
    return jnp.conj(a.mT)


def matmul(a: Array, b: Array) -> Array:
    return jnp.matmul(a, b, precision=lax.Precision.HIGHEST)


def hermitian_from_lower(a: Array) -> Array:
    rows, columns = indices(a)
    return jnp.where(rows > columns, a, jnp.where(rows == columns, a.real, adjoint(a)))


def slice_at(a: Array, start: Array, axis: int, size: int = 1) -> Array:
    """The `size` rows or columns from `start` on, which is the same for the whole stack."""
    return lax.dynamic_slice_in_dim(a, start, size, a.ndim + axis, allow_negative_indices=False)


def update_at(a: Array, update: Array, start: Array, axis: int) -> Array:
    return lax.dynamic_update_slice_in_dim(
        a, update, start, a.ndim + axis, allow_negative_indices=False
    )


def masked_sum(a: Array, chosen: Array, axis: int) -> Array:
    """The one entry along `axis` where `chosen` holds, or zero. The axis stays, with size 1."""
    return jnp.sum(jnp.where(chosen, a, 0), axis, keepdims=True, dtype=a.dtype)


def swap(a: Array, first: Array, second: Array, axis: int) -> Array:
    """Exchange the rows or columns that two masks mark, which may differ through the stack."""
    return jnp.where(
        first, masked_sum(a, second, axis), jnp.where(second, masked_sum(a, first, axis), a)
    )


def diagonal(a: Array, offset: int = 0) -> Array:
    """Entry `i` is `a[i, i + offset]`, or zero where that lies outside the matrix."""
    rows, columns = indices(a)
    return masked_sum(a, columns == rows + offset, -1)[..., 0]


def shifted(x: Array, by: int, axis: int = -1) -> Array:
    """Move entries `by` places towards the end of `axis`, and fill with zeros."""
    widths = [(0, 0, 0)] * x.ndim
    widths[axis] = (by, -by, 0)
    return lax.pad(x, jnp.zeros((), x.dtype), widths)


def leading(a: Array, size: Dim, axis: int) -> Array:
    return lax.slice_in_dim(a, 0, size, axis=a.ndim + axis)


def take_along(a: Array, order: Array, axis: int) -> Array:
    return jnp.take_along_axis(a, order, axis, mode="promise_in_bounds")


def argmax(x: Array, axis: int) -> Array:
    return jnp.expand_dims(lax.argmax(x, x.ndim + axis, jnp.int32), axis)


def abs1(x: Array) -> Array:
    """`|re| + |im|`, the size by which LAPACK chooses pivots."""
    return abs(x.real) + abs(x.imag) if is_complex(x) else abs(x)


def safe_divisor(x: Array) -> Array:
    """`x`, with ones for its zeros."""
    return jnp.where(x == 0, 1, x)


def divide(x: Array, y: Array) -> Array:
    """`x / y`. Some runtimes square a complex divisor, so it is brought near one first."""
    if not is_complex(x):
        return x / y
    if not is_complex(y):
        return lax.complex(x.real / y, x.imag / y)
    size = safe_divisor(jnp.maximum(abs(y.real), abs(y.imag)))
    return divide(x, size) / divide(y, size)


def phase(x: Array) -> Array:
    """`x / |x|`, and one at zero."""
    return divide(safe_divisor(x), safe_divisor(abs(x)))


def power_of_two_scale(a: Array, axis: int | tuple[int, ...] = (-2, -1)) -> Array:
    """A power of two near the largest entry. Dividing by it is exact and makes squares safe."""
    largest = jnp.max(abs(a), axis, keepdims=True)
    limits = jnp.finfo(largest.dtype)
    exponent = jnp.floor(jnp.log2(safe_divisor(largest)))
    return 2.0 ** jnp.clip(exponent, limits.minexp + 1, limits.maxexp - 3)


def abs2(x: Array) -> Array:
    return x.real * x.real + x.imag * x.imag if is_complex(x) else x * x


def norm(a: Array, axis: int) -> Array:
    """Euclidean lengths that neither overflow nor vanish. The axis stays, with size 1."""
    scale = safe_divisor(jnp.max(abs(a), axis, keepdims=True))
    return scale * jnp.sqrt(jnp.sum(abs2(divide(a, scale)), axis, keepdims=True))


def zero_if_not_finite(a: Array) -> tuple[Array, Array]:
    """`a` with zeros for each matrix that holds NaN or infinity, and which matrices are finite."""
    finite = jnp.all(jnp.isfinite(a), (-2, -1))
    return jnp.where(finite[..., None, None], a, 0), finite


def nan_unless(ok: Array, result: Array) -> Array:
    """Fill the results of the matrices that failed with NaN, as JAX does."""
    nan = complex(jnp.nan, jnp.nan) if is_complex(result) else jnp.nan
    return jnp.where(jnp.expand_dims(ok, range(ok.ndim, result.ndim)), result, nan)
