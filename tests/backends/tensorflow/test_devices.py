"""Several devices, as far as virtual CPUs and reading the graph can show."""

import os
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import MODES, assert_matches_jax, assert_trees_close, converted, normal
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P
from places import ROOT
from tensorflow.compiler.xla.xla_data_pb2 import OpSharding

import jax2tf

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]

X = normal(4, 4)


def nodes(function, op):
    return [node for node in function.graph.as_graph_def().node if node.op == op]


def tilings(function):
    protos = [
        OpSharding.FromString(node.attr["_XlaSharding"].s)
        for node in nodes(function, "XlaSharding")
    ]
    return [list(proto.tile_assignment_dimensions) for proto in protos]


def test_one_module_for_three_platforms():
    def function(x):
        return jnp.linalg.cholesky(x @ x.T + jnp.eye(4)), jnp.diag(x), jnp.cumsum(x)

    f = jax2tf.convert(function, native_serialization_platforms=["cpu", "cuda", "tpu"])
    traced = tf.function(f).get_concrete_function(tf.TensorSpec(X.shape))
    (module,) = nodes(traced, "XlaCallModule")
    assert module.attr["platforms"].list.s == [b"CPU", b"CUDA", b"TPU"]
    assert_trees_close(traced(tf.constant(X)), function(X))


def test_module_for_another_platform_runs_only_if_the_check_is_disabled():
    options = {"native_serialization_platforms": ["tpu"]}
    with pytest.raises(tf.errors.OpError, match="platform"):
        jax2tf.convert(jnp.sin, **options)(X)
    options["native_serialization_disabled_checks"] = [jax2tf.DisabledSafetyCheck.platform()]
    assert_trees_close(jax2tf.convert(jnp.sin, **options)(X), np.sin(X))


def test_split_to_logical_devices():
    def function(x):
        return [jax2tf.split_to_logical_devices(x, parts) for parts in ([2, 1], None)]

    assert tilings(tf.function(function).get_concrete_function(X)) == [[2, 1], []]


@pytest.mark.parametrize("mode", MODES)
def test_dataset_map(mode):
    f = jax2tf.convert(lambda x: x - x.mean(), polymorphic_shapes=["b, 4"], **MODES[mode])
    batches = tf.data.Dataset.from_tensor_slices(X).batch(3).map(f, num_parallel_calls=2)
    assert_trees_close(list(batches), [part - part.mean() for part in (X[:3], X[3:])])


@pytest.mark.slow
def test_on_two_virtual_devices():
    # Both libraries fix their devices when they start, so this needs a process of its own.
    path = os.pathsep.join([str(ROOT), *sys.path])
    environment = {**os.environ, "PYTHONPATH": path, "JAX_NUM_CPU_DEVICES": "2"}
    done = subprocess.run(
        [sys.executable, __file__], env=environment, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr[-3000:]


def check_shardings():
    mesh = Mesh(np.array(jax.devices("cpu")), ("i",))
    rows, columns = NamedSharding(mesh, P("i", None)), NamedSharding(mesh, P(None, "i"))
    function = jax.jit(
        lambda x: jax.lax.with_sharding_constraint(jnp.sin(x), columns) * 2,
        in_shardings=rows,
        out_shardings=rows,
    )
    assert tilings(converted(function, (X,), "xla")) == [[2, 1], [1, 2], [2, 1]]
    assert tilings(converted(function, (X,), "native")) == [[2, 1], [2, 1]]
    for mode in MODES:
        assert_matches_jax(function, (X,), mode=mode)
    summed = jax.shard_map(
        lambda x: jax.lax.psum(x, "i"), mesh=mesh, in_specs=P("i"), out_specs=P()
    )
    with pytest.raises(jax2tf.UnsupportedError, match="shard_map"):
        converted(summed, (X,), "plain")
    assert nodes(converted(summed, (X,), "xla"), "XlaCallModule")


def check_mirrored_training(mode):
    def loss(w, x):
        return (jnp.tanh(x @ w) ** 2).sum()

    strategy = tf.distribute.MirroredStrategy(["CPU:0", "CPU:1"])
    with strategy.scope():
        w = tf.Variable(X.T / 3)
    f = jax2tf.convert(loss, polymorphic_shapes=[None, "b, 4"], **MODES[mode])

    def step(x):
        with tf.GradientTape() as tape:
            y = f(w, x)
        return tape.gradient(y, w)

    (batch,) = strategy.experimental_distribute_dataset(tf.data.Dataset.from_tensors(X))
    for run in (strategy.run, tf.function(strategy.run)):
        got = strategy.reduce("sum", run(step, (batch,)), axis=None)
        assert_trees_close(got, jax.grad(loss)(X.T / 3, X))


if __name__ == "__main__":
    cpu = tf.config.list_physical_devices("CPU")[0]
    tf.config.set_logical_device_configuration(cpu, [tf.config.LogicalDeviceConfiguration()] * 2)
    check_shardings()
    for name in MODES:
        check_mirrored_training(name)
