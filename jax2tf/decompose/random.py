"""Operations on PRNG keys, which arrive as their `uint32[..., *impl.key_shape]` data.

Batches are mapped with `vmap` exactly as JAX maps them: for the rbg generators, a mapped draw is
not the same as a draw per key.
"""

from collections.abc import Callable

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from jax2tf.dims import Shape
from jax2tf.frontend import compat_random
from jax2tf.frontend.compat_random import PRNGImpl
from jax2tf.frontend.trees import Function, Tree
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _vmap_leading(function: Function, rank: int) -> Function:
    for _ in range(rank):
        function = jax.vmap(function)
    return function


def _for_each_key(function: Callable[[Array], Tree], keys: Array, impl: PRNGImpl) -> Tree:
    return _vmap_leading(function, keys.ndim - len(impl.key_shape))(keys)


@decomposition("random_seed")
def random_seed(seeds: Array, *, impl: PRNGImpl) -> Array:
    return _vmap_leading(impl.seed, seeds.ndim)(seeds)


@decomposition("random_split")
def random_split(keys: Array, *, shape: Shape, impl: PRNGImpl) -> Array:
    return _for_each_key(lambda key: impl.split(key, shape), keys, impl)


@decomposition("random_fold_in")
def random_fold_in(keys: Array, data: Array, *, impl: PRNGImpl) -> Array:
    key_rank = keys.ndim - len(impl.key_shape)
    if key_rank == 0:
        return _vmap_leading(lambda datum: impl.fold_in(keys, datum), data.ndim)(data)
    if data.ndim == 0:
        return _for_each_key(lambda key: impl.fold_in(key, data), keys, impl)

    def fold_rest(keys: Array, data: Array) -> Array:
        return random_fold_in(keys, data, impl=impl)

    if keys.shape[0] == data.shape[0]:
        return jax.vmap(fold_rest)(keys, data)
    if keys.shape[0] == 1:
        return jax.vmap(fold_rest, (None, 0))(keys[0], data)
    return jax.vmap(fold_rest, (0, None))(keys, data[0])


@decomposition("random_bits")
def random_bits(
    keys: Array, *, bit_width: int, shape: Shape, impl: PRNGImpl, num_streams: int = 1
) -> list[Array]:
    def draw(key: Array) -> list[Array]:
        if num_streams == 1:
            return [impl.random_bits(key, bit_width, shape)]
        return list(compat_random.bit_streams(impl, key, bit_width, shape, num_streams))

    return _for_each_key(draw, keys, impl)


@decomposition("raw_bits")
def raw_bits(keys: Array, *, shape: Shape, impl: PRNGImpl) -> list[Array]:
    return list(_for_each_key(lambda key: compat_random.raw_streams(impl, key, shape), keys, impl))


def _typed(keys: Array, impl: PRNGImpl) -> Array:
    return jax.random.wrap_key_data(keys, impl=impl)


@decomposition("random_gamma")
def random_gamma(keys: Array, a: Array, *, log_space: bool, impl: PRNGImpl) -> Array:
    if 0 in a.shape:
        return a
    return compat_random.sample_gamma(_typed(keys, impl), a, log_space)


@decomposition("random_poisson")
def random_poisson(keys: Array, rate: Array, *, dtype: np.dtype, impl: PRNGImpl) -> Array:
    if 0 in rate.shape:
        return jnp.zeros(rate.shape, dtype)
    return compat_random.sample_poisson(_typed(keys, impl), rate, dtype)
