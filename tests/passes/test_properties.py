"""Random programs give JAX's answer, with the passes on and off."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import normal
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from jax import lax

from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.interop.conversion import convert_in_mode
from jax2tf.interop.program import Mode

# Each step takes the newest value, an earlier one and a generator. All values have a leading
# batch axis, which may be dynamic, and one to three more.
STEPS = {}


def step(function):
    STEPS[function.__name__] = function
    return function


def weights(rng, *shape):
    return rng.normal(size=shape).astype(np.float32) / 2


def some_axis(x, rng):
    return int(rng.integers(1, x.ndim))


def along(x, axis, rng):
    return weights(rng, *(n if i == axis else 1 for i, n in enumerate(x.shape)))


def pick(rng, *options):
    return options[rng.integers(len(options))]


def as_image(x):
    return x.reshape(x.shape + (1,) * (4 - x.ndim))


@step
def dense(x, earlier, rng):
    return x @ weights(rng, x.shape[-1], pick(rng, 1, 3, x.shape[-1]))


@step
def contraction(x, earlier, rng):
    axis = some_axis(x, rng)
    return jnp.tensordot(x, weights(rng, 3, x.shape[axis]), (axis, 1))


@step
def projections(x, earlier, rng):
    shared = weights(rng, x.shape[-1], 3)
    a, b, c = (x @ w + weights(rng, 3) for w in (shared, weights(rng, x.shape[-1], 3), shared))
    return jnp.tanh(a) * b - c * weights(rng, 3)


@step
def convolution(x, earlier, rng):
    x, layout = as_image(x), pick(rng, "NHWC", "NCHW")
    channels = x.shape[layout.index("C")]
    groups = pick(rng, 1, channels)
    kernel = weights(rng, pick(rng, 1, 3), 2, channels // groups, groups * pick(rng, 1, 2))
    strides, numbers = pick(rng, (1, 1), (2, 2), (1, 2)), (layout, "HWIO", layout)
    y = lax.conv_general_dilated(
        x, kernel, strides, "SAME", dimension_numbers=numbers, feature_group_count=groups
    )
    axis = pick(rng, layout.index("C"), layout.index("C"), 2)
    return pick(rng, y, y * along(y, axis, rng) + along(y, axis, rng))


@step
def pool(x, earlier, rng):
    window = pick(rng, (1, 2, 2, 1), (1, 1, 3, 2))
    start, operation = pick(rng, (0.0, lax.add), (-np.inf, lax.max))
    return lax.reduce_window(as_image(x), start, operation, window, window, "SAME") / 4


@step
def per_channel(x, earlier, rng):
    w = along(x, pick(rng, x.ndim - 1, some_axis(x, rng)), rng)
    return pick(rng, x * w, x + w, w - x, x - w, x / (1 + abs(w)), (x - w) * w + 1, -x, x * 0.5)


@step
def activation(x, earlier, rng):
    kinds = (jax.nn.relu, jax.nn.relu6, jax.nn.gelu, jax.nn.silu, jnp.tanh, jnp.abs)
    return pick(rng, *kinds, lambda x: jax.nn.gelu(x, False), lambda x: jnp.clip(x, 0, 1))(x)


@step
def softmax(x, earlier, rng):
    axis = some_axis(x, rng)
    shifted = jnp.exp(x - x.max(axis, keepdims=True))
    near_miss = shifted / (shifted.sum(some_axis(x, rng), keepdims=True) + 1e-30)
    return pick(rng, jax.nn.softmax(x, axis), jax.nn.log_softmax(x, axis), near_miss)


@step
def normalise(x, earlier, rng):
    axis, other = pick(rng, -1, some_axis(x, rng)), pick(rng, -1, -1, 0)
    centred = x - x.mean(axis, keepdims=True)
    return centred * lax.rsqrt(x.var(other, keepdims=True) + 0.1) * along(x, x.ndim - 1, rng)


@step
def transpose(x, earlier, rng):
    return x.transpose(0, *rng.permutation(x.ndim - 1) + 1)


@step
def reshape(x, earlier, rng):
    sizes = [*map(int, rng.permutation(x.shape[1:])), 1]
    return x.reshape(x.shape[0], *sizes[: rng.integers(3)], -1)


@step
def rearrange(x, earlier, rng):
    axis = some_axis(x, rng)
    joined = jnp.concatenate([x, -x], axis)
    every_other = lax.slice_in_dim(joined, 1, None, 2, axis)
    return pick(rng, jnp.flip(x, axis), jnp.split(joined, 2, axis)[1], every_other, x.cumsum(axis))


@step
def reduce(x, earlier, rng):
    y = pick(rng, jnp.sum, jnp.max, jnp.mean)(x, some_axis(x, rng), keepdims=True)
    return pick(rng, y, x - y, jnp.broadcast_to(y, x.shape))


@step
def combine(x, earlier, rng):
    other = earlier if earlier.shape == x.shape else earlier.mean()
    return pick(rng, x + other, jnp.tanh(x) * other, jnp.maximum(x, other))


@step
def attend(x, earlier, rng):
    x = as_image(x)
    scores = jnp.einsum("bqhd,bkhd->bhqk", jnp.tanh(x), jnp.cos(x))
    return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(scores / 2), x)


@step
def recurrence(x, earlier, rng):
    x = x.reshape(x.shape[0], x.shape[1], -1)
    w, u, emit_state = weights(rng, x.shape[2], 3), weights(rng, 3, 3), pick(rng, True, False)

    def cell(state, row):
        h, dead = state
        new = jnp.tanh(row @ w + h @ (u * 0.5) + u[0])
        return (new, dead + 1), h if emit_state else new * row[:, :1]

    start = (jnp.zeros((x.shape[0], 3)), 0)
    (h, _), ys = lax.scan(cell, start, x.swapaxes(0, 1), reverse=pick(rng, True, False))
    return ys.swapaxes(0, 1) + h[:, None]


@step
def branch(x, earlier, rng):
    return lax.cond(
        jnp.asarray(x.shape[0]) > pick(rng, 1, 9), lambda: x * 2, lambda: x + earlier.mean()
    )


PROGRAMS = st.tuples(
    st.lists(st.integers(1, 4), min_size=1, max_size=3),
    st.lists(st.sampled_from(sorted(STEPS)), min_size=3, max_size=7),
    st.integers(0, 2**16),
    st.booleans(),
)


def check(program):
    sizes, names, seed, dynamic_batch = program

    def function(x):
        rng, values = np.random.default_rng(seed), [x]
        for name in names:
            values.append(STEPS[name](values[-1], pick(rng, *values), rng))
        # An intermediate result too, which a fusion must not swallow.
        return values[-1], pick(rng, *values)

    x = normal(3, *sizes, seed=seed)
    want = jax.jit(function)(x)
    spec = tf.TensorSpec([None if dynamic_batch else 3, *sizes])
    for optimise in (True, False):
        shapes = ["b, ..."] if dynamic_batch else None
        f = convert_in_mode(function, Mode(TENSORFLOW, optimise=optimise), shapes)
        got = tf.function(lambda x, f=f: f(x), input_signature=[spec], autograph=False)(x)
        for a, b in zip(got, want, strict=True):
            assert a.shape == b.shape
            # Rounding errors add up over seven layers, in proportion to the largest value.
            np.testing.assert_allclose(a, b, atol=2e-4 * max(1, np.abs(b).max()))


def seeded(examples):
    return settings(
        max_examples=examples,
        derandomize=True,
        database=None,
        deadline=None,
        suppress_health_check=list(HealthCheck),
    )


@seeded(8)
@given(PROGRAMS)
def test_random_programs(program):
    check(program)


@pytest.mark.slow
@seeded(300)
@given(PROGRAMS)
def test_many_random_programs(program):
    check(program)
