"""The evaluator, which calibrates, gives JAX's answers on the ops of the runtimes that quantise."""

import dataclasses

import jax
import numpy as np
import pytest
from helpers import assert_trees_close
from models import MODELS

from jax2tf import Signature, dtypes
from jax2tf.backends.tflite.target import TARGET as TFLITE
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.random_inputs import random_feeds, two_sizes
from jax2tf.ir.target import kernels
from jax2tf.passes.pipeline import lower
from jax2tf.quantise import evaluate

pytestmark = pytest.mark.any_jax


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


def assert_gives_jaxs_answer(target, fn, params, inputs):
    entry = Entry("f", Signature(fn, inputs), Parameters(params))
    sizes = two_sizes(entry)[0]
    feeds = list(random_feeds(entry, sizes, 1).values())
    graph = lower(entry.frozen_graph(), target, frozen=True)
    got = evaluate.Evaluator(target)(graph, feeds, sizes, lambda value, x: None)
    want = jax.tree.leaves(jax.jit(entry.call)(feeds, entry.parameters.arrays))
    assert_trees_close([np.asarray(x, y.dtype) for x, y in zip(got, want)], want, 1e-3)
    return {node.op for node in graph.walk()}


@pytest.mark.parametrize(
    "name",
    [
        "assorted",
        *(pytest.param(x, marks=[pytest.mark.slow] * (i > 1)) for i, x in enumerate(MODELS)),
    ],
)
def test_it_gives_jaxs_answer(name):
    assert_gives_jaxs_answer(TFLITE, *MODELS.get(name, assorted)())


def test_it_runs_the_kernels_of_a_runtime_that_it_has_never_met():
    def fn(_, x):
        factor = jax.lax.linalg.cholesky(x @ x.T + np.eye(3, dtype=np.float32))
        return factor, x.at[x.argmax(1) % 3].add(x), x.at[x.argmin(1) % 3].max(x)

    new = kernels(("cholesky add_rows extreme_rows", {dtypes.FLOAT32}))
    target = dataclasses.replace(TFLITE, kernels={**TFLITE.kernels, **new})
    assert assert_gives_jaxs_answer(target, fn, None, {"x": "f32[3,4]"}) >= {*new}
