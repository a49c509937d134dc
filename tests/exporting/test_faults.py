"""Weights that cannot be right, sizes past the limits, interrupts, and libraries' own checks."""

import gc
import os
import signal
import weakref

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import lineax
import numpy as np
import optimistix
import pytest
import tensorflow as tf
from helpers import assert_trees_close, needing, normal
from jax.experimental import checkify

import jax2tf
from jax2tf import InputError
from jax2tf.backends.common import atomic
from jax2tf.interop import gradients

X, W = normal(2, 4), normal(4, 4)
INPUTS = {"x": "f32[b,4]"}
SLOW = pytest.mark.slow


def dense(p, x):
    return x @ p["w"]


def nested(depth):
    tree = W
    for _ in range(depth):
        tree = [tree]
    return tree


@pytest.mark.parametrize(
    ("fn", "params", "message"),
    [
        (dense, {"w": W * np.nan}, "weight w is NaN throughout"),
        (dense, {"w": np.where(W > 1, np.nan, W)}, r"weight w \(NaN in"),
        (lambda p, x: x * p["n"], {"n": np.int64([1, 2, 3, 2**40])}, "weight n .*int32"),
        (lambda _, x: jnp.zeros((10**6, 10**6)) + x[0, 0], None, "limit is 2 GiB"),
        (lambda _, x: x, nested(2000), "nested"),
        (dense, {"w": normal(3, 4)}, "input 'x'"),
    ],
)
@pytest.mark.any_jax
def test_it_stops_before_anything_is_written(fn, params, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jax2tf.export(fn, params, tmp_path / "m", inputs=INPUTS)
    assert not list(tmp_path.iterdir())


def test_a_loop_over_the_weights_keeps_the_users_order(tmp_path):
    def fn(params, x):
        for w in params.values():
            x = jnp.tanh(x @ w)
        return x

    params = {f"layer_{n}": normal(4, 4, seed=n) for n in (2, 10, 1)}
    jax2tf.export(fn, params, tmp_path, inputs=INPUTS)
    assert_trees_close(tf.saved_model.load(tmp_path)(X), fn(params, X))


@pytest.mark.any_jax
def test_output_keys_that_no_signature_can_have(tmp_path):
    report = jax2tf.export(lambda _, x: {"größe": x, "类": {7: -x}}, None, tmp_path, inputs=INPUTS)
    assert len(report.signatures["serving_default"]["outputs"]) == 2
    assert any("größe" in text for text in report.warnings)


class Finaliser:
    def __del__(self):
        os.kill(os.getpid(), signal.SIGINT)
        sum(range(1000))


@pytest.mark.filterwarnings("ignore::pytest.PytestUnraisableExceptionWarning")
@pytest.mark.any_jax
def test_an_interrupt_that_a_finaliser_swallows_still_stops_the_export(tmp_path):
    def progress(step):
        if step.startswith("Verifying"):
            Finaliser()

    with pytest.raises(KeyboardInterrupt):
        jax2tf.export(dense, {"w": W}, tmp_path / "m", inputs=INPUTS, progress=progress)
    assert not list(tmp_path.iterdir())


@pytest.mark.any_jax
def test_a_late_interrupt_says_that_the_export_is_in_place(tmp_path, monkeypatch):
    monkeypatch.setattr(atomic, "sync", lambda path: signal.raise_signal(signal.SIGINT))
    with pytest.raises(KeyboardInterrupt, match="put in place"):
        jax2tf.export(dense, {"w": W}, tmp_path / "m", inputs=INPUTS)
    assert_trees_close(tf.saved_model.load(tmp_path / "m")(X), X @ W)


def test_closed_over_weights_go_with_their_function():
    weights = normal(512, 512)
    alive = weakref.ref(weights)
    function = tf.function(jax2tf.convert(lambda x, w=weights: x @ w), autograph=False)
    function(normal(1, 512))
    del function, weights
    jax.clear_caches()
    gc.collect()
    assert alive() is None


def test_a_static_shape_stays_static():
    function = jax2tf.convert(
        lambda x: jnp.concatenate([x, x]).ravel(), polymorphic_shapes=["b, 4"]
    )
    traced = tf.function(function, autograph=False).get_concrete_function(tf.TensorSpec([3, 4]))
    assert traced.outputs[0].shape == (24,)


def positive_by_checkify(_, x):
    checkify.check((x > 0).all(), "must be positive")
    return jnp.log(x)


def positive_by_equinox(_, x):
    return jnp.log(eqx.error_if(x, x <= 0, "must be positive"))


@pytest.mark.parametrize("fn", [positive_by_checkify, positive_by_equinox])
@pytest.mark.parametrize("to", ["savedmodel", needing("tflite")])
def test_a_check_is_kept(fn, to, tmp_path):
    report = jax2tf.export(fn, None, tmp_path / "m", inputs=INPUTS, to=to)
    assert report.verified
    assert not any("must be positive" in text for text in report.warnings)
    assert ("GATHER_ND" if to == "tflite" else "Assert") in report.op_counts
    if to == "savedmodel":
        with pytest.raises(tf.errors.InvalidArgumentError, match="must be positive"):
            tf.saved_model.load(report.path)(-abs(X))


def test_a_checkified_function_and_a_logging_callback(tmp_path):
    def fn(_, x):
        jax.debug.callback(lambda x: None, x)
        return positive_by_checkify(_, x)

    report = jax2tf.export(checkify.checkify(fn), None, tmp_path, inputs=INPUTS)
    assert report.verified and any("callback" in text for text in report.warnings)


def ode(_, x):
    term = diffrax.ODETerm(lambda t, y, _: -y)
    return diffrax.diffeqsolve(term, diffrax.Tsit5(), 0.0, 1.0, 0.1, x).ys


def linear_solve(_, x):
    return lineax.linear_solve(
        lineax.MatrixLinearOperator(jnp.asarray(W) + 5 * jnp.eye(4)), x
    ).value


def root(_, x):
    return optimistix.root_find(
        lambda y, x: y**3 + y - x, optimistix.Newton(1e-5, 1e-5), x, x
    ).value


@pytest.mark.parametrize("fn", [linear_solve, *(pytest.param(x, marks=SLOW) for x in (ode, root))])
def test_solvers_with_checks_of_their_own(fn, tmp_path):
    assert jax2tf.export(fn, None, tmp_path, inputs={"x": X[0]}).verified


def recurrent(p, state, x):
    total = jnp.tanh(state["total"] + dense(p, x).mean(0) * state["count"])
    return total, {"total": total, "count": state["count"] + 1}


STATE = {"total": normal(W.shape[1]), "count": 1}


@pytest.mark.parametrize(
    ("fn", "options"),
    [
        pytest.param(dense, {}, marks=SLOW),
        (recurrent, {"state": STATE}),
        pytest.param(recurrent, {"state": STATE, "jit_compile": True}, marks=SLOW),
        pytest.param(recurrent, {"state": STATE, "explicit_state": True}, marks=SLOW),
    ],
)
@pytest.mark.any_jax
def test_a_trainable_exports_gradient_is_verified(fn, options, tmp_path, monkeypatch):
    options = {"inputs": INPUTS, "trainable": True, **options}
    report = jax2tf.export(fn, {"w": W / 4}, tmp_path / "right", **options)
    assert report.verified and not report.warnings
    cotangent = gradients._cotangent
    monkeypatch.setattr(gradients, "_cotangent", lambda *args: 2 * cotangent(*args))
    with pytest.raises(jax2tf.VerificationError, match="the gradient of w"):
        jax2tf.export(fn, {"w": W / 4}, tmp_path / "wrong", **options)


def test_ops_carry_their_scopes(tmp_path):
    def fn(p, x):
        with jax.named_scope("encoder"):
            return jnp.tanh(dense(p, x))

    jax2tf.export(fn, {"w": W}, tmp_path, inputs=INPUTS)
    assert b"encoder/Tanh" in (tmp_path / "saved_model.pb").read_bytes()
