"""Default files on LiteRT.js's WebGPU delegate, in Chromium, in the forms that it gets wrong.

Each program is a file of its own, since only a file's largest stretch of ops may be delegated.
"""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delegated_models import DELEGATED
from helpers import normal, written
from jax import lax
from litert_files import in_chromium, run

import jax2tf

pytestmark = [pytest.mark.needs("browser"), pytest.mark.needs("tflite"), pytest.mark.any_jax]

IMAGE, INTEGERS = normal(1, 5, 6, 6), np.int32([[7, -7, 2**24 + 1, 123456789]])
EDGES = [(0, 0), (1, 1), (1, 1), (0, 0)]


def convolve(x, weights, groups=1, padding="SAME"):
    axes = ("NHWC", "HWIO", "NHWC")
    return lax.conv_general_dilated(x, weights, (1, 1), padding, None, None, axes, groups)


def pool(x, start, join, padding="VALID"):
    return lax.reduce_window(x, start, join, (1, 3, 3, 1), (1, 2, 2, 1), padding)


def along_each_axis(shape):
    x, fixed = normal(*shape), normal(*shape, seed=1)
    yield "constant", lambda x: fixed - x, x
    yield "compared", lambda x: jnp.where(x > fixed, x, 0), x
    yield "scalar", lambda x: x.sum() - fixed, x
    yield "softmax", jax.nn.softmax, x
    for axis in [axis for axis, size in enumerate(shape) if size > 1]:
        edges = [(1, 2) if other == axis else (0, 0) for other in range(x.ndim)]

        def updated(x, axis=axis):
            row = lax.slice_in_dim(-x, 0, 1, axis=axis)
            return lax.dynamic_update_slice_in_dim(x, row, (x.sum() < 99).astype(int), axis)

        forms = {
            "outer": lambda x, a=axis: x.max(a, keepdims=True) * fixed,
            "running": functools.partial(jnp.cumsum, axis=axis),
            "backwards": functools.partial(lax.cumsum, axis=axis, reverse=True),
            "flipped": functools.partial(jnp.flip, axis=axis),
            "argmax": lambda x, a=axis: (-abs(x)).argmax(a),
            "halves": lambda x, a=axis: jnp.subtract(*jnp.split(x, 2, a)),
            "padded": functools.partial(jnp.pad, pad_width=edges),
            "picked": lambda x, a=axis: jnp.take(x, np.int32([1, 0, 0]), a, mode="clip"),
            "updated": updated,
        }
        yield from ((f"{name} {axis}", fn, x) for name, fn in forms.items())


def branches(x):
    return lax.cond(x.sum() > 0, lambda: x + normal(4, 6), lambda: x * normal(4, 6))


def gated(x):
    a, b, c = jnp.split(x @ normal(6, 12), 3, 1)
    return jax.nn.sigmoid(a) * jnp.tanh(b) + c


OTHERS = [
    ("vector softmax", jax.nn.softmax, normal(6)),
    ("padded stack", lambda x: jnp.pad(x, 1), normal(2, 4, 6)),
    ("padded batch", lambda x: jnp.pad(x, 1), IMAGE),
    ("smaller batch", lambda x: x * normal(2, 5, 6, 6), IMAGE),
    ("infinite edge", lambda x: jnp.exp(jnp.pad(x, EDGES, constant_values=-np.inf)), IMAGE),
    ("tiny edge", lambda x: jnp.pad(x, EDGES, constant_values=1e-8) * 1e8, IMAGE),
    ("average", lambda x: pool(x, 0.0, lax.add, EDGES) / 9, IMAGE),
    ("maximum of zeros", lambda x: pool(jnp.pad(x - 5, EDGES), -np.inf, lax.max), IMAGE),
    ("low maximum", lambda x: pool(x - 1e5, -np.inf, lax.max, EDGES), IMAGE),
    ("edge of twos", lambda x: convolve(jnp.pad(x, EDGES, constant_values=2), IMAGE.mT), IMAGE),
    ("groups", lambda x: convolve(x, normal(3, 3, 3, 4), 2), IMAGE),
    ("computed filter", lambda x: convolve(x, x[0, :3].reshape(3, 3, 1, 12), 6), IMAGE),
    ("transposed", lambda x: lax.conv_transpose(x, x.reshape(2, 3, 6, 5), (2, 2), "SAME"), IMAGE),
    ("remainder", lambda x: (x * 2.0**30) % 7, normal(4, 6)),
    ("negative base", lambda x: (-2.0) ** jnp.round(x), normal(4, 6)),
    ("large integer", lambda n: n * 1103515245, INTEGERS),
    ("integer first", lambda n: INTEGERS[:, ::-1] - n, INTEGERS),
    ("integer edge", lambda n: jnp.pad(n[None], 1, constant_values=3), INTEGERS),
    ("bits", lambda n: (n + 2**30).view(np.float32) - 1, INTEGERS),
    ("float16", lambda x: ((x.astype(np.float16) + 99) - 99).astype(x.dtype), normal(4, 6)),
    ("normalised", lambda x: convolve(x / np.float32([2, 3, 4, 5, 6, 7]), IMAGE.mT), IMAGE),
    ("reciprocals", lambda x: (1 / x).sum(1), normal(4, 6)),
    ("more channels", lambda x: jnp.pad(x + 2, [(0, 0)] * 3 + [(0, 2)]), IMAGE),
    ("branches", branches, normal(4, 6)),
    ("gates", gated, normal(2, 6)),
]


def assert_right_on_webgpu(programs, folder, *, jspi=True):
    runs = []
    for number, (_, fn, x) in enumerate(programs):
        written(lambda _, x, fn=fn: fn(x), {"x": x}, folder / str(number), "tflite")
        runs.append((str(number), "webgpu", [("serving_default", {"x": x})]))
    seen = in_chromium(folder, runs, jspi=jspi)
    for (name, fn, x), got in zip(programs, seen, strict=True):
        assert got.get("accelerator") == "webgpu", (name, got)
        want = np.ravel(jax.jit(fn)(x))
        tolerance = 1e-4 * (want.dtype.kind == "f")
        np.testing.assert_allclose(
            got["outputs"][0]["output"], want, tolerance, tolerance, True, name
        )
    return seen


def test_each_known_form(tmp_path):
    seen = assert_right_on_webgpu([*along_each_axis((4, 6)), *OTHERS], tmp_path)
    assert {got["whole"] for got in seen} == {True, False}


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(6,), (1, 6), (2, 4, 6), (1, 4, 8), (2, 4, 6, 10), (1, 2, 1, 6)])
def test_each_rank(shape, tmp_path):
    assert_right_on_webgpu(list(along_each_axis(shape)), tmp_path)


@pytest.mark.slow
def test_whole_models(tmp_path):
    runs, wanted = [], []
    for number, build in enumerate(DELEGATED.values()):
        fn, params, options = build()
        report = jax2tf.export(fn, params, tmp_path / f"{number}.tflite", **options)
        feeds = options.get("examples", [options["inputs"]] * 2)[1]
        feeds = feeds | {f"state_{side}": x for side, x in options.get("state", {}).items()}
        runs.append((report.path.name, "webgpu", [("serving_default", feeds)]))
        wanted.append(run(report, **{key: np.asarray(x) for key, x in feeds.items()}))
    for name, want, seen in zip(DELEGATED, wanted, in_chromium(tmp_path, runs, jspi=True)):
        for output, y in want.items():
            np.testing.assert_allclose(
                seen["outputs"][0][output], y.ravel(), 1e-3, 1e-3, True, name
            )


def test_an_output_that_the_cpu_reads_too(tmp_path):
    def fn(_, x):
        return {"gpu": jnp.tanh(x), "cpu": jnp.pad(jnp.tanh(x), 1)}

    feeds = {"x": normal(4, 6)}
    written(fn, feeds, tmp_path / "m", "tflite")
    (seen,) = in_chromium(tmp_path, [("m", "webgpu", [("serving_default", feeds)])], jspi=True)
    for name, y in fn(None, **feeds).items():
        np.testing.assert_allclose(seen["outputs"][0][name], y.ravel(), atol=1e-4)


def test_quantised_tables_and_constants(tmp_path):
    def fn(weights, ids):
        return jnp.tanh(jnp.asarray(weights)[ids] + normal(32, 64)) @ weights.T

    feeds, precisions = {"ids": np.arange(32, dtype=np.int32)}, ["float16", "dynamic"]
    reports = [
        jax2tf.export(fn, normal(64, 64) / 2, tmp_path / f"{x}.tflite", inputs=feeds, quantize=x)
        for x in precisions
    ]
    runs = [(report.path.name, "webgpu", [("serving_default", feeds)]) for report in reports]
    for report, seen in zip(reports, in_chromium(tmp_path, runs, jspi=True), strict=True):
        # The CPU rounds a dynamic layer's input to int8, and the delegate does not.
        want = run(report, **feeds)["output"].ravel()
        np.testing.assert_allclose(seen["outputs"][0]["output"], want, atol=0.05)


@pytest.mark.slow
def test_a_partly_delegated_model_needs_jspi(tmp_path):
    x = normal(4, 6)
    written(lambda _, x: jnp.sort(jnp.tanh(x)), {"x": x}, tmp_path / "m", "tflite")
    (seen,) = in_chromium(tmp_path, [("m", "webgpu", [("serving_default", {"x": x})])])
    assert "Asyncify is not defined" in seen["error"]


def test_a_network_with_its_guard_is_wholly_delegated(tmp_path):
    def fn(x):
        return jax.nn.softmax(jax.nn.relu(x @ normal(6, 8)) @ normal(8, 3))

    seen = assert_right_on_webgpu([(n, fn, normal(n, 6)) for n in (1, 4)], tmp_path, jspi=False)
    assert all(got["whole"] for got in seen)
