"""Where the guard lets layers use fast kernels, and that it then spoils the right rows alone."""

import dataclasses

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import normal
from jax import lax

from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.targets import TENSORFLOW
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.passes.pipeline import lower

pytestmark = pytest.mark.any_jax

TARGET = dataclasses.replace(TENSORFLOW, assume_finite=True)
W, KERNEL = normal(4, 4) / 2, normal(3, 4, 4, seed=1) / 3
FLAGS = np.array([True, False, True])


def layer(x):
    """On [3, 6, 4]; the pooling drops NaN."""
    return nn.max_pool(nn.relu(x @ W), (2,), (2,))


def attend(h):
    return jax.nn.softmax(jnp.tanh(h) @ jnp.tanh(h).mT) @ h


def over_time(h):
    return lax.scan(lambda c, row: (jnp.tanh(c + row),) * 2, jnp.zeros((3, 4)), h.swapaxes(0, 1))


def channels_first(x):
    return nn.relu(lax.conv(x.mT, KERNEL.T, (1,), "SAME"))


GUARDED = {
    "flattened": lambda x, _: layer(x).reshape(3, -1),
    "rows joined and parted": lambda x, _: (layer(x).reshape(9, 4) @ W).reshape(3, 3, 4),
    "channels first": lambda x, _: channels_first(x).mean(2),
    "residual": lambda x, _: nn.relu(x + x @ W),
    "attention": lambda x, _: attend(layer(x)),
    "recurrent": lambda x, _: over_time(layer(x))[0],
    "resized": lambda x, _: jax.image.resize(layer(x), (3, 6, 4), "nearest"),
    "padded and joined": lambda x, _: jnp.concatenate(
        [jnp.pad(layer(x), [(0, 0), (1, 1), (0, 0)]), x], 1
    ),
    "ordered": lambda x, _: jnp.sort(layer(x), 1)[:, ::-1].cumsum(2),
    "best": lambda x, _: jnp.take_along_axis(h := layer(x), h.argmax(1, keepdims=True), 1),
    "cleaned first": lambda x, _: layer(jnp.where(x > 9, 0, x)),
}
EXACT = {
    "rolled": lambda x, _: jnp.roll(layer(x), 1, 0),
    "one row": lambda x, _: layer(x)[0],
    "summed down the batch": lambda x, _: layer(x).cumsum(0),
    "pairs of rows": lambda x, _: (h := layer(x)[:, 0]) @ h.T,
    "rows joined": lambda x, _: layer(x).reshape(9, 4),
    "mapped": lambda x, _: lax.map(jnp.tanh, layer(x)),
    "a class": lambda x, _: layer(x).argmax(2),
    "masked": lambda x, flags: jnp.where(flags[:, None, None], layer(x), 0),
    "picked": lambda x, flags: layer(x)[:, 2 * flags[0]],
    "a fallback": lambda x, flags: lax.cond(flags[1], jnp.sin, jnp.zeros_like, layer(x)),
    "tested": lambda x, _: jnp.isnan(layer(x)) * 1.0,
    "a loop's condition": lambda x, _: lax.while_loop(
        lambda h: h.sum() > 1, lambda h: h / 2, layer(x)
    ),
    "may overflow": lambda x, _: layer(x * 1e30),
    "largest floats for infinity": lambda x, _: layer(jnp.nan_to_num(x)),
}


def converted(fn):
    x = normal(3, 6, 4)
    x[1, 0, 0] = np.nan
    graph = lower(import_jaxpr(jax.make_jaxpr(fn)(x, FLAGS)), TARGET, frozen=True)
    (got,) = tf.function(lambda *xs: emit(graph, xs, TARGET, {}), autograph=False)(x, FLAGS)
    return {node.op for node in graph.walk()}, got.numpy(), np.asarray(fn(jnp.asarray(x), FLAGS))


@pytest.mark.parametrize("name", GUARDED)
def test_fast_kernels_behind_a_guard(name):
    ops, got, want = converted(GUARDED[name])
    assert "relu" in ops
    assert np.isnan(got[1]).all()
    np.testing.assert_allclose(got[::2], want[::2], 1e-5, 1e-5)


@pytest.mark.parametrize("name", EXACT)
def test_exact_kernels_where_a_guard_would_not_do(name):
    ops, got, want = converted(EXACT[name])
    assert "relu" not in ops
    np.testing.assert_allclose(got, want, 1e-5, 1e-5)


def test_rows_may_come_out_along_another_axis_or_be_summed():
    _, got, want = converted(lambda x, _: over_time(layer(x))[1])
    assert np.isnan(got[:, 1]).all()
    np.testing.assert_allclose(got[:, ::2], want[:, ::2], 1e-5, 1e-5)
    ops, got, _ = converted(lambda x, _: layer(x).mean(0))
    assert "relu" in ops and np.isnan(got).all()
