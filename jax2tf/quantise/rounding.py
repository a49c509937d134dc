"""Numbers as integer codes and scales. A matrix has a row for each channel of a layer's result."""

from collections.abc import Iterator
from typing import NamedTuple

import ml_dtypes
import numpy as np
from scipy import linalg

from jax2tf import dtypes

# The smallest for which runtimes have int4 kernels.
BLOCK = 32
_ELEMENTS_AT_ONCE = 2**18
_FLOAT16 = np.finfo(np.float16)
# Tried in turn: the code on which a block's largest weight would lie, were it not cut off.
_LARGEST_CODES = (7.0, 7.4, 7.8, 8.2, 8.7, 9.4)
_COLUMNS_AT_ONCE = 64
_LEAST_DAMPING = 0.003
# As a share of a number: what a few products and quotients in float32 round away.
_FLOAT32_NOISE = 2**-21


class Grid(NamedTuple):
    """A number is `(code - zero) * scale`."""

    scale: float
    zero: int
    dtype: np.dtype

    @classmethod
    def spanning(cls, low: float, high: float, dtype: np.dtype) -> "Grid":
        """Zero gets a code of its own, so that padding stays zero. In int16 that code is 0."""
        low, high, limits = min(low, 0.0), max(high, 0.0), np.iinfo(dtype)
        if dtype == np.int16:
            return cls(float(np.float32(max(-low, high, 1e-8) / limits.max)), 0, dtype)
        scale = float(np.float32(max((high - low) / 255, 1e-12)))
        return cls(scale, round(limits.min - low / scale), dtype)

    def codes(self, x: np.ndarray) -> np.ndarray:
        limits, steps = np.iinfo(self.dtype), np.rint(x.astype(np.float32) / self.scale)
        return np.asarray(np.clip(steps + self.zero, limits.min, limits.max), self.dtype)

    def numbers(self, codes: np.ndarray) -> np.ndarray:
        return np.asarray((codes.astype(np.float32) - self.zero) * self.scale, np.float32)


class QuantisedMatrix(NamedTuple):
    codes: np.ndarray
    # For each row, one scale, or one for each of its blocks.
    scales: np.ndarray
    bits: int = 8

    def numbers(self, rows: slice = slice(None)) -> np.ndarray:
        codes, scales = self.codes[rows], self.scales[rows]
        return (codes.reshape(*scales.shape, -1) * scales[..., None]).reshape(codes.shape)


def stretches(matrix: np.ndarray) -> Iterator[slice]:
    """Of so few rows that the work on them stays in the processor's cache."""
    step = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def fits_float16(array: np.ndarray) -> bool:
    """Masks hold infinities or huge numbers, beside which the other values would vanish."""
    largest = np.maximum(-np.float32(array.min()), np.float32(array.max()))
    return bool(largest == 0 or _FLOAT16.smallest_normal <= largest <= _FLOAT16.max)


def by_channel(matrix: np.ndarray, rows: np.ndarray | None = None) -> QuantisedMatrix:
    """In int8. `rows` are inputs of the layer, on which its results should stay as they are."""
    largest = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
    scales = np.maximum(largest.astype(np.float32) / 127, np.float32(1e-20))
    codes = np.empty(matrix.shape, np.int8)
    for part in stretches(matrix):
        codes[part] = np.rint(matrix[part] / scales[part])
    return (
        QuantisedMatrix(codes, scales)
        if rows is None
        else _compensated(matrix, rows, QuantisedMatrix(codes, scales))
    )


def _storable(scales: np.ndarray) -> np.ndarray:
    """A file has these in float16, and kernels hold them in bfloat16."""
    scales = np.clip(scales, _FLOAT16.smallest_subnormal, 2**15)
    return scales.astype(ml_dtypes.bfloat16).astype(np.float16).astype(np.float32)


def _nibbles(x: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(x, out=x), -8, 7, out=x)


def by_block(
    matrix: np.ndarray, rows: np.ndarray | None = None, *, compensate: bool = True
) -> QuantisedMatrix:
    """In int4."""
    energy = np.ones(matrix.shape[1], np.float32) if rows is None else _energy(rows)
    codes = np.empty(matrix.shape, np.int8)
    scales = np.empty((len(matrix), matrix.shape[1] // BLOCK), np.float32)
    for part in stretches(matrix):
        # With the place in the block first, a reduction over it runs along whole vectors.
        blocks = np.ascontiguousarray(
            matrix[part].reshape(-1, *scales.shape[1:], BLOCK).transpose(2, 0, 1)
        )
        scales[part] = _best_scales(blocks, energy.reshape(-1, BLOCK).T[:, None])
        codes[part] = _nibbles(blocks / scales[part]).transpose(1, 2, 0).reshape(codes[part].shape)
    nearest = QuantisedMatrix(codes, scales, 4)
    return _compensated(matrix, rows, nearest) if rows is not None and compensate else nearest


def _energy(rows: np.ndarray) -> np.ndarray:
    """By column. One that the examples left silent may not always be."""
    energy = np.mean(np.square(rows), 0)
    return (energy + 0.1 * np.median(energy) + 1e-20) / (energy.mean() + 1e-20)


def _best_scales(blocks: np.ndarray, energy: np.ndarray) -> np.ndarray:
    # There is one more code below zero than above.
    largest = np.maximum(blocks.max(0), blocks.min(0) * (-7 / 8))
    choices = np.stack([_storable(largest / code) for code in _LARGEST_CODES])
    losses = []
    for scales in choices:
        misses = _nibbles(blocks / scales) * scales - blocks
        losses.append((np.square(misses, out=misses) * energy).sum(0))
    return np.take_along_axis(choices, np.argmin(losses, 0)[None], 0)[0]


def _second_moments(rows: np.ndarray) -> np.ndarray:
    """Shrunk towards its diagonal as Ledoit and Wolf do, so that few rows are not overfitted."""
    sizes = np.sqrt(_energy(rows)).astype(np.float64)
    unit = rows / sizes
    unit /= np.sqrt(np.mean(np.square(unit))) + 1e-30
    (count, width), moments = unit.shape, unit.T @ unit / len(unit)
    noise = (np.mean(np.square(unit).sum(1) ** 2) - np.square(moments).sum()) / count
    share = noise / (np.square(moments - np.eye(width)).sum() + 1e-30)
    share = np.clip(max(share, width / (width + 8 * count)), _LEAST_DAMPING, 1)
    return ((1 - share) * moments + share * np.eye(width)) * np.outer(sizes, sizes)


def _compensated(matrix: np.ndarray, rows: np.ndarray, nearest: QuantisedMatrix) -> QuantisedMatrix:
    """GPTQ: the columns that are not yet rounded make up for the error of each one that is."""
    (codes, scales, bits), moments = nearest, _second_moments(rows)
    block, ends = matrix.shape[1] // scales.shape[1], (-8, 7) if bits == 4 else (-127, 127)
    order = np.argsort(-np.diag(moments))
    # The upper Cholesky factor of the inverse is the inverse of a factor in the opposite order.
    factor = linalg.cholesky(moments[np.ix_(order[::-1], order[::-1])], lower=True)[::-1, ::-1]
    spread = linalg.lapack.dtrtri(factor)[0].astype(np.float32)
    work, steps = np.ascontiguousarray(matrix.T[order]), np.ascontiguousarray(scales.T)
    for start in range(0, len(order), _COLUMNS_AT_ONCE):
        end = min(start + _COLUMNS_AT_ONCE, len(order))
        misses = np.empty_like(work[start:end])
        for i in range(start, end):
            column = work[i] - spread[start:i, i] @ misses[: i - start]
            step = steps[order[i] // block]
            work[i] = np.rint(column / step).clip(*ends)
            misses[i - start] = (column - work[i] * step) / spread[i, i]
        work[end:] -= spread[start:end, end:].T @ misses
    codes[:, order] = work.T
    return nearest


def recovered(matrix: np.ndarray, dtype: np.dtype) -> QuantisedMatrix | None:
    """The codes again, of weights that were integers of this dtype times scales."""
    bits, width = max(dtypes.bits(dtype), 4), matrix.shape[1]
    for size in [width, *(n for n in (256, 128, 64, 32, 16) if n < width and width % n == 0)]:
        blocks = matrix.reshape(-1, size)
        for stored in dict.fromkeys([bits, 8]):
            if (
                _steps(blocks[:64], stored) is not None
                and (steps := _steps(blocks, stored)) is not None
            ):
                codes = np.rint(blocks / steps).astype(np.int8).reshape(matrix.shape)
                return QuantisedMatrix(codes, steps.reshape(len(matrix), -1), stored)
    return None


def _steps(blocks: np.ndarray, bits: int) -> np.ndarray | None:
    top, largest = 2 ** (bits - 1), np.abs(blocks).max(1, keepdims=True)
    steps, pending = np.ones_like(largest), np.flatnonzero(largest)
    for code in (top - 1, top, *range(top - 2, 0, -1)):
        tried = largest[pending] / np.float32(code)
        multiples = blocks[pending] / tried
        is_whole = np.abs(multiples - np.rint(multiples)) <= _FLOAT32_NOISE * np.abs(multiples)
        fit = is_whole.all(1) & (multiples.max(1) < top - 0.5)
        steps[pending[fit]] = tried[fit]
        if not (pending := pending[~fit]).size:
            return steps
    return None
