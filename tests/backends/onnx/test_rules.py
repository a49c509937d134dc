"""Each rule against JAX on ONNX Runtime, at the values where its kernels and JAX's part."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal, written
from jax import lax
from jax.core import min_dim
from runtimes import run_onnx

pytestmark = [pytest.mark.needs("onnx"), pytest.mark.any_jax]

INF, NAN = np.inf, np.nan
FLOATS = np.float32([0, -0.0, 1, -1, 0.5, -2.5, 3, 1e-6, 100, -1e4, INF, -INF, NAN])
OTHER_OPSETS = [13, *(pytest.param(n, marks=pytest.mark.slow) for n in range(14, 29) if n != 23)]


@pytest.fixture
def check(tmp_path):
    """Writes `fn` with a dynamic first axis, and compares element by element. Gives the ops."""
    paths = (tmp_path / f"{n}.onnx" for n in itertools.count())

    def check(fn, *args, rtol=1e-5, atol=1e-6, also=(), **settings):
        specs = {
            f"x{i}": f"{x.dtype}[{','.join(map(str, ('b', *x.shape[1:])))}]"
            for i, x in enumerate(args)
        }
        path = next(paths)
        with jax.enable_x64(any(x.dtype.itemsize == 8 for x in args)):
            _, entry, counts = written(lambda _, *xs: fn(*xs), specs, path, "onnx", **settings)
            for arrays in (args, *also):
                got = run_onnx(path, dict(zip(specs, arrays)))
                for name, want in zip(entry.outputs, jax.tree.leaves(jax.jit(fn)(*arrays))):
                    want = np.asarray(want, np.float32 if want.dtype == jnp.bfloat16 else None)
                    if want.dtype.kind == "f":
                        np.testing.assert_allclose(got[name], want, rtol, atol, err_msg=name)
                    else:
                        np.testing.assert_array_equal(got[name], want, err_msg=name)
                    assert (got[name].shape, got[name].dtype) == (want.shape, want.dtype)
        return counts

    return check


def all_pairs(values):
    return [side.ravel() for side in np.meshgrid(values, values)]


def edges(dtype):
    limits = np.iinfo(dtype)
    return np.array([0, 1, -1, 7, -7, 33, limits.max // 3, limits.max, -limits.max - 1], object)


def integers(dtype):
    return np.array([x % 2**64 for x in edges(dtype)], np.uint64).astype(dtype)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_floats_at_their_edges(check, dtype):
    unary = "neg abs square floor ceil sqrt rsqrt exp log sin cos tan asin acos atan erf tanh"

    def fn(x, y):
        results = {name: getattr(lax, name)(x) for name in unary.split()}
        binary = "add sub mul div pow rem atan2 max min eq ne lt le gt ge"
        results |= {name: getattr(lax, name)(x, y) for name in binary.split()}
        return results | {"round": jnp.round(x), "cast": x.astype(np.int32)}

    check(fn, *all_pairs(FLOATS.astype(dtype)), rtol=200 * np.finfo(dtype).eps, atol=0)


def test_plain_ops_are_one_operator_each(check):
    def fn(x):
        return jnp.where(x > 0, jax.nn.sigmoid(x), jnp.tanh(x)) / jnp.where(x == 0, 1, x)

    operators = {"Greater": 1, "Equal": 1, "Where": 2, "Sigmoid": 1, "Tanh": 1, "Div": 1}
    assert check(fn, normal(5)) == operators


def test_sigmoid_and_tanh_before_a_logarithm(check):
    def fn(x):
        carried = lax.fori_loop(0, 2, lambda _, y: lax.logistic(x), x)
        return jnp.log(carried), jnp.isnan(jnp.log(1 - jnp.tanh(x) ** 2))

    check(fn, np.linspace(-40, 12, 5000, dtype=np.float32))


def test_a_tiny_probability_keeps_its_digits(check):
    check(lambda x: jax.nn.sigmoid(x)[:, 0], normal(9, 1) - 20, atol=0)


def test_a_selected_zero_keeps_its_sign(check):
    def fn(x, y):
        return 1 / jnp.where(x > 0, y, x), jnp.arctan2(jnp.where(x[0] == 0, y, 1), -1)

    check(fn, *all_pairs(FLOATS))


def test_orders_with_nan_infinity_and_signed_zero(check):
    def fn(x):
        numbers = jnp.nan_to_num(x).astype(np.int32)
        extremes = x.max(1), x.min(1), x.argmax(1), numbers.argmin(1), numbers.max(1)
        return extremes, jnp.sort(x), jnp.argsort(x), lax.top_k(x, 1)

    check(fn, np.stack(all_pairs(FLOATS), 1))


@pytest.mark.parametrize(
    "dtype",
    ["int32", "uint64"]
    + [pytest.param(x, marks=pytest.mark.slow) for x in ("int64", "uint32", "int8", "uint16")],
)
def test_integers_are_exact_over_their_whole_range(check, dtype):
    def fn(x, y):
        shifts = lax.shift_left, lax.shift_right_arithmetic, lax.shift_right_logical
        both = jnp.stack([x, y])
        return {
            "arithmetic": (x * y, x - y, lax.div(x, y), lax.rem(x, y), x // y, -x, abs(x), x < y),
            "bits": (~x, x & y, x | y, x ^ y, [shift(x, y) for shift in shifts]),
            "sums": (lax.reduce_sum(both, (0, 1)), lax.reduce_sum(x[1:], (0,)), lax.cumsum(x)),
            "others": (lax.reduce_prod(both, (0,)), both.max(0), jnp.sort(x)),
        }

    x, y = all_pairs(integers(dtype))
    check(fn, x, y, also=[(x[:1], y[:1])])


def test_booleans(check):
    def fn(x, y):
        logic = ~x, x & y, x | y, x ^ y, x == y, x != y, jnp.where(x, y, ~y), jnp.pad(x, 1)
        return logic, x.sum(), x[1:].any(), y[1:].all()

    x, y = all_pairs([True, False])
    counts = check(fn, x, y, also=[(x[:1], y[:1])])
    assert "CumSum" not in counts, "a count cannot overflow, and so is a plain sum"


def moves(x, ids):
    rows = x.shape[0]
    return [
        *jnp.split(x, [1], 1),
        x.T[::-1, ::2],
        lax.slice_in_dim(x, 0, min_dim(rows, 2)) + x[:1] * (rows // 2 + rows % 2),
        jnp.concatenate([x, jnp.pad(x, ((1, 0), (0, 0)), constant_values=2)]),
        jnp.broadcast_to(x, (rows, *x.shape)).reshape(-1, rows, 2),
        lax.dynamic_slice(x, (ids[0], ids[-1]), (1, 2)),
        lax.dynamic_update_slice(x, x[:1, :2] + 1, (ids[0], 9)),
        x[ids],
        jnp.take(x, ids, 0),
        x.at[ids].set(x + 1),
        jnp.arange(rows)[:, None] + jnp.arange(4),
        (x.sum(0), x.prod(1), x.mean(1), jnp.cumsum(x[::-1], 0)),
    ]


def scatters(x, ids):
    return [getattr(x.at[ids], how)(2 * x) for how in ("add", "mul", "max", "min")]


ROWS, IDS = normal(6, 4), np.int32([2, -1, 2, 9, -30, 0])


def test_moves_with_dynamic_sizes_and_indices_out_of_range(check):
    check(lambda *xs: [moves(*xs), scatters(*xs)], ROWS, IDS, also=[(ROWS[:1], IDS[3:4])])


def test_many_updates_of_one_row_all_count(check):
    ids = np.arange(200_000, dtype=np.int32) % 3
    check(lambda ids: jnp.zeros((3, 8)).at[ids].add(1), ids, rtol=0)


def test_an_empty_batch_and_the_mean_of_nothing(check):
    x = normal(3, 4, 6)
    check(lambda x: jnp.tanh(x.reshape(-1, 6)).reshape(x.shape[0], 2, 12), x, also=[(x[:0],)])
    check(lambda x: (x[1:].mean(0), x[1:].reshape(-1, 3)), x, also=[(x[:1],)])


def loops(x):
    def step(total, row):
        return jnp.tanh(total + row * x[0]), total

    def doubling(total, _):
        return 2 * total + x[0], total

    return [
        lax.scan(step, x[0], x),
        lax.scan(step, x[0], x, reverse=True),
        lax.scan(doubling, x[0], length=5, reverse=True),
        lax.while_loop(lambda y: y[0] < 20, lambda y: abs(y) + x.shape[0], x[0]),
        lax.switch(jnp.int32(x[0, 0] > 0), [lambda: x, lambda: -x]),
    ]


def test_control_flow_is_scan_loop_and_if(check):
    counts = check(loops, ROWS, also=[(-ROWS[:1],), (ROWS + 30,)])
    assert [counts[op] for op in ("Scan", "Loop", "If")] == [2, 2, 1]
    assert "ScatterND" not in counts


def test_a_scan_that_may_have_no_steps(check):
    check(lambda x: lax.scan(lambda c, y: (c * y, c), x[0], x[1:]), ROWS, also=[(ROWS[:1],)])


def draws(keys):
    first, second = jax.random.split(keys[0])
    return jax.random.bits(first, (5,)), jax.random.uniform(second, (keys.shape[0], 3))


def test_random_draws_are_jaxs_bits(check):
    check(draws, np.uint32([[7, 4_000_000_000], [0, 0]]), rtol=0, atol=0)


@pytest.mark.parametrize(
    ("dtype", "opset"), [("float16", 23), ("float32", 23), ("float64", 23), ("float32", 26)]
)
def test_bitcasts(check, dtype, opset):
    limits, integer = np.finfo(dtype), f"i{np.dtype(dtype).itemsize}"
    extremes = [limits.max, limits.tiny, limits.smallest_subnormal, 1 - limits.epsneg]
    x = np.concatenate([FLOATS.astype(dtype), extremes, np.negative(extremes)], dtype=dtype)

    def fn(x, bits):
        return x.view(integer), x.view(np.uint8), bits.view(dtype)

    counts = check(fn, x, x.view(integer), rtol=0, atol=0, opset=opset)
    assert ("BitCast" in counts) == (opset == 26)


def test_half_floats_round_at_each_step(check):
    def fn(x):
        y = x.astype(jnp.float16) * 300
        return jnp.where(jnp.isfinite(y), y, 0), x.astype(jnp.bfloat16).T[::-1]

    check(fn, np.float32([[300, 1.0003, -0.1]]), rtol=0, atol=0)


@pytest.mark.parametrize("opset", OTHER_OPSETS)
def test_other_opsets_give_the_same_answers(check, opset):
    def fn(x, ids):
        return moves(x, ids), loops(x), x.max(1), (x > 0).all(0), ids ^ 5, ids >> 1

    check(fn, ROWS, IDS, opset=opset)


def test_extremes_are_scattered_by_sorting_before_opset_18(check):
    check(scatters, ROWS, IDS, opset=16)


def test_the_mean_of_no_elements_is_nan(check):
    def fn(x):
        return x[1:].mean(0), x[:, :0].mean(1)

    assert "ReduceMean" not in check(fn, normal(5, 3), also=[[normal(1, 3)]])
