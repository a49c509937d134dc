"""Complex arithmetic and Fourier transforms from real parts, for runtimes with no complex dtype."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.decompose.common import is_complex, reshape, slice_axis, where
from jax2tf.dims import Dim
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

DECOMPOSITIONS = Table()

# Transforms up to the first length are one matmul; longer ones are factorised.
_LONGEST_DIRECT, _LARGEST_FACTOR = 512, 2048


def _lacks_complex(node: Node, target: Target) -> bool:
    values = node.inputs + node.outputs
    return dtypes.COMPLEX64 not in target.dtypes and any(is_complex(v.dtype) for v in values)


decomposition = functools.partial(DECOMPOSITIONS.add, when=_lacks_complex)


def _bilinear(
    multiply: Callable[[Array, ArrayLike], Array], x: Array, y: Array | np.ndarray
) -> Array:
    """Extend a bilinear function of real arrays, such as a matmul, to complex ones."""
    if not is_complex(x.dtype):
        return lax.complex(multiply(x, y.real), multiply(x, y.imag))
    if not is_complex(y.dtype):
        return lax.complex(multiply(x.real, y), multiply(x.imag, y))
    real = multiply(x.real, y.real) - multiply(x.imag, y.imag)
    return lax.complex(real, multiply(x.real, y.imag) + multiply(x.imag, y.real))


decomposition("mul")(lambda x, y: _bilinear(lax.mul, x, y))
decomposition("eq")(lambda x, y: (x.real == y.real) & (x.imag == y.imag))
decomposition("ne")(lambda x, y: (x.real != y.real) | (x.imag != y.imag))


@decomposition("conj")
def conjugate(z: Array, *, input_dtype: np.dtype | None = None) -> Array:
    return lax.complex(z.real, -z.imag) if is_complex(z.dtype) else NotImplemented


@decomposition("div")
def divide(x: Array, y: Array) -> Array:
    # Scaled, so that the squares neither overflow nor vanish.
    scale = lax.max(lax.abs(y.real), lax.abs(y.imag))
    real, imag = y.real / scale, y.imag / scale
    product, norm = x * lax.complex(real, -imag), real * real + imag * imag
    parts = (product.real, x.real), (product.imag, x.imag)
    return lax.complex(*(where(scale == 0, own, part / norm) / scale for part, own in parts))


@decomposition("dot_general")
def dot_general(
    lhs: Array,
    rhs: Array,
    *,
    dimension_numbers: lax.DotDimensionNumbers,
    precision: lax.PrecisionLike,
    preferred_element_type: np.dtype | None,
) -> Array:
    if preferred_element_type is not None and not is_complex(np.dtype(preferred_element_type)):
        return NotImplemented
    lhs, rhs = (x if is_complex(x.dtype) else x.astype(np.float32) for x in (lhs, rhs))
    if not (is_complex(lhs.dtype) or is_complex(rhs.dtype)):
        return lax.dot_general(lhs, rhs, dimension_numbers).astype(np.complex64)
    return _bilinear(lambda x, y: lax.dot_general(x, y, dimension_numbers), lhs, rhs)


def _roots_of_unity(rows: int, columns: int, order: int, sign: int) -> np.ndarray:
    powers = np.outer(np.arange(rows), np.arange(columns)) % order
    return np.exp(sign * 2j * np.pi * powers / order).astype(np.complex64)


def _dft(x: Array, sign: int, count: int) -> Array:
    """The first `count` terms of the unscaled DFT along the last axis, by Cooley and Tukey."""
    *batch, length = x.shape
    rows = max(n for n in range(1, math.isqrt(length) + 1) if length % n == 0)
    if rows == 1 and length > _LARGEST_FACTOR:
        raise NotImplementedError(
            f"its length has the large prime factor {length}; pad it to a power of two"
        )
    if rows == 1 or length <= _LONGEST_DIRECT:
        return _bilinear(jnp.matmul, x, _roots_of_unity(length, count, length, sign))
    columns = length // rows
    x = _dft(reshape(x, math.prod(batch), rows, columns).mT, sign, rows).mT
    x = _dft(x * _roots_of_unity(rows, columns, length, sign), sign, columns)
    return slice_axis(reshape(x.mT, *batch, length), len(batch), 0, count)


@decomposition("fft")
def fft(x: Array, *, fft_type: lax.FftType, fft_lengths: Sequence[Dim]) -> Array:
    if not dims.is_static(*fft_lengths):
        raise NotImplementedError(
            "its length is a dynamic dimension; fix it, or transform frames of a fixed size"
        )
    last, length = x.ndim - 1, fft_lengths[-1]
    inverse = fft_type in (lax.FftType.IFFT, lax.FftType.IRFFT)
    sign = 1 if inverse else -1
    if fft_type != lax.FftType.IRFFT:
        x = _dft(x, sign, length // 2 + 1 if fft_type == lax.FftType.RFFT else length)
    for axis in range(x.ndim - len(fft_lengths), last):
        x = jnp.moveaxis(_dft(jnp.moveaxis(x, axis, -1), sign, x.shape[axis]), -1, axis)
    if fft_type == lax.FftType.IRFFT:
        mirrored = lax.rev(lax.conj(slice_axis(x, last, 1, (length - 1) // 2)), (last,))
        x = _dft(lax.concatenate([x, mirrored], last), sign, length).real
    if not inverse:
        return x
    total = math.prod(fft_lengths)
    return lax.complex(x.real / total, x.imag / total) if is_complex(x.dtype) else x / total
