"""Narrow floats that travel in float32 round, overflow and underflow where JAX's do."""

import jax
import jax.numpy as jnp
import ml_dtypes
import numpy as np
import pytest
from helpers import needing, normal, written
from jax import lax
from litert_files import run

import jax2tf

pytestmark = pytest.mark.any_jax

SMALL_RUNTIMES = [needing("tflite"), needing("tfjs")]
NARROW = [np.float16, jnp.bfloat16, jnp.float8_e4m3fn, jnp.float8_e5m2]


def answers(fn, feeds, path, to, params=None, inputs=None):
    """On each of the format's runtimes, with the inputs as they are given."""
    backend, entry, _ = written(fn, inputs or feeds, path, to, params=params)
    with backend.runtimes(path) as runtimes:
        return [runtime.run(entry, feeds) for runtime in runtimes.values()]


def assert_exact(found, want):
    for got in found:
        assert got.keys() == want.keys()
        for name, y in want.items():
            np.testing.assert_array_equal(np.float32(got[name]), np.float32(y), err_msg=name)


def near_every_number(dtype):
    """The dtype's numbers, the ties between them, and float32's neighbours of the ties."""
    size = np.dtype(dtype).itemsize
    with np.errstate(all="ignore"):
        numbers = np.arange(256**size, dtype=f"u{size}").view(dtype).astype(np.float64)
        numbers = np.where(np.isnan(numbers), np.nan, numbers)
        steps = np.diff(grid := np.unique(numbers[np.isfinite(numbers)]))
        ties = np.float32([*(grid[1:] - steps / 2), grid[-1] + steps[-1] / 2])
        near = [np.nextafter(ties, np.float32(side)) for side in (-np.inf, np.inf)]
    x = np.concatenate([np.float32(numbers), ties, *near, np.float32([1e-30, 7e4, 3.4e38])])
    return x[~(np.abs(x) < np.finfo(np.float32).tiny)]  # XLA flushes float32's subnormals.


@pytest.mark.parametrize("to", SMALL_RUNTIMES)
def test_every_rounding_of_a_cast(to, tmp_path):
    feeds = {np.dtype(dtype).name: near_every_number(dtype) for dtype in NARROW}

    def fn(_, float16, bfloat16, float8_e4m3fn, float8_e5m2):
        pairs = zip(feeds, (float16, bfloat16, float8_e4m3fn, float8_e5m2))
        return {name: x.astype(name).astype(np.float32) for name, x in pairs}

    assert_exact(answers(fn, feeds, tmp_path / "m", to), jax.jit(fn)(None, **feeds))


def arithmetic(_, x):
    results = {}
    for dtype in NARROW:
        info, y = ml_dtypes.finfo(dtype), x.astype(dtype)
        large, small = y * dtype(info.max / 4), y * dtype(info.tiny)
        found = {
            "absorbed": (y * dtype(info.eps) + y[::-1]) - y[::-1],
            "overflow": jnp.isinf(large * y / 8),
            "guarded": jnp.where(jnp.isfinite(large + large), y, 0),
            "product": jnp.abs(large[None, :2]) @ jnp.full((2, 1), 64, dtype),
            "widened": (y * y).astype(np.float32) - 1,
        }
        if info.bits == 16:
            found["carried"] = lax.fori_loop(0, 9, lambda _, c, y=y: c * y + 1, y)
        if dtype != jnp.bfloat16:  # Whose subnormals are float32's.
            found["underflow"] = small * y * y[::-1]
        if dtype == np.float16:
            found["sum"] = lax.reduce_sum(jnp.abs(y) * 1000, (0,))
            found["running"] = jnp.cumsum(jnp.round(jnp.abs(y[:8])) * 8192)
        results |= {f"{name}_{info.dtype}": z for name, z in found.items()}
    return results


@pytest.mark.parametrize("to", ["savedmodel", *SMALL_RUNTIMES])
def test_arithmetic(to, tmp_path):
    x = normal(64) * 3

    def fn(_, x):
        results = arithmetic(_, x)
        return {name: y if y.itemsize > 1 else y.astype(x.dtype) for name, y in results.items()}

    assert_exact(answers(fn, {"x": x}, tmp_path / "m", to), jax.jit(fn)(None, x))


@pytest.mark.parametrize("to", SMALL_RUNTIMES)
def test_an_input_that_is_passed_as_float32_is_rounded(to, tmp_path):
    def fn(_, x):
        return {"y": x.astype(np.float32) - 1}

    x = np.float32([1.001, 1.01, 257])
    found = answers(fn, {"x": x}, tmp_path / "m", to, inputs={"x": "bfloat16[3]"})
    assert_exact(found, fn(None, jnp.bfloat16(x)))


def stored_size(path):
    return sum(file.stat().st_size for file in [path, *path.glob("*.bin")] if file.is_file())


@pytest.mark.parametrize("to", SMALL_RUNTIMES)
@pytest.mark.parametrize(("smallest", "bytes_each"), [(1e-7, 2), (1e-20, 4)])
def test_bfloat16_weights_are_exact(to, smallest, bytes_each, tmp_path):
    def fn(weights, x, ids):
        w, table, offsets = (each.astype(np.float32) for each in weights)
        return {"layer": x @ w, "rows": table[ids], "codes": weights[1][ids], "sum": x * offsets}

    shape = (128, 128)
    weights = [jnp.bfloat16(normal(*shape, seed=i)).at[3, 5].set(smallest) for i in range(3)]
    feeds = {"x": np.eye(128, dtype=np.float32), "ids": np.int32([3, 7])}
    found = answers(fn, feeds, tmp_path / "m", to, weights)
    assert_exact(found, jax.jit(fn)(weights, **feeds))
    assert stored_size(tmp_path / "m") / (3 * 128 * 128) == pytest.approx(bytes_each, abs=0.2)


@pytest.mark.needs("tflite")
def test_a_small_correction_to_int8_weights_is_kept(tmp_path):
    def fn(codes, x):
        return {"y": x @ (codes * np.float32(0.5) + np.float32(1e-5))}

    codes, x = jnp.int8(np.clip(normal(64, 64) * 2, -4, 4)), np.eye(64, dtype=np.float32)
    assert_exact(answers(fn, {"x": x}, tmp_path / "m", "tflite", codes), fn(codes, x))


@pytest.mark.needs("tflite")
def test_scaled_weights_stay_a_layers_constants(tmp_path):
    def fn(w, x):
        return jnp.tanh(x @ w.astype(np.float32) + 1) @ w.astype(np.float32).T

    weights = jnp.bfloat16(normal(64, 64)).at[0, 0].set(1e-7)
    *_, counts = written(fn, {"x": "f32[b,64]"}, tmp_path / "m", "tflite", params=weights)
    assert (counts["FULLY_CONNECTED"], counts["MUL"]) == (2, 2) and "BATCH_MATMUL" not in counts


@pytest.mark.needs("tflite")
def test_float16_overflows_in_a_quantised_model(tmp_path):
    def fn(w, x):
        y = (x @ w).astype(np.float16) * 300
        return jnp.where(jnp.isfinite(y), y, 0).astype(np.float32)

    weights, options = np.abs(normal(64, 64)), {"inputs": {"x": "f32[1,64]"}, "quantize": "dynamic"}
    report = jax2tf.export(fn, weights, tmp_path / "m.tflite", **options, ranges={"x": (-1, 1)})
    x = np.full((1, 64), 20, np.float32)
    assert not fn(weights, jnp.asarray(x)).any() and not run(report, x=x)["output"].any()
