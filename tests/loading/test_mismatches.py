"""An input that the weights do not fit is named, with its shape and the one that would."""

import re

import equinox as eqx
import flax.linen as nn
import haiku as hk
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx, serialization

import jax2tf
from jax2tf.cli.main import main

KEY, IMAGE = jax.random.key(0), np.ones((1, 8, 8, 3), np.float32)


def initialised(model):
    shapes = jax.eval_shape(model.init, KEY, IMAGE)
    return model, jax.tree.map(lambda x: np.ones(x.shape, x.dtype), shapes)


def with_weight(fn, *shape):
    return fn, {"w": np.ones(shape, np.float32)}


def convolve(p, image):
    return jax.lax.conv_general_dilated(
        image, p["w"], (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def asserting(p, image):
    assert image.shape[-1] == len(p["w"])
    return image @ p["w"]


def flat(image):
    return image.reshape(image.shape[0], -1)


MODELS = {
    "linen": lambda: initialised(nn.Conv(4, (3, 3))),
    "linen flat": lambda: initialised(nn.Sequential([flat, nn.Dense(5)])),
    "linen centred": lambda: initialised(nn.Sequential([lambda x: x - jnp.ones(3), nn.Dense(5)])),
    "nnx": lambda: (nnx.Conv(3, 4, (3, 3), rngs=nnx.Rngs(0)), None),
    "equinox": lambda: (eqx.nn.Conv2d(3, 4, 3, key=KEY), None),
    "haiku": lambda: initialised(hk.transform(lambda x: hk.Linear(5)(flat(x)))),
    "convolution": lambda: with_weight(convolve, 3, 3, 3, 4),
    "einsum": lambda: with_weight(lambda p, x: jnp.einsum("bhwc,cd->bhwd", x, p["w"]), 3, 5),
    "assertion": lambda: with_weight(asserting, 3, 5),
}


def message(given, wanted):
    return re.escape(
        f"the input 'image' is declared as float32[{given}], which does not fit the model; "
        f"it takes float32[{wanted}]"
    )


@pytest.mark.parametrize(
    ("name", "given", "wanted"),
    [
        *((name, "b,8,8,4", "b,8,8,3") for name in MODELS if name != "equinox"),
        ("linen", "b,8,8,c", "b,8,8,3"),
        ("linen flat", "b,16,16,3", "b,8,8,3"),
        ("equinox", "b,1,8,8", "b,3,8,8"),
        ("equinox", "4,8,8", "3,8,8"),
        ("convolution", "b,1,8,8", "b,8,8,3"),
        ("convolution", "8,8,3", "1,8,8,3"),
    ],
)
def test_the_input_and_both_shapes_are_named(name, given, wanted):
    with pytest.raises(jax2tf.InputError, match=message(given, wanted)):
        jax2tf.check(*MODELS[name](), inputs={"image": f"float32[{given}]"})


@pytest.mark.any_jax
@pytest.mark.parametrize("name", ["linen flat", "haiku", "convolution"])
def test_in_the_command_with_a_checkpoint(name, tmp_path, monkeypatch, capsys):
    model, params = MODELS[name]()
    (tmp_path / "w.msgpack").write_bytes(serialization.to_bytes(params))
    monkeypatch.setattr("jax2tf.cli.locate.look_up", lambda *_: model)
    arguments = ["--params", str(tmp_path / "w.msgpack"), "-i", "image=f32[b,8,8,1]"]
    assert main(["check", "json:model", *arguments]) == 1
    assert re.search(message("b,8,8,1", "b,8,8,3"), capsys.readouterr().err)


def test_inputs_are_named_where_no_one_change_fits():
    inputs = {"a": "f32[b,5]", "b": "f32[b,5]", "mask": "bool[b]"}
    with pytest.raises(
        jax2tf.InputError, match=r"'a' is declared as float32\[b,5\] and 'b'.*\(3,\)"
    ):
        jax2tf.check(lambda w, a, b, mask: a @ w + b @ w, np.ones((3, 2)), inputs=inputs)


def test_a_weight_of_a_dynamic_size():
    with pytest.raises(
        jax2tf.InputError, match=r"dynamic dimension of 'image': float32\[b,h,w,3\]"
    ):
        jax2tf.check(*MODELS["linen flat"](), inputs={"image": "f32[b,h,w,3]"})


def test_another_error_stays_the_models_own():
    with pytest.raises(KeyError):
        jax2tf.check(lambda p, x: p["absent"], {}, inputs={"x": "f32[3]"})
