"""The ops that passes fuse, for targets and dtypes with no kernel for them."""

from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax, nn

from jax2tf.decompose.common import like, reshape
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _per_channel(vector: Array, x: Array) -> Array:
    return reshape(vector, *(1,) * (x.ndim - 1), *vector.shape)


@decomposition("bias_add")
def bias_add(x: Array, bias: Array) -> Array:
    return x + _per_channel(bias, x)


@decomposition("batch_norm")
def batch_norm(x: Array, scale: Array, offset: Array, mean: Array) -> Array:
    return (x - _per_channel(mean, x)) * _per_channel(scale, x) + _per_channel(offset, x)


@decomposition("avg_pool")
def average_pool(x: Array, *, sizes: Sequence[int], strides: Sequence[int], padding: str) -> Array:
    def total(y: Array) -> Array:
        window = (1, *sizes, 1), (1, *strides, 1)
        return jnp.asarray(lax.reduce_window(y, 0.0, lax.add, *window, padding))

    return total(x) / total(jnp.ones((1, *x.shape[1:-1], 1), x.dtype))


@decomposition("gelu")
def gelu(x: Array, *, approximate: bool) -> Array:
    if approximate:
        return x * (0.5 + 0.5 * lax.tanh(like(x, np.sqrt(2 / np.pi)) * (x + 0.044715 * x**3)))
    return 0.5 * x * lax.erfc(-x * like(x, np.sqrt(0.5)))


@decomposition("leaky_relu")
def leaky_relu(x: Array, *, slope: float) -> Array:
    return nn.leaky_relu(x, slope)


@decomposition("clip")
def clip(x: Array, *, low: float, high: float) -> Array:
    return jnp.clip(x, low, high)


@decomposition("resample")
def resample(x: Array, matrix: Array, *, axis: int) -> Array:
    return jnp.moveaxis(jnp.moveaxis(x, axis, -1) @ matrix, -1, axis)


decomposition("elu")(lambda x: nn.elu(x))
decomposition("hard_sigmoid")(lambda x: nn.hard_sigmoid(x))
decomposition("softplus")(lambda x: nn.softplus(x))
decomposition("log_softmax")(lambda x: nn.log_softmax(x))


def _row_mean(x: Array) -> Array:
    return kernel("mean", x, shape=x.shape[:-1], axes=(x.ndim - 1,))[..., None]


@decomposition("rms_norm")
def rms_norm(x: Array, scale: Array, *, epsilon: float) -> Array:
    return x * lax.rsqrt(_row_mean(x * x) + epsilon) * _per_channel(scale, x)


@decomposition("layer_norm")
def layer_norm(
    x: Array, scale: Array, bias: Array, *, epsilon: float, fast_variance: bool
) -> Array:
    mean = _row_mean(x)
    if fast_variance:
        variance = jnp.maximum(_row_mean(x * x) - mean * mean, 0)
    else:
        variance = _row_mean(jnp.square(x - mean))
    return bias_add((x - mean) * lax.rsqrt(variance + epsilon) * _per_channel(scale, x), bias)


@decomposition("attention")
def attention(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, *, scale: float, masked_value: float
) -> Array:
    # The query heads that share a key head are stacked as its rows.
    rows = (*k.shape[:2], q.shape[1] // k.shape[1] * q.shape[2])
    scores = reshape(reshape(q, *rows, q.shape[3]) @ k.mT, *q.shape[:3], k.shape[2])
    scores = jnp.where(mask, scores * scale + bias, masked_value)
    weights = kernel("softmax", scores, shape=scores.shape)
    return reshape(reshape(weights, *rows, k.shape[2]) @ v, *q.shape[:3], v.shape[3])
