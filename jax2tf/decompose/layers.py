"""What the passes recover or fuse, for targets and dtypes with no kernel for it."""

import numpy as np
from jax import Array, lax

from jax2tf.decompose.common import like, reshape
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


@decomposition("gelu")
def gelu(x: Array, *, approximate: bool) -> Array:
    if approximate:
        return x * (0.5 + 0.5 * lax.tanh(like(x, np.sqrt(2 / np.pi)) * (x + 0.044715 * x**3)))
    return 0.5 * x * lax.erfc(-x * like(x, np.sqrt(0.5)))
