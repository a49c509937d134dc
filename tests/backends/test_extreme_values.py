"""With the default settings, on every runtime: huge, long and non-finite inputs."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import needing, normal, slow_on_onnx, written
from jax import lax
from runtimes import run_onnx

import jax2tf

pytestmark = pytest.mark.any_jax

INF, NAN = np.inf, np.nan
KERNEL, SECOND, HEAD = normal(3, 3, 2, 4) / 4, normal(3, 3, 4, 4, seed=1) / 6, normal(4, 3, seed=2)
# Rows with NaN, each infinity and a fill value that overflows, and a clean one.
SPOILED = normal(5, 8, 8, 2)
SPOILED[range(4), 3, 3, 1] = NAN, INF, -INF, -3.4e38


@pytest.fixture(params=["savedmodel", "xla", needing("tflite"), needing("tfjs"), slow_on_onnx()])
def answers(request, tmp_path):
    """For each runtime and output: a label, the export's answer and JAX's."""

    def answers(fn, *args, specs=None):
        feeds = {f"x{i}": x for i, x in enumerate(args)}
        options = {"jit_compile": True} if request.param == "xla" else {}
        to, path = "savedmodel" if options else request.param, tmp_path / "export"
        inputs = dict(zip(feeds, specs or args))
        backend, entry, _ = written(lambda _, *xs: fn(*xs), inputs, path, to, **options)
        if to == "savedmodel":
            with backend.runtimes(path) as runtimes:
                runs = {name: runtime.run(entry, feeds) for name, runtime in runtimes.items()}
        elif to == "tflite":
            runs = {"LiteRT": request.getfixturevalue("litert").run(path, entry.name, feeds)}
        elif to == "onnx":
            runs = {"ONNX Runtime": run_onnx(path, feeds)}
        else:
            node = request.getfixturevalue("node")
            runs = {name: node.run(path, feeds, name) for name in node.backends}
        wanted = dict(zip(entry.outputs, jax.tree.leaves(jax.jit(fn)(*args))))
        return [
            (f"{name} on {where}", got[name], np.asarray(want))
            for where, got in runs.items()
            for name, want in wanted.items()
        ]

    return answers


def assert_exact(found, rtol=1e-4, atol=1e-5):
    for label, got, want in found:
        np.testing.assert_allclose(got, want, rtol, atol, err_msg=label)


def conv(x, kernel):
    return lax.conv_general_dilated(
        x, kernel, (1, 1), "SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )


def features(x):
    x = nn.max_pool(nn.relu(conv(x, KERNEL)), (2, 2), (2, 2))
    return nn.relu6(conv(x, SECOND) + 0.5)


def classify(x):
    return features(x).max((1, 2)) @ HEAD


def test_a_spoiled_row_gives_no_number_that_jax_does_not(answers):
    def fn(x):
        maps = features(x)
        by_step = lax.scan(lambda h, row: (h + row,) * 2, 0 * maps[:, 0], maps.swapaxes(0, 1))[1]
        return {"logits": classify(x), "maps": maps, "by_step": by_step.swapaxes(0, 1)}

    for label, got, want in answers(fn, SPOILED, specs=["float32[b,8,8,2]"]):
        np.testing.assert_allclose(got[-1], want[-1], 1e-4, 1e-5, err_msg=label)
        assert np.isnan(got[:-1]).all(), label


def test_what_no_guard_can_cover_is_exact(answers):
    def fn(x, keep):
        cleaned = jnp.where(abs(x) < 1e30, x, 0)
        return {
            "cleaned first": classify(cleaned),
            "cleaned last": jnp.nan_to_num(classify(2 * x), posinf=9, neginf=-9),
            "masked": jnp.where(keep[:, None], classify(3 * x), 0).sum(0),
            "class": classify(4 * x).argmax(1),
            "reversed": classify(5 * x)[::-1],
            "undefined inside": classify(jnp.log(cleaned)),
        }

    x = np.where(SPOILED < -1e38, -INF, SPOILED)
    assert_exact(answers(fn, x, np.arange(5) == 4))


def test_what_arises_inside_from_finite_inputs(answers):
    def fn(x):
        masked, ratio = jnp.where(x > 9, -INF, x), x / x
        return {
            "masked window": nn.max_pool(masked, (2, 2), (2, 2)),
            "masked order": (masked.argmax(1), jnp.sort(masked, 1), lax.top_k(masked, 1)[0]),
            "overflow": nn.relu(jnp.exp(x) * (x - 999)),
            "average": nn.avg_pool(ratio, (2, 2), (2, 2)),
            "average inside": nn.avg_pool(ratio, (3, 3), padding="SAME", count_include_pad=False),
            "least of integers": (x > 0).astype("int32").argmin(1),
            "undefined": (jnp.exp(ratio), jnp.clip(ratio, 0, 6), ratio.max(1), ratio.argmin(1)),
            "either undefined": (jnp.minimum(ratio, masked * 0), jnp.maximum(1, ratio)),
            "softmax": jax.nn.softmax(ratio),
        }

    x = np.round(2 * normal(1, 4, 4, 2))
    x[0, :, :2] = 999
    assert_exact(answers(fn, x))


def test_huge_arguments(answers):
    def fn(x, position):
        names = ["sin", "cos", "sqrt", "rsqrt", "log", "log1p", "exp"]
        squashed = jnp.tanh(x)
        return {name: getattr(lax, name)(x) for name in names} | {
            "power": (x**2.0, lax.pow(x, position[0] * 0.0 + 3)),
            "rotary": (jnp.sin(position * 0.7), jnp.cos(position * 0.7)),
            "bounded": (jnp.sin(squashed), jnp.cos(squashed), jnp.exp(squashed)),
            "known": (jnp.log(position**2.0 + 1), jnp.exp(position * 1e-9), lax.rsqrt(x * x + 1)),
        }

    sizes = 2 ** np.random.default_rng(0).uniform(-4, 127.9, 400)
    x = np.float32([*sizes, *-sizes, 88.5, 1.7e9, 3.4e38, 0, INF, NAN])
    # The angle that is left of a huge one is below 500, where floats are 3e-5 apart.
    assert_exact(answers(fn, x, np.int32([0, 70_000, 1_700_000_000, 2**31 - 1])), atol=5e-5)


def test_shifts_and_scales_keep_their_order(answers):
    start, offset = np.float32([1.7e9, 0]), np.float32([0.5, 1])

    def fn(x, y):
        return {
            "constants": (x - start) + offset,
            "input": (x - y) + 0.5,
            "behind a layer": ((x @ np.eye(2, dtype="f") - start) * 1e-3 + offset),
            "normalised image": (x[None, None] - start) * np.float32([0.3, 2]) + offset,
        }

    x = np.float32([[1.7e9, 0], [1.7e9 + 128, 3]])
    for label, got, _ in answers(fn, x, x):
        # Not jax.jit's, which merges the constants itself in some releases.
        want = fn(x, x)[label.split(" on ")[0].replace("_", " ")]
        np.testing.assert_allclose(got, want, 1e-6, err_msg=label)


@pytest.mark.parametrize("spec", ["float32[1,70001,2]", "float32[b,t,2]"])
def test_long_sums(answers, spec):
    def fn(x):
        running = x.cumsum(1), lax.cumsum(x, 1, reverse=True)
        return x.mean(1), x.sum(), x[0, :, 0] @ (x / x)[0, :, 1], running

    # Added one after another, each of these is rounded down, and the sum is off by 7e-4.
    x = 200.1 + np.round(9 * normal(1, 70001, 2))
    assert_exact(answers(fn, x, specs=[spec]), rtol=1e-4)


@pytest.mark.needs("tflite")
@pytest.mark.parametrize("quantize", ["dynamic", "int8"])
def test_a_quantised_model_gives_no_class_for_a_spoiled_row(quantize, tmp_path, litert):
    first, second = normal(64, 64) / 8, normal(64, 32, seed=1) / 8

    def fn(_, x):
        logits = jnp.tanh(x @ first) @ second
        return {"logits": logits, "best": logits.argmax(1)}

    x = normal(3, 64, seed=2)
    options = {"inputs": {"x": "float32[b,64]"}, "examples": [{"x": x}], "quantize": quantize}
    report = jax2tf.export(fn, None, tmp_path / "m.tflite", **options)
    x[1, 5] = NAN
    got, want = litert.run(report.path, "serving_default", {"x": x}), fn(None, x)
    np.testing.assert_array_equal(np.isnan(got["logits"]), np.isnan(want["logits"]))
    assert got["best"][1] == want["best"][1]
