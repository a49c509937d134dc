"""The evaluator, which calibrates, gives JAX's answers on the ops of the runtimes that quantise."""

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from models import MODELS

from jax2tf import Signature
from jax2tf.backends.tfjs.target import TARGET as TFJS
from jax2tf.backends.tflite.target import TARGET as TFLITE
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.random_inputs import random_feeds, two_sizes
from jax2tf.ir import ops
from jax2tf.passes.pipeline import lower
from jax2tf.quantise import evaluate

pytestmark = pytest.mark.any_jax


def test_it_has_every_kernel():
    assert {*TFJS.kernels, *TFLITE.kernels} - evaluate.OPS == {ops.CALL_TF}


def assorted():
    def fn(_, x):
        moved = x.at[0, x[0].argmax()].add(1), jax.lax.dynamic_slice(x, (1, x[0].argmin()), (2, 2))
        pooled = (
            jax.lax.reduce_window(
                x[None, ..., None], 0.0, jax.lax.add, (1, 2, 2, 1), (1,) * 4, "VALID"
            )
            / 4
        )
        return *moved, pooled, jax.lax.top_k(x, 2), jax.lax.cumsum(x, 1, True), x[::-1].round()

    return fn, None, {"x": "f32[3,t+4]"}


@pytest.mark.parametrize("name", [*MODELS, "assorted"])
def test_it_gives_jaxs_answer(name):
    fn, params, inputs = MODELS.get(name, assorted)()
    entry = Entry("f", Signature(fn, inputs), Parameters(params))
    sizes = two_sizes(entry)[0]
    feeds = list(random_feeds(entry, sizes, 1).values())
    graph = lower(entry.frozen_graph(), TFLITE, frozen=True)
    got = evaluate.Evaluator(TFLITE)(graph, feeds, sizes, lambda value, x: None)
    want = jax.tree.leaves(jax.jit(entry.call)(feeds, entry.parameters.arrays))
    assert_trees_close([np.asarray(x, y.dtype) for x, y in zip(got, want)], want, 1e-3)
