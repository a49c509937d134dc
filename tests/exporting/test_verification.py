"""Verification fails a wrong export and names the line; it passes an honest one."""

import inspect
import pickle

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import normal

import jax2tf
from jax2tf.exporting.verify.compare import difference
from jax2tf.ir.extensions import USERS_RULES

pytestmark = pytest.mark.any_jax

INPUTS = {"x": "float32[b,4]"}


@pytest.fixture
def replace_rule(monkeypatch):
    def replace(primitive, function):
        monkeypatch.setitem(USERS_RULES._handlers, primitive, [])
        jax2tf.rule(primitive)(function)

    return replace


def model(w, x):
    hidden = jnp.tanh(x @ w)
    wave = jax.jit(jnp.sin)(hidden)
    return {"y": jnp.exp(wave)}


def test_a_mismatch_names_the_first_equation_and_its_line(replace_rule, tmp_path):
    replace_rule("sin", lambda ctx, x, **params: tf.sin(x) * 1.01)
    with pytest.raises(jax2tf.VerificationError) as caught:
        jax2tf.export(model, normal(4, 3), tmp_path / "m", inputs=INPUTS)
    message, line = str(pickle.loads(pickle.dumps(caught.value))), inspect.getsourcelines(model)[1]
    assert "'y' of serving_default" in message and "diverges is sin at" in message
    assert f"test_verification.py:{line + 2}" in message
    assert not list(tmp_path.iterdir())
    report = jax2tf.export(model, normal(4, 3), tmp_path / "m", inputs=INPUTS, tolerance=0.05)
    assert 1e-3 < report.max_error < 0.05 and not report.warnings


def test_a_fault_that_only_the_users_example_shows(replace_rule, tmp_path):
    replace_rule("sin", lambda ctx, x, **params: tf.sin(tf.minimum(x, 50)))
    examples = [{"x": np.full((1, 4), 60)}]
    with pytest.raises(jax2tf.VerificationError, match="on example 1"):
        jax2tf.export(lambda _, x: jnp.sin(x), None, tmp_path, inputs=INPUTS, examples=examples)


def test_a_near_tie_in_argmax_passes_with_a_warning(replace_rule, tmp_path):
    # Off by two units in the last place, as an honest kernel may be.
    replace_rule("sin", lambda ctx, x, **params: tf.sin(x) * (1 + 2.0**-22))
    inputs = {"x": "float32[3]", "y": "float32[3]"}
    x = np.float32([0.3, 0.5, 0.7])
    examples = [{"x": x, "y": np.asarray(jnp.sin(x)) + np.float32([-0.1, 0, 0.002])}]

    def choose(_, x, y):
        return jnp.stack([y, jnp.sin(x)]).argmax(0)

    report = jax2tf.export(choose, None, tmp_path / "m", inputs=inputs, examples=examples)
    assert report.warnings[0].startswith("1 of 3 values of 'output'")
    replace_rule("sin", lambda ctx, x, **params: tf.sin(x) * 1.01)
    with pytest.raises(jax2tf.VerificationError, match="diverges is sin"):
        jax2tf.export(choose, None, tmp_path / "n", inputs=inputs, examples=examples)


@pytest.mark.parametrize("dtype", [jnp.float32, pytest.param(jnp.bfloat16, marks=pytest.mark.slow)])
def test_many_decisions_and_samples_pass(dtype, tmp_path):
    def decide(w, x, seed):
        logits = jax.nn.gelu(x.astype(dtype) @ w[0]) @ w[1]
        token = jax.random.categorical(jax.random.key(seed), logits.astype(jnp.float32))
        return {"best": logits.argmax(-1), "token": token, "positive": logits > 0.5}

    weights = [(normal(32, 32, seed=seed) / 6).astype(dtype) for seed in (0, 1)]
    inputs = {"x": "float32[b,500,32]", "seed": "int32[]"}
    assert jax2tf.export(decide, weights, tmp_path, inputs=inputs).verified


def test_inputs_are_drawn_from_the_models_domain_or_nan_is_reported(tmp_path):
    report = jax2tf.export(lambda _, x: jnp.log(x), None, tmp_path / "a", inputs=INPUTS)
    assert not report.warnings
    report = jax2tf.export(lambda _, x: jnp.log(x - 5), None, tmp_path / "b", inputs=INPUTS)
    assert report.verified and "NaN" in report.warnings[0]
    report = jax2tf.export(lambda _, x: jnp.log(-1 - x * x), None, tmp_path / "c", inputs=INPUTS)
    assert not report.verified and "NaN" in report.warnings[0]


def test_sizes_are_found_for_a_model_that_needs_large_ones(tmp_path):
    report = jax2tf.export(
        lambda _, x: x[:, 100:].reshape(x.shape[0], -1, 4).sum(1),
        None,
        tmp_path,
        inputs={"x": "float32[b,4*t]"},
        constraints=["t >= 26", "t <= 27"],
    )
    assert "t=26" in report.verification and "t=27" in report.verification


def test_assume_finite_can_be_turned_off(tmp_path):
    def fn(w, x):
        hidden = jax.nn.relu(x @ w)
        pooled = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2), (1, 2), "VALID")
        return hidden, pooled, x.argmax(-1)

    examples = [{"x": np.float32([[1, np.nan, -np.inf, -np.inf], [np.nan, 1, 2, 3]])}]
    options = {"inputs": INPUTS, "examples": examples, "assume_finite": False}
    assert jax2tf.export(fn, normal(4, 3), tmp_path, **options).max_error < 1e-5


@pytest.mark.parametrize(
    ("got", "want", "error"),
    [
        ([1.0, 3.3], [1.0, 3.0], 0.06),
        ([-1e9, 1.2], [-1e9, 1.0], 0.1),  # A mask does not hide the other values.
        ([np.nan, np.inf], [np.nan, np.inf], 0),
        ([0.0], [np.nan], np.inf),
        ([np.nan], [0.0], np.inf),
        ([-np.inf], [np.inf], np.inf),
        ([2**62], [2**62 + 1], np.inf),
        ([1.0, 1.0], [1.0], np.inf),
        ([], [], 0),
        ([1e-8, 3.3e-8], [1e-8, 3e-8], 0.06),
    ],
)
def test_the_measure_of_error(got, want, error):
    assert difference(np.array(got), np.array(want)).relative == pytest.approx(error)
