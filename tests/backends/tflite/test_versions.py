"""On an older runtime a file gives the right answer or is refused, and it says which it needs."""

import functools
import json
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import flax.linen as nn
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from litert_files import export, run, slow, tables

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

X, IMAGES, IDS = normal(64, 32), normal(16, 8, 8, 8), np.arange(40, dtype=np.int32)
LAYERS = [normal(32, 64) / 6, normal(64, 64, seed=1) / 8, normal(64, 32, seed=2) / 8]
LAYERS.append(np.clip(np.rint(16 * LAYERS[0]), -8, 7).astype(jnp.int4))


def mlp(weights, x):
    return nn.relu6(nn.relu(x @ weights[0] + weights[0][0]) @ weights[1] + 0.1) @ weights[2]


def lookup(weights, x):
    return jnp.asarray(weights[1])[x]


def tied(weights, x):
    return jnp.tanh(lookup(weights, x)) @ weights[1].T


def recurrent(weights, x):
    return lax.scan(lambda h, row: (jnp.tanh(h @ weights[1] + row),) * 2, X[:, 0], x @ weights[0])[
        1
    ]


def convolutional(weights, x):
    conv = functools.partial(
        lax.conv_general_dilated, padding="SAME", dimension_numbers=("NHWC", "HWIO", "NHWC")
    )
    x = nn.relu(conv(x, weights[0].reshape(2, 2, 8, 64), (2, 2)))
    x = conv(x, weights[1][:25].reshape(5, 5, 1, 64), (1, 1), feature_group_count=64)
    return nn.max_pool(nn.gelu(x), (2, 2)).mean((1, 2))


def three_outputs(weights, x):
    return jnp.tile(x, 16) @ weights[1].reshape(512, 8)[:, :3]


def given_in_int4(weights, x):
    return x @ (weights[3].astype(np.float32) * (1 + abs(weights[1][0])))


def cached(weights, cache, x):
    """Two layers, which share their branches."""
    y, visible = lookup(weights, x[:2])[None], jnp.arange(300) <= x[5] * 20 + x[:2, None]
    cache = lax.dynamic_update_slice(cache, y, (0, x[5] * 20, 0))
    for _ in range(2):
        y = nn.softmax(jnp.where(visible, 8 * y @ cache.mT, -1e30)) @ cache
    return y, cache


# The model, its input, its precision, and the oldest LiteRT and TensorFlow Lite that it needs.
CASES = {
    "float": (convolutional, IMAGES, None, "1.0", "2.14"),
    "loop": (recurrent, X, None, "1.0", "2.17"),
    "cache": (cached, IDS, None, "1.0", "2.14"),
    "dynamic": (mlp, X, "dynamic", "1.0", "2.17"),
    "dynamic convolution": (convolutional, IMAGES, "dynamic", "1.0", "2.14"),
    "int4": (mlp, X, "int4", "2.1", "2.21"),
    "int4 of three rows": (three_outputs, X, "int4", "1.0", "2.18"),
    "int4 as given": (given_in_int4, X, None, "1.0", "2.18"),
    "int4 table": (lookup, IDS, "int4", "1.0", "2.18"),
    "int4 tied": (tied, IDS, "int4", "2.1", "2.21"),
    "int8": (convolutional, IMAGES, "int8", "1.0", "2.14"),
    "int8 dense": (mlp, X, jax2tf.Recipe("int8", budget=0.2), "1.0", "2.17"),
    "int16": (convolutional, IMAGES, "int16", "1.0", "2.14"),
    "float16": (mlp, X, "float16", "1.0", "2.14"),
    "float16 depthwise": (convolutional, IMAGES, "float16", "1.4", "2.20"),
}


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def exported(case):
        fn, x, quantize, *_ = CASES[case]
        options = {"quantize": quantize, "examples": [{"x": x}]}
        options |= {"state": normal(1, 300, 64) / 8} if fn is cached else {}
        report = export(fn, LAYERS, tmp_path_factory.mktemp("old"), {"x": x}, **options)
        assert ("IF" in report.op_counts) == (fn is cached)
        np.savez(report.path.with_suffix(".npz"), x=x)
        return report

    return exported


def answers(python, package, reports):
    script, paths = Path(__file__).with_name("old_runtime.py"), [x.path for x in reports]
    return json.loads(subprocess.check_output([python, "-I", script, package, *paths]))


def assert_is_todays_answer(got, case, report):
    """Which the export has held against JAX's. Kernels may round a quantised value either way."""
    want = run(report, x=CASES[case][1])["output"]
    error = np.sqrt(np.mean((np.float32(got) - want) ** 2)) / want.std()
    assert error < (0.03 if CASES[case][2] else 1e-5), case


@pytest.mark.parametrize(
    "case",
    [x if x in ("float", "int4") else slow(x) for x in CASES],
)
def test_the_file_and_the_report_name_the_oldest_runtime(case, exported):
    report, (litert, tensorflow) = exported(case), CASES[case][3:]
    assert report.min_runtime == f"LiteRT {litert} (TensorFlow Lite {tensorflow})"
    model = tables(report)
    stored = model.Buffers(model.Metadata(0).Buffer()).DataAsNumpy().tobytes()
    assert model.Metadata(0).Name() == b"min_runtime_version"
    assert stored == f"{tensorflow}.0".encode().ljust(16, b"\0")


def test_int4_has_no_fused_activation_and_lists_a_version_that_older_runtimes_lack(exported):
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    report, model = exported("int4"), tables(exported("int4"))
    assert (report.op_counts["RELU"], report.op_counts["RELU6"]) == (1, 1)
    listed = map(model.OperatorCodes, range(model.OperatorCodesLength()))
    assert (BuiltinOperator.SLICE, 7) in {(x.BuiltinCode(), x.Version()) for x in listed}


def test_a_result_far_finer_than_its_operands_still_loads(tmp_path):
    """One scale for raw features of very different sizes is hopeless, but must not crash."""
    units = np.float32([2e5, 40, *[1] * 30])
    weights, x = [LAYERS[0] / units[:, None], *LAYERS[1:]], X * units
    recipe = jax2tf.Recipe("int8", integer_io=True, budget=1e3)
    report = export(mlp, weights, tmp_path, {"x": x}, examples=[{"x": x}], quantize=recipe)
    assert run(report, x=np.zeros(x.shape, np.int8))["output"].shape == (64, 32)


def python_with(package, version):
    """The Python of an environment that holds only that runtime, installed once."""
    if sys.version_info >= (3, 12):
        pytest.skip("old releases of LiteRT need Python 3.11")
    folder = Path(tempfile.gettempdir(), f"jax2tf-{package}-{version}")
    if not (folder / "installed").exists():
        subprocess.run([sys.executable, "-m", "venv", folder], check=True)
        install = [folder / "bin/pip", "install", "-q", f"{package}=={version}", "numpy<2"]
        subprocess.run(install, check=True)
        (folder / "installed").touch()
    return folder / "bin/python"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("package", "version"),
    [
        ("tflite_runtime", "2.14.0"),
        *(("ai_edge_litert", x) for x in ("1.0.1", "1.2.0", "1.3.0", "1.4.0")),
        *(("ai_edge_litert", x) for x in ("2.0.3", "2.1.0", "2.3.0")),
    ],
)
def test_an_older_runtime_is_right_or_refuses_and_none_refuses_that_was_promised(
    package, version, exported
):
    reports = list(map(exported, CASES))
    seen = answers(python_with(package, version), package, reports)
    for case, report, both in zip(CASES, reports, seen, strict=True):
        oldest = re.findall(r"(\d+)\.(\d+)", report.min_runtime)[package == "tflite_runtime"]
        if [*map(int, version.split("."))] >= [*map(int, oldest)]:
            assert None not in both, case
        for got in filter(None, both):
            assert_is_todays_answer(got, case, report)
