"""Passes that only an export runs: the ops, the numbers, and near misses."""

from collections import Counter

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal
from jax import lax

import jax2tf
from jax2tf.backends.tensorflow.emit import emit
from jax2tf.backends.tensorflow.passes.xla_cpu import has_cpu_form, rewrite_for_xla_cpu
from jax2tf.backends.tensorflow.targets import TENSORFLOW, XLA
from jax2tf.frontend.importer import import_jaxpr
from jax2tf.passes.pipeline import lower
from jax2tf.passes.unroll import unroll_short_loops

pytestmark = pytest.mark.any_jax

INT32 = np.iinfo(np.int32)
STATE = normal(3)


def check(graph, fn, target, *calls):
    run = tf.function(
        lambda *xs: emit(graph, xs, target, {}), autograph=False, jit_compile=target.compiled
    )
    for args in calls:
        got = run(*map(tf.constant, args))
        assert_trees_close(got, jax.tree.leaves(jax.jit(fn)(*args)), 2e-5)


def sines_per_loop(fn, *calls):
    graph = lower(import_jaxpr(jax.make_jaxpr(fn)(*calls[0])), TENSORFLOW)
    unroll_short_loops(graph)
    check(graph, fn, TENSORFLOW, *calls)
    bodies = [node.regions[1] for node in graph.walk() if node.op == "while"]
    return [sum(node.op == "sin" for node in body.nodes) for body in bodies]


def step(state, x):
    return state / 2 + jnp.sin(x), state


@pytest.mark.parametrize("reverse", [False, True])
@pytest.mark.parametrize(
    ("length", "expected"), [(100, [10]), (128, [8]), (101, [10, 1]), (12, [3]), (11, [1])]
)
def test_a_short_body_runs_several_steps_at_once(length, expected, reverse):
    def scan(xs):
        return lax.scan(step, STATE, xs, reverse=reverse)

    assert sines_per_loop(scan, (normal(length, 3),)) == expected


def test_unrolling_keeps_bounds_that_are_known_only_when_run():
    def count(low, high):
        return lax.fori_loop(low, high, lambda i, x: x + 1 + jnp.sin(i % 7.0), 0.0)

    bounds = [(0, n) for n in (-1, 0, 1, 9, 10, 11, 19, 20, 21)]
    bounds += [(-7, 8), (0, INT32.min), (INT32.min, INT32.min + 9), (INT32.min, INT32.min + 25)]
    bounds += [(INT32.max - 23, INT32.max), (INT32.max, 5)]
    assert sines_per_loop(count, *(tuple(np.int32(pair)) for pair in bounds)) == [10, 1]


@pytest.mark.parametrize(
    ("goes_on", "advance"),
    [
        (lambda i, n, x: i < 100, lambda i, n: (i + 2, n)),
        (lambda i, n, x: i < 100, lambda i, n: (n + 1, i + 5)),
        (lambda i, n, x: i < n, lambda i, n: (i + 1, n - 1)),
        (lambda i, n, x: (i < 100) & (x < 13), lambda i, n: (i + 1, n)),
        (lambda i, n, x: i + 1 < 100, lambda i, n: (i + 1, n)),
    ],
)
def test_a_loop_that_does_not_simply_count_is_not_unrolled(goes_on, advance):
    def loop(n):
        def body(state):
            return *advance(*state[:2]), state[2] + 1 + jnp.sin(state[2]) / 2

        return lax.while_loop(lambda state: goes_on(*state), body, (0, n, 0.0))

    assert sines_per_loop(loop, (np.int32(45),)) == [1]


def test_long_bodies_and_outer_loops_are_not_unrolled():
    def long(_, x):
        for _ in range(80):
            x = jnp.sin(x)
        return x

    def nested(_, x):
        return lax.fori_loop(0, 40, lambda _, y: jnp.sin(y), jnp.sin(x) + 1)

    assert sines_per_loop(lambda x: lax.fori_loop(0, 40, long, x), (STATE,)) == [80]
    assert sines_per_loop(lambda x: lax.fori_loop(0, 40, nested, x), (STATE,)) == [1, 10]


def test_an_exported_scan_is_unrolled_and_right_at_every_length(tmp_path):
    def scan(_, xs):
        return lax.scan(step, STATE, xs)[1]

    report = jax2tf.export(scan, None, tmp_path / "model", inputs={"xs": "f32[t,3]"})
    assert report.op_counts["Sin"] == 11
    model = tf.saved_model.load(report.path)
    for length in (1, 9, 10, 11, 37):
        assert_trees_close(model(xs := normal(length, 3)), scan(None, xs), 2e-5)


def ops_for_cpu(fn, *args):
    before = lower(import_jaxpr(jax.make_jaxpr(fn)(*args)), XLA)
    offered, after = has_cpu_form(before), rewrite_for_xla_cpu(before)
    check(after, fn, XLA, args)
    assert offered == (str(after) != str(before))
    return Counter(node.op for node in after.walk())


def conv(kernel, stride=1, padding="SAME", **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lambda x: lax.conv_general_dilated(
        x, kernel, (stride, stride), padding, dimension_numbers=numbers, **options
    )


@pytest.mark.parametrize("padding", ["SAME", "VALID", [(2, 0), (1, 1)]])
@pytest.mark.parametrize(
    ("size", "stride", "dilation"),
    [((3, 3), 1, 1), ((3, 3), 2, 1), ((2, 5), 3, 1), ((1, 1), 2, 1), ((3, 2), 1, 3)],
)
def test_a_depthwise_convolution_becomes_a_sum_of_shifts(size, stride, dilation, padding):
    options = {"feature_group_count": 4, "rhs_dilation": (dilation, dilation)}
    counts = ops_for_cpu(conv(normal(*size, 1, 4), stride, padding, **options), normal(2, 9, 8, 4))
    assert (counts["depthwise_conv2d"], counts["mul"]) == (0, size[0] * size[1])


@pytest.mark.parametrize("kernel", [(3, 3, 1, 8), (8, 8, 1, 4)])
def test_other_depthwise_convolutions_keep_their_kernel(kernel):
    counts = ops_for_cpu(conv(normal(*kernel), feature_group_count=4), normal(2, 9, 8, 4))
    assert counts["depthwise_conv2d"] == 1


def test_only_a_dense_pointwise_convolution_becomes_a_matmul():
    x, kernel = normal(2, 9, 8, 4), normal(1, 1, 4, 6)
    assert ops_for_cpu(conv(kernel), x) == {"matmul": 1, "reshape": 3}
    assert ops_for_cpu(conv(kernel, stride=2), x)["conv2d"] == 1
    assert ops_for_cpu(conv(kernel[:, :, :2], feature_group_count=2), x)["conv2d"] == 1
    assert ops_for_cpu(conv(normal(1, 2, 4, 6)), x)["conv2d"] == 1


def test_weights_go_to_the_left_of_few_rows():
    weights = normal(128, 130) / 11
    assert ops_for_cpu(lambda x: x @ weights, normal(4, 128))["fence"] == 1
    assert ops_for_cpu(lambda x: x @ weights, normal(64, 128)) == {"matmul": 1}
    assert ops_for_cpu(jnp.matmul, normal(4, 128), weights) == {"matmul": 1}
