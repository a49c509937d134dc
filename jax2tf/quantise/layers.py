"""Quantising one layer's weights, and estimating the error that this gives its own results.

A layer's sampled inputs are shaped [row, tap, channel], where a dense layer has one tap.
"""

import numpy as np

from jax2tf.quantise import rounding
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import BITS, CALIBRATED, HALF
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser

_MOST_CHANNELS_COMPARED, _MOST_ROWS_COMPARED = 256, 256
_LARGEST_RELATIVE_NORM = 3
# GPTQ's time grows with the cube of this.
_WIDEST_FOR_GPTQ = 5000
Span = tuple[float, float]


def clip_norms(inputs: np.ndarray) -> np.ndarray:
    """Shorten the few rows, such as a text's first token, that are long enough to decide all."""
    norms = np.sqrt(np.square(inputs).sum((1, 2), keepdims=True)) + 1e-30
    factors = np.minimum(1, _LARGEST_RELATIVE_NORM * np.quantile(norms, 0.75) / norms)
    return np.asarray(inputs * factors.astype(inputs.dtype))


def sampled_channels(count: int, groups: int) -> slice:
    """Enough of a layer's output channels to estimate its error."""
    return slice(None, None, -(-count // _MOST_CHANNELS_COMPARED) if groups == 1 else 1)


def apply(inputs: np.ndarray, matrix: np.ndarray, groups: int) -> np.ndarray:
    """The layer's results, as [row, channel]."""
    count, taps, _ = inputs.shape
    by_group = inputs.reshape(count, taps, groups, -1).transpose(2, 0, 1, 3)
    results = by_group.reshape(groups, count, -1) @ matrix.reshape(groups, -1, matrix.shape[1]).mT
    return np.reshape(results.transpose(1, 0, 2), (count, -1))


def quantise(
    matrix: np.ndarray, precision: str, inputs: np.ndarray | None, policy: Policy, *, fit: bool
) -> QuantisedMatrix:
    """Round to int4 or int8. With `fit`, GPTQ keeps the results on `inputs` as they are."""
    if inputs is not None:
        inputs = clip_norms(inputs).reshape(len(inputs), -1)
    is_int4 = BITS[precision] == 4
    nearest = rounding.by_block(matrix, inputs, policy) if is_int4 else rounding.by_channel(matrix)
    # A grouped convolution reads only some of each row.
    if not fit or inputs is None or inputs.shape[1] != matrix.shape[1]:
        return nearest
    is_worth_it = is_int4 or matrix.shape[1] <= _WIDEST_FOR_GPTQ
    return rounding.gptq(matrix, inputs, nearest) if is_worth_it else nearest


def round_tensor(x: np.ndarray, dtype: str, span: Span | None = None) -> np.ndarray:
    """Floats after a round trip through float16, or through integers with one scale for all."""
    if dtype == HALF:
        return x.astype(dtype).astype(np.float32)
    quantiser = Quantiser.for_range(*span or (float(x.min()), float(x.max())), np.dtype(dtype))
    return quantiser.dequantise(quantiser.quantise(x))


def _round_dynamically(inputs: np.ndarray, span: Span) -> np.ndarray:
    """A dense layer has a scale for each row, and a convolution one for the whole image."""
    if inputs.shape[1] > 1:
        return round_tensor(inputs, "int8", span)
    spans = inputs.max((1, 2), initial=0) - inputs.min((1, 2), initial=0)
    steps = spans[:, None, None] / 255 + 1e-30
    return np.asarray(np.rint(inputs / steps) * steps)


def squared_error(
    matrix: np.ndarray,
    rounded: np.ndarray,
    precision: str,
    inputs: np.ndarray | None,
    policy: Policy,
    groups: int = 1,
    span: Span | None = None,
) -> float:
    """The mean squared error of a layer's results over their variance; with no inputs, of weights.

    `span` is the calibrated range of the inputs, where they have one.
    """
    want, got = matrix, rounded
    if inputs is not None:
        span = span or (float(inputs.min()), float(inputs.max()))
        inputs = inputs[:: -(-len(inputs) // _MOST_ROWS_COMPARED)]
        inputs = inputs if precision in CALIBRATED else clip_norms(inputs)
        want = apply(inputs, matrix, groups)
        if precision in CALIBRATED:
            inputs = round_tensor(inputs, CALIBRATED[precision].name, span)
        elif precision in policy.dynamic:
            inputs = _round_dynamically(inputs, span)
        got = apply(inputs, rounded, groups)
    scale = np.var(want, dtype=np.float64) or np.mean(np.square(want), dtype=np.float64) or 1
    return float(np.mean(np.square(got - want), dtype=np.float64) / scale)
