"""Rounding floats to integers and scales. A matrix has a row for each of a layer's outputs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg

from jax2tf import dtypes
from jax2tf.quantise.policy import Policy

_ELEMENTS_AT_ONCE, _ROWS_AT_ONCE = 2**18, 4096
_FLOAT16 = np.finfo(np.float16)
# Tried in turn for each int4 block: where its largest weight would lie, were it not clipped to 7.
_CLIPPING_POINTS = (7.0, 7.4, 7.8, 8.2, 8.7, 9.4)
_LEAST_DAMPING = 0.003
# The relative error of a few multiplications and divisions in float32.
_FLOAT32_NOISE = 2**-21


class Quantiser(NamedTuple):
    """Affine quantisation of a whole tensor: a quantised `q` means `(q - zero_point) * scale`."""

    scale: float
    zero_point: int
    dtype: np.dtype

    @classmethod
    def for_range(cls, low: float, high: float, dtype: np.dtype) -> Self:
        """One that covers the range and holds zero exactly, so that padding stays zero."""
        low, high, limits = min(low, 0.0), max(high, 0.0), np.iinfo(dtype)
        if dtype == np.int16:
            return cls(float(np.float32(max(-low, high, 1e-8) / limits.max)), 0, dtype)
        scale = float(np.float32(max((high - low) / 255, 1e-12)))
        return cls(scale, round(limits.min - low / scale), dtype)

    def quantise(self, x: np.ndarray) -> np.ndarray:
        limits, steps = np.iinfo(self.dtype), np.rint(x.astype(np.float32) / self.scale)
        return np.asarray(np.clip(steps + self.zero_point, limits.min, limits.max), self.dtype)

    def dequantise(self, q: np.ndarray) -> np.ndarray:
        return np.asarray((q.astype(np.float32) - self.zero_point) * self.scale, np.float32)


class QuantisedMatrix(NamedTuple):
    """Symmetrically quantised weights. The values are int8, even where they have 4 bits."""

    values: np.ndarray
    # For each row, one scale, or one for each of its blocks.
    scales: np.ndarray
    bits: int = 8

    def dequantise(self, rows: slice = slice(None)) -> np.ndarray:
        values, scales = self.values[rows], self.scales[rows]
        return np.reshape(values.reshape(*scales.shape, -1) * scales[..., None], values.shape)


def row_chunks(matrix: np.ndarray) -> Iterator[slice]:
    """Slices of so few rows that the work on them stays in the processor's cache."""
    step = max(_ELEMENTS_AT_ONCE // matrix.shape[1], 1)
    return (slice(start, start + step) for start in range(0, len(matrix), step))


def fits_float16(array: np.ndarray) -> bool:
    """Whether its largest magnitude is in float16's normal range, which a mask's is not."""
    largest = np.maximum(-np.float32(array.min()), np.float32(array.max()))
    return bool(largest == 0 or _FLOAT16.smallest_normal <= largest <= _FLOAT16.max)


def by_channel(matrix: np.ndarray) -> QuantisedMatrix:
    """Round to the nearest int8, with a scale for each row."""
    largest = np.maximum(matrix.max(1, keepdims=True), -matrix.min(1, keepdims=True))
    scales = np.maximum(largest.astype(np.float32) / 127, np.float32(1e-20))
    values = np.empty(matrix.shape, np.int8)
    for rows in row_chunks(matrix):
        values[rows] = np.rint(matrix[rows] / scales[rows])
    return QuantisedMatrix(values, scales)


def by_block(matrix: np.ndarray, inputs: np.ndarray | None, policy: Policy) -> QuantisedMatrix:
    """Round to the nearest int4, with the scale for each block that suits the layer's inputs."""
    size = policy.block_size
    energy = np.ones(matrix.shape[1], np.float32) if inputs is None else _energy(inputs)
    values = np.empty(matrix.shape, np.int8)
    scales = np.empty((len(matrix), matrix.shape[1] // size), np.float32)
    for rows in row_chunks(matrix):
        # With the place in the block first, a reduction over it runs along whole vectors.
        blocks = np.ascontiguousarray(
            matrix[rows].reshape(-1, scales.shape[1], size).transpose(2, 0, 1)
        )
        scales[rows] = _best_scales(blocks, energy.reshape(-1, size).T[:, None], policy)
        values[rows] = _to_int4(blocks / scales[rows]).transpose(1, 2, 0).reshape(-1, energy.size)
    return QuantisedMatrix(values, scales, 4)


def _to_int4(x: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(x, out=x), -8, 7, out=x)


def _energy(inputs: np.ndarray) -> np.ndarray:
    """Each column's relative mean square, with a floor: a silent one may not stay so."""
    energy = np.mean(np.square(inputs), 0)
    return np.asarray((energy + 0.1 * np.median(energy) + 1e-20) / (energy.mean() + 1e-20))


def _best_scales(blocks: np.ndarray, energy: np.ndarray, policy: Policy) -> np.ndarray:
    # int4 has one more value below zero than above.
    largest = np.maximum(blocks.max(0), blocks.min(0) * (-7 / 8))
    choices = np.stack([largest / point for point in _CLIPPING_POINTS])
    choices = np.clip(choices, _FLOAT16.smallest_subnormal, 2**15)
    for dtype in policy.block_scale_dtypes:
        choices = choices.astype(dtype).astype(np.float32)
    losses = []
    for scales in choices:
        errors = _to_int4(blocks / scales) * scales - blocks
        losses.append((np.square(errors, out=errors) * energy).sum(0))
    return np.take_along_axis(choices, np.argmin(losses, 0)[None], 0).squeeze(0)


def _feedback(inputs: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The columns from the quietest to the loudest, and what each takes of the louder ones' errors.

    That is the Cholesky factor, with a unit diagonal, of the inputs' second moments. They are
    shrunk (Ledoit and Wolf), so that few are not overfitted. One square matrix is worked in place.
    """
    sizes = np.sqrt(_energy(inputs)).astype(np.float64)
    order = np.argsort(sizes)
    unit = (inputs / sizes)[:, order]
    unit /= np.sqrt(np.mean(np.square(unit))) + 1e-30
    (count, width), moments = unit.shape, unit.T @ unit
    moments /= count
    squares = np.vdot(moments, moments)
    noise = (np.mean(np.square(unit).sum(1) ** 2) - squares) / count
    share = noise / (max(squares - 2 * np.trace(moments) + width, 0) + 1e-30)
    share = np.clip(max(share, width / (width + 8 * count)), _LEAST_DAMPING, 1)
    moments *= 1 - share
    moments[np.diag_indices(width)] += share
    factor = linalg.cholesky(moments.T, lower=True, overwrite_a=True, check_finite=False)
    factor *= sizes[order, None]
    factor /= np.diag(factor).copy()
    return order, factor.astype(np.float32)


def gptq(matrix: np.ndarray, inputs: np.ndarray, nearest: QuantisedMatrix) -> QuantisedMatrix:
    """Round again on `nearest`'s scales, in place, so that quiet columns offset loud ones."""
    (values, scales, bits), (order, feedback) = nearest, _feedback(inputs)
    blocks = order // (matrix.shape[1] // scales.shape[1])
    for start in range(0, len(matrix), _ROWS_AT_ONCE):
        rows = slice(start, start + _ROWS_AT_ONCE)
        steps = np.ascontiguousarray(scales[rows].T)
        columns = np.ascontiguousarray(matrix[rows].T[order])
        targets = columns.copy()
        _round_columns(columns, targets, [steps[block] for block in blocks], feedback, bits)
        values[rows] = targets.astype(np.int8)[np.argsort(order)].T
    return nearest


def _round_columns(
    columns: np.ndarray,
    targets: np.ndarray,
    steps: Sequence[np.ndarray],
    feedback: np.ndarray,
    bits: int,
) -> None:
    """Turn `targets` into integers, last first, and `columns` into what those leave of them.

    By halves, so that most of the work is large matmuls.
    """
    if len(columns) == 1:
        np.rint(targets / steps[0], out=targets)
        targets.clip(*((-8, 7) if bits == 4 else (-127, 127)), out=targets)
        columns -= targets * steps[0]
        return
    early, late = slice(len(columns) // 2), slice(len(columns) // 2, None)
    _round_columns(columns[late], targets[late], steps[late], feedback[late, late], bits)
    targets[early] += feedback[late, early].T @ columns[late]
    _round_columns(columns[early], targets[early], steps[early], feedback[early, early], bits)


def recover(matrix: np.ndarray, dtype: np.dtype) -> QuantisedMatrix | None:
    """Find the integers and scales again, of weights that were made from integers of `dtype`."""
    bits, width = max(dtypes.bits(dtype), 4), matrix.shape[1]
    for size in [width, *(n for n in (256, 128, 64, 32, 16) if n < width and width % n == 0)]:
        blocks = matrix.reshape(-1, size)
        for stored in dict.fromkeys([bits, 8]):
            if _exact_scales(blocks[:64], stored) is None:  # A quick test first.
                continue
            if (steps := _exact_scales(blocks, stored)) is not None:
                values = np.rint(blocks / steps).astype(np.int8).reshape(matrix.shape)
                return QuantisedMatrix(values, steps.reshape(len(matrix), -1), stored)
    return None


def _exact_scales(blocks: np.ndarray, bits: int) -> np.ndarray | None:
    """For each block, a scale that divides all its elements; None if a block has none."""
    top, largest = 2 ** (bits - 1), np.abs(blocks).max(1, keepdims=True)
    steps, pending = np.ones_like(largest), np.flatnonzero(largest)
    for multiple in (top - 1, top, *range(top - 2, 0, -1)):
        tried = largest[pending] / np.float32(multiple)
        multiples = blocks[pending] / tried
        is_whole = np.abs(multiples - np.rint(multiples)) <= _FLOAT32_NOISE * np.abs(multiples)
        fit = is_whole.all(1) & (multiples.max(1) < top - 0.5)
        steps[pending[fit]] = tried[fit]
        if not (pending := pending[~fit]).size:
            return steps
    return None
