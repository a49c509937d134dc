"""Train a small Flax CNN on scikit-learn's digits, export it, reload it, and score both."""

import argparse

import flax.linen as nn
import jax
import numpy as np
import optax
import tensorflow as tf
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

import jax2tf


class CNN(nn.Module):
    @nn.compact
    def __call__(self, images):
        x = nn.relu(nn.Conv(16, (3, 3))(images))
        x = nn.relu(nn.Conv(32, (3, 3))(x))
        x = nn.max_pool(x, (2, 2), strides=(2, 2))
        return nn.Dense(10)(x.reshape(x.shape[0], -1))


def train(model, images, labels, steps=300):
    optimizer = optax.adam(1e-2)

    def loss(params, x, y):
        return optax.softmax_cross_entropy_with_integer_labels(model.apply(params, x), y).mean()

    @jax.jit
    def step(params, state, x, y):
        updates, state = optimizer.update(jax.grad(loss)(params, x, y), state)
        return optax.apply_updates(params, updates), state

    params = jax.jit(model.init)(jax.random.key(0), images[:1])
    state = optimizer.init(params)
    for batch in np.random.default_rng(0).integers(len(images), size=(steps, 64)):
        params, state = step(params, state, images[batch], labels[batch])
    return params


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", default="out/digits", help="the SavedModel's folder")
    path = parser.parse_args().output

    digits = load_digits()
    images = (digits.images[..., None] / 16).astype(np.float32)
    train_x, test_x, train_y, test_y = train_test_split(images, digits.target, random_state=0)
    model = CNN()
    params = train(model, train_x, train_y)

    report = jax2tf.export(
        lambda params, image: {"logits": model.apply(params, image)},
        params,
        path,
        inputs={"image": "float32[b,8,8,1]"},
        examples=[{"image": test_x[:16]}],
        overwrite=True,
    )
    print(report)

    reloaded = tf.saved_model.load(path)
    answers = {
        "JAX": model.apply(params, test_x),
        "TensorFlow": reloaded.signatures["serving_default"](image=test_x)["logits"],
    }
    for name, logits in answers.items():
        print(f"{name} accuracy: {np.mean(np.argmax(logits, axis=-1) == test_y):.2%}")


if __name__ == "__main__":
    main()
