"""JAX's private samplers, which are plain JAX functions behind a primitive."""

from typing import cast

import jax
import numpy as np
from jax._src.random import core as samplers
from jax._src.random import prng

from jax2tf.dims import Shape

PRNGImpl = prng.PRNGImpl


def sample_gamma(keys: jax.Array, a: jax.Array, log_space: bool) -> jax.Array:
    """What `random_gamma` computes from typed keys."""
    functions = vars(samplers)
    sample = functions.get("_gamma_impl_local") or functions["_gamma_impl"]
    return cast(jax.Array, sample(keys, a, log_space=log_space, use_vmap=True))


def sample_poisson(keys: jax.Array, rate: jax.Array, dtype: np.dtype) -> jax.Array:
    """What `random_poisson` computes from typed keys."""
    return cast(jax.Array, vars(samplers)["_poisson_impl_local"](keys, rate, dtype=dtype))


def bit_streams(
    impl: PRNGImpl, key: jax.Array, bit_width: int, shape: Shape, count: int
) -> tuple[jax.Array, ...]:
    """What `random_bits` computes from the data of one key when it has `count` results."""
    return tuple(vars(prng)["_call_impl_random_bits"](impl, key, bit_width, shape, count))


def raw_streams(impl: PRNGImpl, key: jax.Array, shape: Shape) -> tuple[jax.Array, ...]:
    """What `raw_bits` computes from the data of one key."""
    return tuple(vars(prng)["_call_impl_raw_bits"](impl, key, shape))
