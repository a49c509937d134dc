"""Unnamed dynamic dimensions are independent, unless the model needs them equal."""

import jax.numpy as jnp
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal

import jax2tf
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.state import State
from jax2tf.frontend.tracing import trace_all


def objecting(x, y, z):
    if len({x.shape[0], y.shape[0]}) > 1:
        raise ValueError("the batches differ")
    return x.sum() + y.sum() + z.sum()


ALL_EQUAL = ["batch,axis1"] * 3
CASES = {
    "apart": (
        lambda x, y, z: x.sum() + y.sum() + z.sum(),
        ["batch,axis1", "batch_y,axis1_y", "batch_z,axis1_z"],
    ),
    "together": (lambda x, y, z: x * y + z, ALL_EQUAL),
    "a pair": (
        lambda x, y, z: x.sum() + y * z,
        ["batch,axis1", "batch_y,axis1_y", "batch_y,axis1_y"],
    ),
    "rows": (
        lambda x, y, z: x.sum(1) + y.sum(1) + z.sum(1),
        ["batch,axis1", "batch,axis1_y", "batch,axis1_z"],
    ),
    "stacked": (
        lambda *xs: jnp.concatenate(xs),
        ["batch,axis1", "batch_y,axis1", "batch_z,axis1"],
    ),
    "an error that names none": (objecting, ALL_EQUAL),
    "a branch in Python": (lambda x, y, z: (x if x.shape == y.shape else z).sum(), ALL_EQUAL),
    "a returned input": (lambda x, y, z: x if x.shape == y.shape else z, ALL_EQUAL),
}


def shapes(fn, constraints=()):
    inputs = {"x": "f32[?,_]", "y": tf.TensorSpec([None, None]), "z": "f32[None,-1]"}
    signature = jax2tf.Signature(lambda _, *xs: fn(*xs), inputs, constraints=constraints)
    (entry,) = trace_all({"main": signature}, Parameters(None), State())
    return [",".join(map(str, shape)) for shape in entry.input_shapes]


@pytest.mark.parametrize(("fn", "want"), CASES.values(), ids=CASES)
def test_which_are_one_size(fn, want):
    assert shapes(fn) == want


def test_a_constraint_holds_for_all_that_it_names():
    want = ["batch,axis1", "batch,axis1_y", "batch,axis1_z"]
    assert shapes(CASES["apart"][0], ["batch <= 8"]) == want


@pytest.mark.any_jax
def test_an_export_takes_two_lengths_and_checks_the_batch(tmp_path):
    def fn(_, query, docs):
        return query.mean(1) + docs.mean(1)

    inputs = dict.fromkeys(["query", "docs"], tf.TensorSpec([None, None]))
    jax2tf.export(fn, None, tmp_path, inputs=inputs, constraints=["batch <= 8"])
    call = tf.saved_model.load(tmp_path).signatures["serving_default"]
    query, docs = normal(2, 3), normal(2, 5)
    assert_trees_close(call(query=query, docs=docs)["output"], fn(None, query, docs))
    for rows, message in ((2, "the size of dimension 0 of query"), (9, "constraint")):
        with pytest.raises(tf.errors.InvalidArgumentError, match=message):
            call(query=normal(rows, 3), docs=normal(rows if rows > 8 else 1, 5))
