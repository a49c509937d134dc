"""One weight in a precision, and what that does to its own layer's results."""

import numpy as np

from jax2tf.quantise import rounding
from jax2tf.quantise.recipe import BITS, CALIBRATED, HALF
from jax2tf.quantise.rounding import Grid, QuantisedMatrix

_MOST_CHANNELS_COMPARED, _MOST_ROWS_COMPARED = 256, 256
_LONGEST_ROW = 3
# The time grows with the cube of this.
_WIDEST_COMPENSATED = 5000


def evened(rows: np.ndarray) -> np.ndarray:
    """A few rows, as that of a text's first token, are so long that they would decide all."""
    lengths = np.sqrt(np.square(rows).sum((1, 2), keepdims=True)) + 1e-30
    return rows * np.minimum(1, _LONGEST_ROW * np.quantile(lengths, 0.75) / lengths).astype(
        rows.dtype
    )


def some_channels(count: int, groups: int) -> slice:
    return slice(None, None, -(-count // _MOST_CHANNELS_COMPARED) if groups == 1 else 1)


def product(rows: np.ndarray, matrix: np.ndarray, groups: int) -> np.ndarray:
    count, taps, _ = rows.shape
    by_group = (
        rows.reshape(count, taps, groups, -1).transpose(2, 0, 1, 3).reshape(groups, count, -1)
    )
    results = by_group @ matrix.reshape(groups, -1, matrix.shape[1]).mT
    return results.transpose(1, 0, 2).reshape(count, -1)


def coded(
    matrix: np.ndarray, level: str, rows: np.ndarray | None, *, quick: bool = False
) -> QuantisedMatrix:
    if rows is not None:
        rows = evened(rows).reshape(len(rows), -1)
    if BITS[level] == 4:
        return rounding.by_block(matrix, rows, compensate=not quick)
    # A grouped convolution reads only some of each row.
    fits = (
        rows is not None and not quick and rows.shape[1] == matrix.shape[1] <= _WIDEST_COMPENSATED
    )
    return rounding.by_channel(matrix, rows if fits else None)


def as_floats(matrix: np.ndarray, level: str) -> np.ndarray:
    """For the precisions that have no scale for each row."""
    if level == HALF:
        return matrix.astype(level).astype(np.float32)
    grid = Grid.spanning(float(matrix.min()), float(matrix.max()), np.dtype(np.uint8))
    return grid.numbers(grid.codes(matrix))


def _rounded_rows(rows: np.ndarray, level: str, span: tuple[float, float] | None) -> np.ndarray:
    if level in CALIBRATED or (level == "dynamic" and rows.shape[1] > 1):
        dtype = np.dtype(level if level in CALIBRATED else "int8")
        grid = Grid.spanning(*span or (float(rows.min()), float(rows.max())), dtype)
        return grid.numbers(grid.codes(rows))
    if level not in ("dynamic", "int4"):
        return rows
    steps = (rows.max((1, 2), initial=0) - rows.min((1, 2), initial=0))[:, None, None] / 255 + 1e-30
    return np.rint(rows / steps) * steps


def squared_error(
    matrix: np.ndarray,
    rounded: np.ndarray,
    level: str,
    rows: np.ndarray | None,
    groups: int = 1,
    span: tuple[float, float] | None = None,
) -> float:
    """Of the layer's results on these rows, over their variance; with no rows, of the weights."""
    want, got = matrix, rounded
    if rows is not None:
        span = span or (float(rows.min()), float(rows.max()))
        rows = rows[:: -(-len(rows) // _MOST_ROWS_COMPARED)]
        rows = rows if level in CALIBRATED else evened(rows)
        want = product(rows, matrix, groups)
        got = product(_rounded_rows(rows, level, span), rounded, groups)
    scale = np.var(want, dtype=np.float64) or np.mean(np.square(want), dtype=np.float64) or 1
    return float(np.mean(np.square(got - want), dtype=np.float64) / scale)
