"""The places where TensorFlow's own ops disagree with JAX."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import MODES, assert_matches_jax, normal
from jax import lax

pytestmark = pytest.mark.any_jax
every_mode = pytest.mark.parametrize("mode", MODES)
# Where the other modes write the same ops, or leave the work to JAX's own lowering.
plain_first = pytest.mark.parametrize(
    "mode", ["plain", *(pytest.param(mode, marks=pytest.mark.slow) for mode in ("xla", "native"))]
)
NAN, INF = np.nan, np.inf
AWKWARD = np.float32([[NAN, 3, -INF, 3], [-0.0, 0.0, INF, -NAN], [-INF] * 4, [2, -2, 2, -2]])


def every_pair(values, dtype):
    return tuple(np.meshgrid(*[np.array(values).astype(dtype)] * 2))


@every_mode
def test_indices_out_of_range(mode):
    def function(x, i):
        reads = [x.at[i].get(mode=m) for m in ("clip", "fill")], x[:, i], jnp.take(x, i)
        writes = x.at[i].add(1.0), x.at[i].max(9.0, mode="clip"), x.at[i[1:]].set(7.0)
        start = (i[-1], i[0])
        slices = lax.dynamic_slice(x, start, (2, 2)), lax.dynamic_update_slice(x, x[:2, :1], start)
        return reads, writes, slices

    assert_matches_jax(function, (normal(3, 4), np.int32([-50, -3, 2, 3, 2**31 - 1])), mode=mode)


@pytest.mark.parametrize("dtype", ["int32", "uint8"])
@plain_first
def test_integer_division(mode, dtype):
    pairs = every_pair([0, 1, -1, 5, -5, 17, -(2**31), 2**31 - 1], dtype)
    assert_matches_jax(lambda a, b: (lax.div(a, b), lax.rem(a, b), a // b, a % b), pairs, mode=mode)


@pytest.mark.parametrize("dtype", ["int16", "uint32"])
@plain_first
def test_shifts(mode, dtype):
    shifts = (lax.shift_left, lax.shift_right_logical, lax.shift_right_arithmetic)
    pairs = every_pair([0, 1, -3, 15, 16, 31, 32, 77], dtype)
    assert_matches_jax(lambda a, b: [shift(a, b) for shift in shifts], pairs, mode=mode)


@every_mode
def test_extremes_of_nan_and_infinity(mode):
    def function(x):
        pooled = lax.reduce_window(x, -INF, lax.max, (1, 2), (1, 2), "VALID")
        pairwise = jnp.maximum(x, x.T), jnp.minimum(x, 1), jax.nn.relu(x), lax.clamp(-1.0, x, 1.0)
        return pooled, pairwise, x.max(1), x.min(0), lax.cummax(x, 1), x.argmax(1), x.argmin(1)

    assert_matches_jax(function, (AWKWARD,), mode=mode)


@plain_first
def test_order_of_nan_zeros_and_ties(mode):
    def function(x):
        return jnp.sort(x), jnp.argsort(x), jnp.argsort(x, descending=True), lax.top_k(x[2:], 3)

    assert_matches_jax(function, (AWKWARD,), mode=mode)


@plain_first
def test_rounding_and_saturation(mode):
    def function(x):
        casts = [x.astype(t) for t in ("int8", "uint16", "int32", "uint32", "bool", "bfloat16")]
        return casts, jnp.round(x), lax.round(x), jnp.sign(x), lax.rem(x, 2.0)

    x = np.float32([0.5, 1.5, -2.5, 0.49999997, -0.7, 130, -7e4, 2**31, -3e30, INF, -INF, NAN])
    assert_matches_jax(function, (x,), mode=mode, tolerance=0)


@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@every_mode
def test_halves_accumulate_in_float32(mode, dtype):
    def function(x):
        return x.sum(1), x.mean(1), x @ x.T, jnp.dot(x, x.T, preferred_element_type="float32")

    assert_matches_jax(function, (np.ones((1, 4100), dtype),), mode=mode, tolerance=0)


@plain_first
def test_promotion(mode):
    def function(byte, half, flag):
        return byte + 200, byte / 3, half * 3, flag + flag, flag * 1.5, byte * half, flag.sum()

    args = np.uint8([3, 250]), np.float16([0.5, 7]), np.array([True, True])
    assert_matches_jax(function, args, mode=mode)


@plain_first
def test_64_bits(mode):
    def function(x, n):
        loop = lax.scan(lambda c, v: (c + v, c), 0.0, x)
        return loop, x[n % 3], x.argmax(), n * n, n >> 33, jnp.sort(x), x.astype("int64")

    with jax.enable_x64(True):
        args = np.array([1 + 1e-13, 1, 2.0**40]), np.array([2**40 + 1, -5])
        assert_matches_jax(function, args, mode=mode, tolerance=1e-15)


@plain_first
def test_empty_arrays(mode):
    def function(none, x):
        return (
            [none.sum(0), none.prod(0), none.min(0, initial=3), (none > 0).any(), none.T @ none],
            [jnp.vstack([none, x]), jnp.pad(none, 1), jnp.sort(none, 0), x[none.argmax(1)]],
            x.at[none.argmax(1)].add(none),
            lax.scan(lambda c, row: (c + row, c), x[0], none),
        )

    assert_matches_jax(function, (normal(0, 3), normal(2, 3)), mode=mode)


@plain_first
def test_rank_nine(mode):
    def function(a, b):
        y = jnp.where(a < b, a + b, b)
        return y.T, y.max((1, 3, 5, 7)), jnp.pad(y, 1)[..., ::2], y.cumsum(4), y.argmax(2), y @ y

    args = normal(*(2, 1) * 4, 2), normal(*(1, 2) * 4, 1, seed=1)
    assert_matches_jax(function, args, mode=mode)


@plain_first
def test_window_sums_and_tied_pooling_gradients(mode):
    def pooled(operation, start, x):
        return lax.reduce_window(x, start, operation, (1, 3, 3, 1), (1, 2, 1, 1), "SAME")

    def function(x):
        return pooled(lax.add, 0.0, x), jax.grad(lambda x: pooled(lax.max, -INF, x).sum())(x)

    assert_matches_jax(function, (np.round(normal(1, 5, 4, 2)),), mode=mode)
