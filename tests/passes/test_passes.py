"""Each pass: the ops that it leaves, the numbers, and a near miss on which it must not fire."""

import dataclasses
from collections import Counter

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from flax import nnx
from helpers import (
    assert_matches_jax,
    converted,
    lowered,
    normal,
    op_counts,
    ops,
)
from jax import lax

from jax2tf.backends.tensorflow.passes.regions import compile_between_convolutions
from jax2tf.backends.tensorflow.targets import COMPILED, TENSORFLOW, XLA, plain_tensorflow
from jax2tf.backends.tfjs.target import TARGET as TFJS

FINITE = dataclasses.replace(TENSORFLOW, assume_finite=True)
IMAGE, ROWS = normal(2, 8, 8, 16), normal(5, 40)
KERNEL, MATRIX = normal(3, 3, 16, 16, seed=1) / 12, normal(40, 40, seed=2) / 6
SCALE, SHIFT = 1 + normal(16, seed=3) / 4, normal(16, seed=4)


def loop_ops(graph):
    (loop,) = (node for node in graph.nodes if node.op == "while")
    return Counter(node.op for node in loop.regions[1].nodes), loop


def conv(x, kernel=KERNEL, **options):
    numbers = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, kernel, (1, 1), "SAME", dimension_numbers=numbers, **options)


def norm(x):
    return (x - SHIFT) * SCALE + SHIFT[::-1]


def test_dead_code_and_repeated_work_go():
    assert ops(lambda x: (jnp.cos(x), jnp.sin(x) + jnp.sin(x))[1], ROWS) == {"sin": 1, "add": 1}


def test_signed_zeros_are_different_constants():
    assert ops(lambda x: (1 / (x * 0.0), 1 / (x * -0.0)), np.abs(ROWS))["mul"] == 2


def test_transposes_cancel_and_broadcasts_stay_implicit():
    assert ops(lambda x: x.T.T * jnp.broadcast_to(x[:1], x.shape), ROWS) == {"slice": 1, "mul": 1}
    assert ops(lambda x: x.transpose(1, 2, 0, 3).transpose(1, 2, 0, 3), IMAGE) == {"transpose": 1}


def test_what_depends_only_on_weights_is_computed_beforehand():
    assert ops(lambda x: x @ (jnp.tanh(MATRIX) @ MATRIX.T[::-1].copy()), ROWS) == {"matmul": 1}


@pytest.mark.parametrize("shape", [(1,), (1, 1), (1, 40)])
def test_the_cast_of_a_single_number_is_folded(shape):
    assert ops(lambda x: x * jnp.full(shape, 2.5).astype(np.int32), ROWS) == {"mul": 1}


def test_a_large_broadcast_is_not_made_a_constant():
    graph = lowered(lambda x: jnp.concatenate([x, jnp.ones((5000, 40))]), ROWS)
    assert max(value.const.size for value in graph.operands() if value.const is not None) == 1


@pytest.mark.parametrize(
    ("layer", "kernel"),
    [
        (conv, "conv2d"),
        (lambda x: conv(x, KERNEL[:, :, :1], feature_group_count=16), "depthwise_conv2d"),
        (lambda x: lax.conv_transpose(x, KERNEL, (2, 2), "SAME"), "conv2d_transpose"),
        (lambda x: x @ KERNEL[0, 0], "matmul"),
        (lambda x: x @ KERNEL[0, 0].T, "matmul"),
    ],
)
def test_batch_norm_folds_into_the_weights(layer, kernel):
    assert ops(lambda x: norm(layer(x) + SCALE), IMAGE) == {kernel: 1, "bias_add": 1}


def test_no_folding_through_a_shared_weight_or_result():
    graph = lowered(lambda x: conv(norm(conv(x))), IMAGE)
    assert (
        sum(v.const is not None and v.const.size == KERNEL.size for v in set(graph.operands())) == 1
    )
    assert ops(lambda x: (y := conv(x), y * SCALE), IMAGE) == {"conv2d": 1, "mul": 1}


def test_no_folding_of_a_scale_along_another_axis_or_an_infinite_one():
    assert ops(lambda x: conv(x) * SCALE[:8, None], IMAGE)["mul"] == 1
    assert ops(lambda x: conv(x) * np.where(SHIFT > 0, np.inf, 1), IMAGE)["mul"] == 1


def test_live_batch_norm_is_one_kernel():
    counts = ops(lambda x, w, s, m: (conv(x, w) - m) * s + m, IMAGE, KERNEL, SCALE, SHIFT)
    assert counts == {"conv2d": 1, "batch_norm": 1}


def test_activations_follow_their_kernel_only_for_finite_values():
    def dense(x):
        return nn.relu6(nn.relu(x @ KERNEL[0, 0] + SHIFT) @ KERNEL[0, 1] + SHIFT)

    order = [node.op for node in lowered(dense, IMAGE, target=FINITE).nodes]
    assert order[1:7] == ["matmul", "bias_add", "relu", "matmul", "bias_add", "relu6"]
    assert "relu" not in ops(dense, IMAGE)
    assert ops(lambda x: jnp.maximum(x, 0.1), ROWS, target=FINITE) == {"maximum": 1}


def test_a_residual_block_is_a_convolution_a_bias_an_add_and_an_activation():
    def order(block):
        found = [node.op for node in lowered(block, IMAGE, target=FINITE).nodes]
        assert found[-6:] == ["mul", "square", "reduce_sum", "sub", "reshape", "sub"]  # The guard.
        return found[:-6]

    assert order(lambda x: nn.relu(x + norm(conv(x)))) == ["conv2d", "bias_add", "add", "relu"]
    assert order(lambda x: nn.relu(x + conv(x))) == ["conv2d", "add", "relu"]


def test_softmax_is_fused():
    assert ops(jax.nn.softmax, IMAGE) == {"softmax": 1}
    attention = nnx.MultiHeadAttention(2, 16, rngs=nnx.Rngs(0), decode=False)
    assert ops(lambda x: attention(x), IMAGE[0])["softmax"] == 1


@pytest.mark.parametrize(("largest", "total"), [(0, 1), (1, 0), (0, 0)])
def test_softmax_over_other_axes_is_left_alone(largest, total):
    def almost(x):
        e = jnp.exp(x - x.max(largest, keepdims=True))
        return e / e.sum(total, keepdims=True)

    assert "softmax" not in ops(almost, MATRIX)


def test_a_softmax_that_only_a_matmul_sums_over_needs_no_renormalising():
    target = plain_tensorflow()
    assert ops(lambda x: jax.nn.softmax(x) @ MATRIX, ROWS, target=target)["loose_softmax"] == 1
    assert ops(lambda x: MATRIX[:, :5] @ jax.nn.softmax(x), ROWS, target=target)["softmax"] == 1


def test_softmax_with_a_misplaced_total_is_left_alone():
    def almost(x):
        e = jnp.exp(x - x.max(1, keepdims=True))
        return e / e.sum(1)[None, :]

    assert "softmax" not in ops(almost, MATRIX)


@pytest.mark.parametrize("approximate", [False, True])
def test_gelu_is_fused(approximate):
    assert ops(lambda x: jax.nn.gelu(x, approximate), 3 * ROWS) == {"gelu": 1}
    assert "gelu" not in ops(lambda x: 0.5 * x * lax.erfc(-x * 0.7), ROWS)


def test_layer_norm_keeps_no_full_size_multiplier():
    layer, params = nn.LayerNorm(), {"params": {"scale": SCALE, "bias": SHIFT}}
    graph = lowered(lambda x: layer.apply(params, x), IMAGE[0])
    counts = Counter(node.op for node in graph.nodes)
    assert (counts["mean"], counts["reduce_sum"], counts["bias_add"]) == (2, 0, 1)
    grows = [
        n
        for n in graph.nodes
        if n.op == "mul" and n.output.shape not in [x.shape for x in n.inputs]
    ]
    assert not grows
    assert "mean" not in ops(lambda x: x.sum(1) / 39, ROWS)


@pytest.mark.parametrize("include_padding", [True, False])
def test_average_pooling_is_fused(include_padding):
    counts = ops(lambda x: nn.avg_pool(x, (3, 3), (2, 2), "SAME", include_padding), IMAGE)
    assert counts == ({"avg_pool": 1, "pad_edges": 1} if include_padding else {"avg_pool": 1})


def test_average_pooling_is_fused_behind_views():
    def pooled(x, count):
        total = lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID")
        return total[0].transpose(2, 0, 1) / count

    assert ops(lambda x: pooled(x, 4), IMAGE[:1]) == {"avg_pool": 1, "transpose": 1}
    assert "avg_pool" not in ops(lambda x: pooled(x, 3), IMAGE[:1])


def test_a_window_sum_over_another_number_is_no_average():
    def almost(x):
        return lax.reduce_window(x, 0.0, lax.add, (1, 2, 2, 1), (1, 2, 2, 1), "VALID") / 3

    assert "avg_pool" not in ops(almost, IMAGE)


def test_a_channels_first_network_is_transposed_once():
    def network(x):
        def layer(x):
            y = lax.conv(x, KERNEL.transpose(3, 2, 0, 1), (1, 1), "SAME")
            return nn.relu(y * SCALE[:, None, None] + SHIFT[:, None, None])

        x = layer(x)
        x = lax.reduce_window(x + layer(x), -np.inf, lax.max, (1, 1, 2, 2), (1, 1, 2, 2), "VALID")
        x = jnp.pad(x * nn.sigmoid(x.mean((2, 3), keepdims=True)), ((0, 0), (0, 0), (1, 2), (0, 1)))
        return jnp.concatenate([layer(x), x], 1)[:, 3:].max((2, 3))

    assert ops(network, IMAGE.transpose(0, 3, 1, 2), target=FINITE)["transpose"] == 1


def test_a_reduction_of_the_last_axis_runs_before_a_reshape():
    def reduced_shape(axis):
        graph = lowered(lambda x: (x @ KERNEL[0, 0]).sum(axis), IMAGE)
        return next(node.inputs[0].shape for node in graph.nodes if node.op == "reduce_sum")

    assert (reduced_shape(3), reduced_shape(2)) == ((128, 16), IMAGE.shape)


def test_ops_on_empty_arrays_are_folded():
    def fn(x):
        return x[:0].sum(0) + x[0], jnp.pad(x[:0], ((1, 1), (0, 0)), constant_values=2)

    assert ops(fn, ROWS) == {"slice": 1, "broadcast": 1}


def test_a_transpose_stays_where_the_other_operand_has_none():
    assert ops(lambda x, y: x.T + y, MATRIX, MATRIX + 1) == {"transpose": 1, "add": 1}


def test_a_dot_with_no_sum_is_a_multiplication():
    def scaled(factors):
        return ops(lambda x: jnp.einsum("bhqk,h->bhqk", jnp.sin(x), factors), IMAGE)

    assert scaled(np.ones(8, np.float32)) == {"sin": 1}
    assert scaled(np.float32([1] * 7 + [2])) == {"sin": 1, "mul": 1}


def test_weights_on_the_left_become_a_dense_layer():
    def layer(x):
        return jnp.tanh(MATRIX[:30] @ x + MATRIX[0, :30])

    assert ops(jax.vmap(layer), ROWS) == {"matmul": 1, "bias_add": 1, "tanh": 1}
    (matmul,) = (n for n in lowered(jax.vmap(layer), ROWS).nodes if n.op == "matmul")
    assert matmul.inputs[1].const is not None and not any(matmul.params.values())
    (matmul,) = lowered(lambda x: MATRIX[:, :5] @ x, ROWS).nodes
    assert matmul.inputs[0].const is not None


@pytest.mark.parametrize("formula", ["abij,cdji->abcd", "aibj,cjdi->abcd", "ijab,icdj->cadb"])
def test_weights_on_the_left_keep_the_order_of_their_axes(formula):
    left, right = formula.split("->")[0].split(",")
    sizes = dict(zip("abcdij", range(2, 8)))
    weights, x = (normal(*map(sizes.get, side)) for side in (left, right))
    numbers = (tuple(map(left.index, "ij")), tuple(map(right.index, "ij"))), ((), ())
    assert ops(lambda x: lax.dot_general(weights, x, numbers), x)["matmul"] == 1
    assert ops(lambda x: jnp.einsum(formula, weights, x), x)["matmul"] == 1


def test_projections_of_one_input_are_merged():
    weights = [normal(40, width, seed=width) / 6 for width in (30, 31, 32)]
    counts = ops(lambda x: [x @ w + w[0] for w in weights], ROWS)
    assert counts == {"matmul": 1, "bias_add": 1, "split": 1}
    assert ops(lambda x: [x @ weights[0], jnp.sin(x) @ weights[1]], ROWS)["matmul"] == 2


def test_on_tfjs_projections_are_merged_only_in_a_loop():
    weights = [normal(40, 40, seed=seed) / 6 for seed in (7, 8)]

    def gated(x):
        return jnp.tanh(x @ weights[0]) * (x @ weights[1])

    assert ops(gated, ROWS, target=TFJS)["matmul"] == 2
    assert (
        ops(lambda x: lax.fori_loop(0, 3, lambda _, y: gated(y), x), ROWS, target=TFJS)["matmul"]
        == 1
    )


def test_on_plain_tensorflow_large_matmuls_stay_apart_in_a_loop_or_if_they_widen():
    def gated(x, width=256):
        first, second = (normal(256, width, seed=seed) / 16 for seed in (7, 8))
        return jnp.tanh(x @ first) * jnp.tanh(x @ second)

    def looped(x):
        return lax.fori_loop(0, 3, lambda _, y: gated(y), x)

    x = normal(2, 256)
    assert ops(gated, x)["matmul"] == 1
    for fn in (looped, lambda x: gated(x, 300)):
        assert ops(fn, x)["matmul"] == 2
        assert ops(fn, x, target=COMPILED)["matmul"] == 1


def recurrence(xs, h, *, on_state=False):
    def step(h, x):
        h = jnp.tanh((x * h if on_state else x) @ MATRIX + h @ jnp.sin(MATRIX + xs[0, 0, 0]) / 9)
        return h, h

    return lax.scan(step, h, xs)[1]


def test_invariants_and_input_projections_leave_the_loop():
    xs = normal(6, 5, 40)
    inside, _ = loop_ops(lowered(recurrence, xs, ROWS))
    assert (inside["matmul"], inside["sin"]) == (1, 0)
    inside, _ = loop_ops(lowered(lambda *a: recurrence(*a, on_state=True), xs, ROWS))
    assert inside["matmul"] == 2


def test_under_xla_a_projected_row_is_fenced():
    xs = normal(6, 5, 40)
    inside, _ = loop_ops(lowered(recurrence, xs, ROWS, target=XLA))
    assert (inside["matmul"], inside["fence"]) == (1, 1)
    assert assert_matches_jax(recurrence, (xs, ROWS), mode="xla")["XlaOptimizationBarrier"] == 1
    inside, _ = loop_ops(lowered(lambda *a: recurrence(*a, on_state=True), xs, ROWS, target=XLA))
    assert (inside["matmul"], inside["fence"]) == (2, 0)


def test_scan_outputs_are_written_in_place_or_not_at_all():
    xs = normal(6, 5, 40)
    inside, _ = loop_ops(lowered(lambda *a: recurrence(*a)[-2], xs, ROWS))
    assert (inside["set_rows"], inside["concatenate"], inside["select"]) == (1, 0, 0)
    inside, loop = loop_ops(lowered(lambda *a: recurrence(*a)[-1], xs, ROWS))
    assert (inside["set_rows"], len(loop.outputs)) == (0, 2)


def test_an_lstm_carries_only_its_state():
    layer = nn.RNN(nn.OptimizedLSTMCell(32))
    params = layer.init(jax.random.key(0), IMAGE[0])
    inside, loop = loop_ops(lowered(lambda x: layer.apply(params, x)[:, -1], IMAGE[0]))
    assert (inside["matmul"], inside["split"], len(loop.outputs)) == (1, 1, 3)


@pytest.mark.parametrize(
    "write",
    [
        lambda cache, entry, at: cache.at[:, at].set(entry),
        lambda cache, entry, at: lax.dynamic_update_index_in_dim(cache, entry, at, 1),
    ],
)
def test_a_cache_update_writes_only_its_rows(write):
    counts = ops(write, IMAGE, IMAGE[:, 0] + 1, np.int32(3))
    assert (counts["set_rows"], counts["transpose"], counts["pad_edges"]) == (1, 0, 0)


def test_each_dynamic_dimension_is_read_once():
    def network(x):
        for _ in range(4):
            x = jnp.tanh(x.swapaxes(0, 1) @ KERNEL[0, 0]) / x.shape[0]
        return x

    counts = assert_matches_jax(network, (IMAGE[0],), (IMAGE[1, :3],), shapes=["b, t, 16"])
    assert (counts["Shape"], counts["StridedSlice"]) == (1, 2)


def test_mixed_graphs_compile_all_but_the_convolutions():
    def network(x):
        return jnp.cumsum(jnp.tanh(conv(jnp.sin(x) * x + 1) + SHIFT) ** 2, 1)

    graph = lowered(network, IMAGE, target=COMPILED, finish=compile_between_convolutions)
    assert [node.op for node in graph.nodes] == ["compiled", "conv2d", "bias_add", "compiled"]


@pytest.mark.any_jax
def test_a_deep_graph_meets_no_recursion_limit():
    def deep(x):
        for _ in range(1500):
            x = lax.sin(x.T)
        return x

    # Op by op, since XLA takes half a minute to compile this.
    assert assert_matches_jax(deep, (ROWS,), jit=False)["Sin"] == 1500


@pytest.mark.any_jax
def test_the_graph_does_not_grow_with_the_length_of_a_scan():
    short, long = (
        op_counts(converted(recurrence, (normal(n, 5, 40), ROWS))) for n in (100, 10_000)
    )
    assert short == long
