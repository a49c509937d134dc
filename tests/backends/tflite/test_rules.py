"""LiteRT's own operators are used where they are exact, and only there."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal
from jax import lax
from litert_files import export, run, slow

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]


def ops_of(fn, folder, *arrays, **options):
    inputs = {f"x{i}": x for i, x in enumerate(arrays)}
    counts = export(
        lambda _, *xs: fn(*xs), None, folder, inputs, overwrite=True, **options
    ).op_counts
    return {op: count for op, count in counts.items() if op != "RESHAPE"}


def test_a_cache_is_updated_by_one_operator(tmp_path):
    def write(cache, row, place):
        return lax.dynamic_update_slice(cache, row, (0, place, 0))

    for place in (-1, 3, 99):
        counts = ops_of(write, tmp_path, normal(2, 16, 4), normal(2, 1, 4), np.int32(place))
        assert counts["DYNAMIC_UPDATE_SLICE"] == 1 and "GATHER" not in counts


def test_a_reciprocal_root_is_one_operator_unless_it_can_meet_zero_or_infinity(tmp_path):
    x = np.uint8([0, 4, 255])
    assert ops_of(lambda x: lax.rsqrt(x + 1e-6), tmp_path, x) == {"CAST": 1, "ADD": 1, "RSQRT": 1}
    counts = ops_of(lambda x: lax.rsqrt(jnp.maximum(x * 1.0, 1)), tmp_path, x)
    assert counts == {"CAST": 1, "MAXIMUM": 1, "RSQRT": 1}
    assert ops_of(lambda x: lax.rsqrt(x * 1.0), tmp_path, x) == {"CAST": 1, "SQRT": 1, "DIV": 1}
    x = np.float32([-1, 3, np.inf])
    assert "RSQRT" not in ops_of(lambda x: lax.rsqrt(x + 1), tmp_path, x)


def test_a_layer_takes_in_its_bias_and_activation_unless_they_have_another_use(tmp_path):
    w, bias, x = normal(4, 4), normal(4, seed=1), np.int32(9 * normal(3, 4, seed=2))
    layer = {"CAST": 1, "FULLY_CONNECTED": 1}  # Integers need no guard.
    assert ops_of(lambda x: nn.relu6(x * 1.0 @ w + bias), tmp_path, x) == layer
    assert ops_of(lambda x: nn.relu(x * 1.0 @ w) + bias, tmp_path, x) == layer | {"ADD": 1}
    counts = ops_of(lambda x: (y := x * 1.0 @ w, z := y + bias, nn.relu(z)), tmp_path, x)
    assert counts == layer | {"ADD": 1, "RELU": 1}


def test_hard_swish(tmp_path):
    assert ops_of(nn.hard_swish, tmp_path, 4 * normal(9)) == {"HARD_SWISH": 1}
    assert "HARD_SWISH" not in ops_of(lambda x: x * (nn.relu6(x + 2) / 6), tmp_path, 4 * normal(9))


def test_a_scale_of_ones_and_an_offset_of_zeros_are_dropped(tmp_path):
    ones, x = np.ones(300, np.float32), normal(2, 300)
    assert ops_of(lambda x: jnp.tanh(x) * ones + 0 * ones, tmp_path, x) == {"TANH": 1}
    ones[-1] = 2
    assert "MUL" in ops_of(lambda x: jnp.tanh(x) * ones, tmp_path, x)


@pytest.mark.parametrize("padding", ["SAME", slow("VALID")])
@pytest.mark.parametrize(("strides", "groups"), [((2, 2), 4), ((1, 3), 4), slow((2, 2), 1)])
def test_a_strided_dilated_convolution_over_a_dynamic_size(strides, groups, padding, tmp_path):
    layer = nn.Conv(8, (3, 2), strides, padding, kernel_dilation=2, feature_group_count=groups)
    params = layer.init(jax.random.key(0), normal(1, 9, 9, 4))
    report = export(layer.apply, params, tmp_path, {"x": "f32[b,h,w,4]"})
    for x in (normal(1, 5, 3, 4), normal(2, 12, 17, 4)):
        assert_trees_close(run(report, x=x)["output"], layer.apply(params, x))


def test_printing_is_left_out_with_a_warning(tmp_path):
    def noisy(x):
        jax.debug.print("{}", x)
        return lax.cond(x[0] > 0, lambda: (jax.debug.print("yes"), -x)[1], lambda: x)

    with pytest.warns(UserWarning, match="left out"):
        assert ops_of(noisy, tmp_path, normal(2))["IF"] == 1
