"""Whole models with a dynamic batch, on every runtime, against JAX."""

import functools
import itertools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from helpers import assert_matches_jax, each_format, normal
from jax.experimental.ode import odeint
from models import MODELS
from pretrained_models import PRETRAINED

import jax2tf


@functools.cache
def built(name):
    return MODELS[name]()


# The formats on which a model is tried without --slow.
QUICK = {
    "linen_cnn": ["savedmodel", "tflite", "tfjs"],
    "nnx_attention": ["savedmodel", "tflite", "tfjs", "onnx"],
    "unet": ["tflite", "tfjs"],
    "bilstm": ["tflite"],
    "graph_network": ["savedmodel", "tfjs"],
    "haiku_cnn": ["tflite"],
    "sampler": ["savedmodel"],
}


def models_and_formats():
    for name, form in itertools.product(MODELS, each_format()):
        slow = [] if form.values[0] in QUICK.get(name, ()) else [pytest.mark.slow]
        yield pytest.param(name, *form.values, marks=[*form.marks, *slow])


@pytest.mark.parametrize(("name", "to"), [*models_and_formats()])
def test_model_gives_jaxs_answer(name, to, tmp_path):
    fn, params, inputs = built(name)
    # An export runs on its own runtime at two batch sizes, and raises if it differs from JAX.
    report = jax2tf.export(fn, params, tmp_path / "model", inputs=inputs, to=to, tolerance=1e-4)
    assert report.verified, report.verification
    assert not [op for op in report.op_counts if op.startswith("Xla")]


def test_odeint():
    def solve(start):
        return odeint(
            lambda y, t: jnp.sin(t) - y**3, start, jnp.linspace(0, 2, 4), rtol=1e-6, atol=1e-6
        )

    # The step sizes adapt to rounding, so the answers agree to the solver's accuracy.
    assert_matches_jax(
        jax.vmap(solve), (normal(2, 3),), (normal(5, 3),), shapes=["b, 3"], tolerance=1e-4
    )


def test_optax_training_step():
    fn, variables, _ = built("linen_cnn")
    optimiser = optax.chain(
        optax.clip_by_global_norm(1.0), optax.sgd(0.1, momentum=0.9), optax.ema(0.5)
    )

    def step(params, state, images, labels):
        def loss(params):
            logits = fn({**variables, "params": params}, images)
            return optax.softmax_cross_entropy_with_integer_labels(logits, labels).mean()

        value, gradients = jax.value_and_grad(loss)(params)
        updates, state = optimiser.update(gradients, state)
        return value, optax.apply_updates(params, updates), state

    params = variables["params"]
    calls = [
        (params, optimiser.init(params), normal(b, 12, 12, 3), np.arange(b, dtype=np.int32))
        for b in (2, 5)
    ]
    assert_matches_jax(step, *calls, shapes=[None, None, "b, ...", "b"])


@pytest.mark.slow
@pytest.mark.parametrize("to", each_format())
@pytest.mark.parametrize("name", PRETRAINED)
def test_pretrained_model_gives_jaxs_answer(name, to, tmp_path):
    fn, params, options = PRETRAINED[name]()
    report = jax2tf.export(fn, params, tmp_path / "model", to=to, **options)
    assert report.verified, report.verification
    assert not [warning for warning in report.warnings if "differ from JAX's" in warning]
    # GPT-2's output layer reuses the embedding, which must not be stored twice.
    assert report.size_bytes < 1.05 * sum(x.nbytes for x in jax.tree.leaves(params))
