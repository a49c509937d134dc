"""A plain graph of mostly small ops: the advice, and the tools that take it."""

import jax
import jax.numpy as jnp
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal

import jax2tf

pytestmark = pytest.mark.any_jax

X, W = normal(2, 32), normal(32, 32) / 16


def settle(w, x):
    return jax.lax.fori_loop(0, 500, lambda _, h: jnp.tanh(h @ w + x) * jax.nn.sigmoid(h), x)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return jax2tf.export(settle, W, tmp_path_factory.mktemp("small") / "model", inputs={"x": X})


def test_the_report_says_when_compiling_would_pay(report, tmp_path):
    assert len(report.warnings) == 1 and "jit_compile=True" in report.warnings[0]
    assert not jax2tf.export(settle, W, tmp_path, inputs={"x": X}, jit_compile=True).warnings


def test_a_session_runs_it_on_the_default_executor(report):
    """As TF Serving does. The single-threaded executor holds a thread for each nested call."""
    v1 = tf.compat.v1
    with tf.Graph().as_default(), v1.Session() as session:
        loaded = v1.saved_model.load(session, ["serve"], str(report.path))
        ports, ran = loaded.signature_def["serving_default"], v1.RunMetadata()
        options = v1.RunOptions(output_partition_graphs=True)
        got = session.run(ports.outputs["output"].name, {ports.inputs["x"].name: X}, options, ran)
    assert_trees_close(got, settle(W, X))
    executors = {n.attr["executor_type"].s for graph in ran.partition_graphs for n in graph.node}
    assert executors == {b""}


@pytest.mark.parametrize("jit_compile", [False, True])
def test_it_can_be_part_of_a_larger_saved_function(report, jit_compile, tmp_path):
    outer = tf.Module()
    outer.inner = tf.saved_model.load(report.path)
    outer.twice = tf.function(
        lambda x: outer.inner(outer.inner(x)),
        input_signature=[tf.TensorSpec(X.shape)],
        jit_compile=jit_compile,
    )
    tf.saved_model.save(outer, str(tmp_path))
    again = tf.saved_model.load(tmp_path)
    assert_trees_close(again.twice(X), settle(W, settle(W, X)))


@pytest.mark.needs("tflite")
def test_tensorflows_own_tflite_converter_takes_it(report):
    from ai_edge_litert.interpreter import Interpreter

    content = tf.lite.TFLiteConverter.from_saved_model(str(report.path)).convert()
    got = Interpreter(model_content=content).get_signature_runner()(x=X)["output"]
    assert_trees_close(got, settle(W, X))
