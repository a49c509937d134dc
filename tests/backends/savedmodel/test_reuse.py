"""Trainable exports: the Reusable SavedModel interface, TF Hub and Keras 3."""

import flax.linen as nn
import jax
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from helpers import assert_trees_close, normal

import jax2tf

pytestmark = pytest.mark.any_jax

IMAGES = normal(32, 6, 6, 1)
TARGETS = np.stack([IMAGES[:, :3].mean((1, 2, 3)), IMAGES[:, 3:].mean((1, 2, 3))], axis=1)


class Network(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(use_running_average=True)(nn.Conv(4, (3, 3))(x)))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(2)(x.reshape(x.shape[0], -1))


@pytest.fixture(scope="module")
def variables():
    return jax.jit(Network().init)(jax.random.key(0), IMAGES)


@pytest.fixture(scope="module")
def path(variables, tmp_path_factory):
    folder, inputs = tmp_path_factory.mktemp("trainable"), {"image": "float32[b,6,6,1]"}
    return str(
        jax2tf.export(Network().apply, variables, folder, inputs=inputs, trainable=True).path
    )


def names(variables):
    return [variable.name.removesuffix(":0") for variable in variables]


def test_the_reusable_interface_and_flax_names(path, variables):
    loaded = tf.saved_model.load(path)
    trained = ["BatchNorm_0/bias", "BatchNorm_0/scale", "Conv_0/bias", "Conv_0/kernel"]
    trained = [f"params/{name}" for name in [*trained, "Dense_0/bias", "Dense_0/kernel"]]
    state = ["batch_stats/BatchNorm_0/mean", "batch_stats/BatchNorm_0/var"]
    assert names(loaded.trainable_variables) == trained
    assert names(loaded.variables) == state + trained
    assert list(loaded.regularization_losses) == []
    want = Network().apply(variables, IMAGES)
    for options in ({}, {"training": True}, {"training": False}):
        assert_trees_close(loaded(IMAGES, **options), want)


def test_the_gradient_is_jaxs_and_plain(path, variables):
    loaded = tf.saved_model.load(path)
    with tf.GradientTape() as tape:
        loss = tf.reduce_mean(loaded(IMAGES) ** 2)
    want = jax.jit(jax.grad(lambda v: (Network().apply(v, IMAGES) ** 2).mean()))(variables)
    got = tape.gradient(loss, list(loaded.trainable_variables))
    assert_trees_close(got, jax.tree.leaves(want["params"]))
    with open(f"{path}/saved_model.pb", "rb") as file:
        assert b"XlaCallModule" not in file.read()


def assert_it_learns(keras, layer):
    image = keras.Input((6, 6, 1))
    output = layer(image)
    model = keras.Model(image, output["output"] if isinstance(output, dict) else output)
    model.compile(optimizer=keras.optimizers.Adam(0.01), loss="mse")
    losses = model.fit(IMAGES, TARGETS, epochs=20, verbose=0).history["loss"]
    assert len(model.trainable_weights) == 6
    assert losses[-1] < losses[0] / 3
    return model


@pytest.mark.slow
def test_fine_tuning_through_tensorflow_hub(path, tmp_path):
    import tensorflow_hub as hub
    import tf_keras

    model = assert_it_learns(tf_keras, hub.KerasLayer(path, trainable=True))
    model.save(tmp_path / "tuned", include_optimizer=False)
    assert_trees_close(tf.saved_model.load(tmp_path / "tuned")(IMAGES), model(IMAGES))


def test_fine_tuning_in_keras_3(path):
    import keras

    assert_it_learns(keras, keras.layers.TFSMLayer(path, call_endpoint="serving_default"))


def test_quantised_weights_are_kept_and_not_trained(tmp_path):
    params = {"codes": np.arange(-3, 3).astype(jax.numpy.int4), "scale": np.ones(6, np.float32)}

    def fn(params, x):
        return x * params["codes"].astype(np.float32) * params["scale"]

    jax2tf.export(fn, params, tmp_path, inputs={"x": "f32[]"}, trainable=True)
    loaded = tf.saved_model.load(tmp_path)
    assert names(loaded.trainable_variables) == ["scale"]
    assert_trees_close(loaded(2.0), fn(params, 2.0))


@pytest.mark.parametrize("jit_compile", [pytest.param(False, marks=pytest.mark.slow), True])
def test_nnx_state_with_several_inputs(tmp_path, jit_compile):
    norm = nnx.BatchNorm(3, use_running_average=True, rngs=nnx.Rngs(0))
    graph, state = nnx.split(norm)

    def fn(state, x, y):
        return {"z": nnx.merge(graph, state)(x) * y}

    inputs = {"x": "f32[b,3]", "y": "f32[b,3]"}
    jax2tf.export(fn, state, tmp_path, inputs=inputs, trainable=True, jit_compile=jit_compile)
    loaded = tf.saved_model.load(tmp_path)
    assert names(loaded.variables) == ["bias", "mean", "scale", "var"]
    assert names(loaded.trainable_variables) == ["bias", "scale"]
    x, y = normal(2, 3), normal(2, 3, seed=1)
    with tf.GradientTape() as tape:
        outputs = loaded({"x": x, "y": y})
    assert_trees_close(outputs, fn(state, x, y))
    assert_trees_close(tape.gradient(outputs["z"], loaded.trainable_variables[0]), y.sum(0))
