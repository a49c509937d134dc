"""Seeded programs of Flax's layers go through every pass, at unit, equal and dynamic dimensions."""

import dataclasses
import itertools
import random

import flax.linen as nn
import jax
import numpy as np
import pytest
import tensorflow as tf
from helpers import normal, written

from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.targets import TENSORFLOW, XLA
from jax2tf.backends.tfjs.target import TARGET as TFJS
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.passes.pipeline import lower

pytestmark = pytest.mark.needs("tflite")

# Each takes the width. The first kind have weights, and so need the last axis to be fixed.
WEIGHTED = {
    "layer_norm": lambda n: nn.LayerNorm(1e-2),
    "rms_norm": lambda n: nn.RMSNorm(1e-2),
    "group_norm": lambda n: nn.GroupNorm(1, epsilon=1e-2),
    "batch_norm": lambda n: nn.BatchNorm(use_running_average=True),
    "dense": nn.Dense,
    "dense_to_one": lambda n: nn.Dense(1),
    "conv": lambda n: nn.Conv(n, (3,)),
    "attention": lambda n: nn.MultiHeadDotProductAttention(1),
    "gru": lambda n: nn.RNN(nn.GRUCell(n)),
    "prelu": lambda n: nn.PReLU(),
}
BARE = {
    "bare_layer_norm": lambda n: nn.LayerNorm(1e-2, use_bias=False, use_scale=False),
    "softmax": lambda n: nn.softmax,
    "log_softmax": lambda n: nn.log_softmax,
    "gelu": lambda n: nn.gelu,
    "relu6": lambda n: nn.relu6,
    "hard_swish": lambda n: nn.hard_swish,
    "max_pool": lambda n: lambda x: nn.max_pool(x, (2,), padding="SAME"),
    "avg_pool": lambda n: lambda x: nn.avg_pool(x, (2,), padding="SAME"),
    "mix_tokens": lambda n: lambda x: nn.softmax(x @ x.mT) @ x,
}
LAYERS = WEIGHTED | BARE
# Two axes that are both 4, or both "n", are equal.
SHAPES = list(itertools.product([1, 4, "n"], [1, 4, "n", "t"], [1, 4, "n"]))


class Program(nn.Module):
    names: tuple

    @nn.compact
    def __call__(self, x):
        for name in self.names:
            y = LAYERS[name](x.shape[-1])(x)
            x = x + y if name in ("attention", "dense_to_one") else y
        return x


def check(names, shape, seed, path, litert):
    def array(sizes):
        return normal(*(sizes.get(n, n) for n in shape), seed=seed)

    model, rng = Program(tuple(names)), np.random.default_rng(seed)
    like = jax.eval_shape(model.init, jax.random.key(0), array({"n": 1, "t": 1}))
    # All positive, as a variance has to be.
    params = jax.tree.map(lambda w: rng.uniform(0.1, 0.6, w.shape).astype(w.dtype), like)
    spec = {"x": f"float32[{','.join(map(str, shape))}]"}
    _, entry, _ = written(model.apply, spec, path, "tflite", params=params)
    # The verifier sees each graph after each pass.
    for target in (XLA, TFJS):
        lower(entry.frozen_graph(), dataclasses.replace(target, assume_finite=True), frozen=True)
    live = lower(import_jaxpr(entry.jaxpr), TENSORFLOW)
    weights = list(map(tf.constant, entry.parameters.arrays))
    for sizes in [{"n": 1, "t": 1}, {"n": 4, "t": 3}][not entry.dynamic_dims :]:
        x = array(sizes)
        want = np.asarray(jax.jit(model.apply)(params, x))
        run = tf.function(
            lambda x, s=sizes: emit(live, [x, *weights], TENSORFLOW, s), autograph=False
        )
        for got in (litert.run(path, entry.name, {"x": x})["output"], run(x)[0].numpy()):
            # Rounding errors add up over the layers, in proportion to the largest value.
            np.testing.assert_allclose(got, want, atol=2e-4 * max(1, abs(want).max()), strict=True)


def programs(seeds):
    for seed in seeds:
        rng, shape = random.Random(seed), SHAPES[seed % len(SHAPES)]
        names = rng.choices(list(BARE if shape[-1] == "n" else LAYERS), k=4)
        marks = [pytest.mark.slow] * (seed not in range(0, len(SHAPES), 5))
        yield pytest.param(names, shape, seed, marks=marks, id=f"{seed}-{'-'.join(names)}")


@pytest.mark.parametrize(("names", "shape", "seed"), list(programs(range(10 * len(SHAPES)))))
def test_a_generated_program(names, shape, seed, tmp_path, litert):
    check(names, shape, seed, tmp_path / "model", litert)


@pytest.mark.parametrize("shape", [(1, 8), (1, 1, 8), (8,)])
@pytest.mark.parametrize("name", ["layer_norm", "rms_norm"])
def test_a_norm_of_one_row(name, shape, tmp_path, litert):
    check([name], shape, 0, tmp_path / "model", litert)
