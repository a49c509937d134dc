"""Modules and checkpoints, given to `export` and `check` from Python."""

import subprocess
import sys

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import pytest
import tensorflow as tf
from flax import nnx, serialization
from helpers import assert_trees_close, normal

import jax2tf
from jax2tf import Checkpoint, InputError

pytestmark = pytest.mark.any_jax

X, KEY = normal(3, 4), jax.random.key(0)


def served(fn, params, path, **options):
    report = jax2tf.export(fn, params, path, inputs={"x": "f32[b,4]"}, **options)
    loaded = tf.saved_model.load(path)
    return loaded.signatures["serving_default"](x=X)["output"], report


class Net(nnx.Module):
    def __init__(self, seed):
        rngs = nnx.Rngs(seed)
        self.dense, self.drop = nnx.Linear(4, 2, rngs=rngs), nnx.Dropout(0.5, rngs=rngs)

    def __call__(self, x):
        return self.drop(self.dense(x))


class Normed(nn.Module):
    @nn.compact
    def __call__(self, x):
        return nn.BatchNorm(use_running_average=True)(nn.Dense(2)(x))


def trained_linen():
    return jax.tree.map(lambda w: abs(normal(*w.shape)), Normed().init(KEY, X))


def test_nnx_in_training_mode_is_named_and_left_as_it_was(tmp_path):
    got, report = served(model := Net(0), None, tmp_path)
    assert_trees_close(got, model.dense(X))
    assert any("training mode" in x and "drop" in x for x in report.warnings)
    assert not model.drop.deterministic


def test_nnx_takes_other_weights(tmp_path):
    got, _ = served(Net(0), nnx.state(Net(1), nnx.Param), tmp_path)
    assert_trees_close(got, Net(1).dense(X))


@pytest.mark.parametrize("from_file", [pytest.param(False, marks=pytest.mark.slow), True])
def test_linen(from_file, tmp_path):
    (file := tmp_path / "w.msgpack").write_bytes(
        serialization.to_bytes(variables := trained_linen())
    )
    got, _ = served(Normed(), file if from_file else variables, tmp_path / "m")
    assert_trees_close(got, Normed().apply(variables, X))


def test_a_variable_that_the_checkpoint_lacks_stops_the_export(tmp_path):
    variables = {"params": trained_linen()["params"]}
    (file := tmp_path / "w.msgpack").write_bytes(serialization.to_bytes(variables))
    with pytest.raises(InputError, match=r"(?s)batch_stats.*ignore_missing=True"):
        served(Normed(), file, tmp_path / "m")
    got, _ = served(Normed(), Checkpoint(file, ignore_missing=True), tmp_path / "m")
    assert_trees_close(got, Normed().apply(Normed().init(KEY, X) | variables, X))


def test_equinox(tmp_path):
    model, other = (eqx.nn.MLP(4, 2, 8, 1, key=jax.random.key(n)) for n in range(2))
    eqx.tree_serialise_leaves(tmp_path / "w.eqx", other)
    assert_trees_close(served(model, None, tmp_path / "a")[0], jax.vmap(model)(X))
    assert_trees_close(served(model, tmp_path / "w.eqx", tmp_path / "b")[0], jax.vmap(other)(X))


def test_haiku(tmp_path):
    model = hk.transform(lambda x: hk.nets.MLP([8, 2])(x))
    params = model.init(KEY, X)
    assert_trees_close(served(model, params, tmp_path)[0], model.apply(params, None, X))


KERAS = """
import os, sys
os.environ["KERAS_BACKEND"] = "jax"
import jax2tf, keras, numpy as np
from ai_edge_litert.interpreter import Interpreter
layers = keras.layers
stack = [layers.Dense(8), layers.Dropout(0.5), layers.BatchNormalization()]
model = keras.Sequential([keras.Input([4]), *stack])
x = np.float32(np.arange(12).reshape(3, 4))
model(x, training=True)
jax2tf.export(model, None, sys.argv[1], inputs={"x": "f32[b,4]"}, to="tflite")
got = Interpreter(sys.argv[1]).get_signature_runner()(x=x)["output"]
np.testing.assert_allclose(got, model(x), atol=1e-4)
with np.testing.assert_raises_regex(jax2tf.InputError, r"'x'.*\\[b,5\\].* takes float32\\[b,4\\]"):
    jax2tf.check(model, None, inputs={"x": "f32[b,5]"})
"""


@pytest.mark.needs("tflite")
@pytest.mark.large_process
def test_keras(tmp_path):
    done = subprocess.run(
        [sys.executable, "-c", KERAS, tmp_path / "m"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr


def test_check_names_what_stands_in_each_formats_way():
    assert not any(jax2tf.check(Net(0), None, inputs={"x": X}).values())
    found = jax2tf.check(lambda _, z: z * 1j, None, inputs={"z": X})
    assert found["savedmodel"] == () and "complex64" in found["tflite"][0].reason
