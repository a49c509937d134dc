"""The tensors that hold quantised weights, biases and activations, with their scales."""

import ml_dtypes
import numpy as np

from jax2tf.backends.common.subgraph import QuantisationParameters, Tensor
from jax2tf.quantise import rounding
from jax2tf.quantise.recipe import HALF, INT8
from jax2tf.quantise.result import QuantisedLayer
from jax2tf.quantise.rounding import QuantisedMatrix, Quantiser

INT4 = np.dtype(ml_dtypes.int4)
_LARGEST_BIAS = 2**30


def quantised_like(x: Tensor, quantiser: Quantiser) -> Tensor:
    """The counterpart of a float tensor on one scale and zero point. A constant is rounded."""
    scale, zero_point, dtype = quantiser
    quantisation = QuantisationParameters(np.array([scale], np.float32), zero_point)
    data = None if x.data is None else quantiser.quantise(x.data)
    return Tensor(x.shape, dtype, data, x.value, quantisation)


def quantiser_of(x: Tensor) -> Quantiser:
    """The scale and zero point of a tensor that `quantised_like` gave."""
    assert x.quantisation is not None
    return Quantiser(float(x.quantisation.scales[0]), x.quantisation.zero_point, x.dtype)


def quantised_weights(
    matrix: QuantisedMatrix, like: Tensor, *, channels_last: bool = False
) -> Tensor:
    """A constant in the shape of the float weights `like`, whose channels are the matrix's rows."""
    values = (matrix.values.T if channels_last else matrix.values).reshape(like.shape)
    scales = matrix.scales if matrix.scales.shape[1] > 1 else matrix.scales[:, 0]
    quantisation = QuantisationParameters(scales, axis=len(like.shape) - 1 if channels_last else 0)
    return Tensor(like.shape, INT4 if matrix.bits == 4 else INT8, values, None, quantisation)


def narrowed_constant(x: Tensor, precision: str) -> Tensor:
    """A float constant in float16, or in int8 with a scale per index of its last axis."""
    assert x.data is not None
    if precision == HALF:
        return Tensor(x.shape, np.dtype(np.float16), x.data)
    matrix = rounding.by_channel(x.data.reshape(-1, x.shape[-1]).T)
    return quantised_weights(matrix, x, channels_last=True)


def integer_weights_and_bias(
    layer: QuantisedLayer, bias: Tensor | None, input_quantiser: Quantiser
) -> tuple[QuantisedMatrix, Tensor]:
    """The constants of a layer that computes on integers.

    The bias has the scale of input times weight. Where it would overflow at that scale, the
    channel's weights are rounded again on a coarser one.
    """
    matrix, (input_scale, _, input_dtype) = layer.weights, input_quantiser
    amounts = np.zeros(len(matrix.values)) + layer.bias_correction
    amounts += 0 if bias is None else bias.data
    least = (np.abs(amounts)[:, None] / input_scale / _LARGEST_BIAS).astype(np.float32)
    if (least > matrix.scales).any():
        scales = np.maximum(least, matrix.scales)
        matrix = QuantisedMatrix(np.rint(matrix.dequantise() / scales).astype(INT8), scales)
    scales = matrix.scales[:, 0] * np.float32(input_scale)
    values = np.rint(amounts / scales).astype(np.int32 if input_dtype == INT8 else np.int64)
    return matrix, Tensor(values.shape, values.dtype, values, None, QuantisationParameters(scales))
