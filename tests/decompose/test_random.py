"""Random numbers are JAX's, bit for bit."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import lax, random

import jax2tf
from jax2tf.decompose import generators

IMPLS = [
    "threefry2x32",
    "rbg",
    *(
        pytest.param(name, marks=pytest.mark.slow)
        for name in ("unsafe_rbg", "threefry4x32", "philox2x32", "philox4x32")
    ),
]


def data_of(tree):
    """Every leaf as a NumPy array, keys as their data."""
    return [
        np.asarray(random.key_data(leaf) if is_key(leaf) else leaf)
        for leaf in jax.tree.leaves(tree)
    ]


def is_key(leaf):
    return isinstance(leaf, jax.Array) and jnp.issubdtype(leaf.dtype, jax.dtypes.prng_key)


def assert_converts(function, *arguments, tolerance=0, **options):
    actual = jax2tf.convert(function, enable_xla=False, **options)(*arguments)
    for got, expected in zip(data_of(actual), data_of(function(*arguments)), strict=True):
        assert (got.dtype, got.shape) == (expected.dtype, expected.shape)
        np.testing.assert_allclose(got, expected, rtol=tolerance, atol=tolerance)


@pytest.mark.parametrize("algorithm", list(lax.RandomAlgorithm))
@pytest.mark.parametrize(
    ("shape", "dtype"), [((), np.uint32), ((3, 5, 3), np.uint32), ((3, 4), np.uint8)]
)
@pytest.mark.any_jax
def test_bit_generator_decomposition_carries_through_its_counter(algorithm, shape, dtype):
    state = jnp.array([5, 2**32 - 1, 2**32 - 2, 2**32 - 1], np.uint32)
    actual = generators.rng_bit_generator(state, shape=shape, dtype=dtype, algorithm=algorithm)
    for got, expected in zip(actual, lax.rng_bit_generator(state, shape, dtype, algorithm)):
        np.testing.assert_array_equal(got, expected, strict=True)


@pytest.mark.parametrize("dtype", [np.int8, np.uint16, np.int32, np.uint32])
@pytest.mark.any_jax
def test_mulhi_decomposition(dtype):
    info = np.iinfo(dtype)
    x, y = np.random.default_rng(0).integers(info.min, info.max, (2, 500), dtype, endpoint=True)
    np.testing.assert_array_equal(jax.jit(generators.mulhi)(x, y), lax.mulhi(x, y))


@pytest.mark.parametrize("impl", IMPLS)
def test_batches_of_keys(impl):
    def draw(seeds):
        keys = jax.vmap(lambda seed: random.key(seed, impl=impl))(seeds)
        keys = jax.vmap(random.fold_in)(jax.vmap(random.split)(keys)[:, 1], seeds)
        return keys, jax.vmap(lambda key: random.bits(key, (3, 5)))(keys)

    assert_converts(draw, np.array([0, 7, -1], np.int32))


def test_typed_key_as_input_output_and_loop_state():
    def walk(key):
        def step(key, _):
            key, subkey = random.split(key)
            return key, random.uniform(subkey, (2,))

        return lax.scan(step, key, length=3)

    assert_converts(walk, random.key(3))


@pytest.mark.parametrize("partitionable", [True, False])
def test_dynamic_shape(partitionable):
    with jax.threefry_partitionable(partitionable):
        assert_converts(
            lambda key, x: random.uniform(key, x.shape),
            random.PRNGKey(1),
            np.zeros((5, 3), np.float32),
            polymorphic_shapes=[None, "b, 3"],
        )


DISTRIBUTIONS = {
    "normal": lambda key: random.normal(key, (500,)),
    "bernoulli": lambda key: random.bernoulli(key, 0.3, (50,)),
    "randint": lambda key: random.randint(key, (50,), -5, 1000),
    "categorical": lambda key: random.categorical(key, jnp.arange(5.0), shape=(50,)),
    "permutation": lambda key: random.permutation(key, 20),
    "truncated_normal": lambda key: random.truncated_normal(key, -2, 2, (50,)),
    "gamma": lambda key: random.gamma(key, jnp.array([0.3, 1.0, 9.0]), (4, 3)),
    "poisson": lambda key: random.poisson(key, jnp.array([0.0, 2.0, 40.0]), (4, 3)),
}


@pytest.mark.parametrize(
    "name",
    [
        pytest.param(name, marks=[pytest.mark.slow] * (name not in ("normal", "randint")))
        for name in DISTRIBUTIONS
    ],
)
def test_distribution(name):
    # The bits are equal; log and erf_inv of them round differently.
    assert_converts(DISTRIBUTIONS[name], random.key(11), tolerance=1e-5)
