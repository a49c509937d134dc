"""What Micro lacks or computes otherwise, held against JAX on its own interpreter."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, written
from jax import lax
from primitive_cases import CASES

import jax2tf
from jax2tf.backends.micro.runtime import MicroRuntime

pytestmark = [pytest.mark.needs("micro"), pytest.mark.any_jax]

LARGEST = np.finfo(np.float32).max
SPECIAL = np.float32([np.nan, np.inf, -np.inf, LARGEST, -LARGEST, 3e38, 0, -0.0, 1, -1, 0.5, -3])
LEFT, RIGHT = (x.ravel() for x in np.meshgrid(SPECIAL, SPECIAL))
WORDS = np.random.default_rng(0).integers(-(2**31), 2**31, (4, 6)).astype(np.int32)
IDS = np.int32([3, -1, 9, 3])


@pytest.fixture(scope="module")
def micro():
    with MicroRuntime() as runtime:
        yield runtime


@pytest.fixture
def matches_jax(micro, tmp_path):
    """Asserts that Micro gives JAX's answer, and returns the file's op counts."""

    def compare(fn, *args, tolerance=1e-5):
        def leaves(_, *xs):
            ys = jax.tree.leaves(fn(*xs))
            return [part for y in ys for part in ([y.real, y.imag] if jnp.iscomplexobj(y) else [y])]

        feeds = {f"x{i}": np.asarray(x) for i, x in enumerate(args)}
        backend, entry, ops = written(leaves, feeds, tmp_path / "out", "micro")
        got = micro.run(tmp_path / "out", backend.as_stored(entry, feeds))
        for name, want in zip(entry.outputs, jax.jit(leaves)(None, *args), strict=True):
            if jnp.issubdtype(want.dtype, jnp.floating):
                want = want.astype(np.float32)
                np.testing.assert_allclose(got[name], want, tolerance, tolerance, err_msg=name)
            else:
                np.testing.assert_array_equal(got[name], want, err_msg=name)
        return ops

    return compare


def test_arithmetic_keeps_infinity_apart_from_the_largest_float(matches_jax):
    def fn(x, y):
        pairs = jnp.stack([x, y], 1)
        window = (1, 1, 2, 1), (1, 1, 1, 1), "VALID"
        return (
            *(x + y, x - y, x * y, x / y, -3 * x, x / 0.25, 1 / (x * 0), jnp.maximum(x, y)),
            *(pairs.max(1), pairs.min(1), pairs.argmax(1), jax.nn.softmax(pairs)),
            lax.reduce_window(pairs[None, :, :, None], -np.inf, lax.max, *window),
            *(jax.nn.relu6(x), jax.nn.hard_swish(x), jax.nn.gelu(x)),
        )

    matches_jax(fn, LEFT, RIGHT)


def test_layers_without_a_guard_keep_infinity(matches_jax):
    def fn(x):
        dense = jax.nn.relu(x @ np.float32([[1, 0.25], [0.5, -0.5]]) + np.float32([1, 2]))
        image = lax.conv(x[None, None], np.float32([[[[2, 0.25]]]]), (1, 1), "VALID")
        return dense.argmax(1), jnp.isinf(dense), jnp.isinf(image)

    matches_jax(fn, np.stack([LEFT, RIGHT], 1))


def test_a_guarded_network_keeps_its_plain_kernels(matches_jax):
    first, second = normal(6, 8), normal(8, 3)
    ops = matches_jax(lambda x: jax.nn.hard_swish(jnp.tanh(x @ first)) @ second, normal(2, 6))
    assert (ops["FULLY_CONNECTED"], ops["HARD_SWISH"]) == (2, 1)
    assert not {"ADD_N", "SELECT_V2", "BATCH_MATMUL"} & ops.keys()


def test_integer_weights_are_scaled_beforehand_and_not_in_ram(matches_jax):
    weights, scales = jnp.int8(normal(32, 256) * 30), np.linspace(0.01, 0.02, 256, dtype=np.float32)
    ops = matches_jax(lambda x: x @ (weights.astype(np.float32) * scales), normal(1, 32))
    assert ops["FULLY_CONNECTED"] == 1


def test_powers_and_functions(matches_jax):
    def fn(x, y):
        unary = (jnp.negative, jnp.exp, jnp.log, jnp.sqrt, lax.rsqrt, jnp.sin, jnp.cos)
        return x**y, x**0.3, 2.0**y, [f(y) for f in unary]

    ordinary = (abs(LEFT) < 1e38) | ~np.isfinite(LEFT)
    matches_jax(fn, LEFT[ordinary], RIGHT[ordinary])


def test_whole_powers_of_two_are_exact(matches_jax):
    matches_jax(lambda y: 2.0**y, np.arange(-20, 31, dtype=np.float32), tolerance=0)


def test_integers_beyond_what_a_float_holds(matches_jax):
    def fn(x, ids):
        small, table = x % 7, jnp.arange(24, dtype=np.uint8) * 10
        return (
            *(x.T, x[ids], jnp.asarray(WORDS)[ids], table[ids], jnp.where(x > 0, x, ids[0])),
            *((each.sum(1), each.max(0), each.min()) for each in (x, jnp.clip(small, 0, 6))),
            *(x & x[::-1], x | 5, x ^ 77, x >> 3, jnp.clip(x, 0, 999) & 15, (x > 0).any(0)),
            jnp.broadcast_to(x[0, 0] > 0, (3,)),
            (jnp.arange(20_000) == ids[0]).argmax(),
        )

    matches_jax(fn, WORDS, IDS)


def test_narrow_inputs_and_outputs(matches_jax):
    def fn(image, samples):
        return image / 255, image + 1, samples * 2, samples.astype(np.uint32)

    matches_jax(fn, WORDS.astype(np.uint8), WORDS.astype(np.int16))


def test_sorting_and_scattering(matches_jax):
    def fn(x, ids):
        rows, new = jnp.nan_to_num(x[5:10]), x[8:]
        updates = (rows.at[ids].add, rows.at[ids].multiply, rows.at[ids].max)
        return lax.top_k(x, 5), [f(new) for f in updates], rows.at[ids[:3]].set(new[:3])

    matches_jax(fn, SPECIAL, IDS)


def test_more_parts_than_the_kernel_joins(matches_jax):
    matches_jax(lambda x: jnp.concatenate([x + n for n in range(1, 24)]), IDS)


def test_a_convolution_in_three_dimensions(matches_jax):
    kernel = normal(2, 1, 2, 2, 2)
    matches_jax(lambda x: lax.conv(x, kernel, (1, 1, 2), "SAME"), normal(1, 1, 3, 3, 4))


def test_random_bits_take_few_operators(matches_jax):
    ops = matches_jax(lambda key: jax.random.bits(key, (5,)), np.uint32([1, 2**32 - 5]))
    assert sum(ops.values()) < 200


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(CASES.keys() - {"complex_extremes_by_scatter"}))
def test_primitive_case(name, matches_jax):
    fn, args = CASES[name]
    matches_jax(fn, *args, tolerance=1e-4)


@pytest.mark.parametrize(
    "divide",
    [
        lambda y: 1 / jnp.where(y < 2, y, 1),
        lambda y: 1 / jnp.log1p(y),
        lambda y: lax.rsqrt(y[::-1]),
        lambda y: lax.while_loop(
            lambda s: s[0] < y[-1], lambda s: (s[0] + 4, s[1] / y), (0, 1 + y)
        ),
        lambda y: 1 / lax.cond(y[-1] > 0, lambda: y * y[-1], lambda: y),
    ],
    ids=["select", "log1p", "rsqrt", "loop", "branch"],
)
def test_a_negative_zero_reaches_its_divisor(matches_jax, divide):
    # Without subnormal quotients, which JAX flushes to zero.
    usual = ~np.isin(abs(LEFT), [LARGEST, SPECIAL[5]]) & ~np.isin(abs(RIGHT), [LARGEST, SPECIAL[5]])
    matches_jax(lambda x, y: divide(x * y), LEFT[usual], RIGHT[usual])


@pytest.mark.slow
def test_a_binomial_draw_that_is_certain_ends(tmp_path):
    def draw(_, p):
        return jax.random.binomial(jax.random.key(0), 5, p)

    p = np.float32([0, 0.3, 1])
    report = jax2tf.export(draw, None, tmp_path / "m", inputs={"p": p}, to="micro", time_limit=20)
    assert report.max_error == 0
