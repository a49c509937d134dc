"""Our files on LiteRT.js, in Chromium; and the report's word on whether they load there."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delegated_models import DELEGATED
from helpers import normal
from litert_files import in_chromium, run, slow

import jax2tf

pytestmark = [pytest.mark.needs("browser"), pytest.mark.needs("tflite"), pytest.mark.any_jax]

WEIGHTS, X = normal(64, 64) / 8, normal(4, 64)


def export(fn, path, inputs, params=WEIGHTS, **options):
    return jax2tf.export(fn, params, path, inputs=inputs, to="tflite", **options)


def recurrent(w, hidden, x):
    hidden, _ = jax.lax.scan(lambda h, row: (jnp.tanh(h @ w + row), None), hidden, x)
    return jax.lax.cond(hidden.sum() > 0, jnp.negative, jnp.abs, hidden), hidden


def test_state_loops_and_branches_on_wasm(tmp_path):
    report = export(recurrent, tmp_path / "m", {"x": X}, state=jnp.zeros(64))
    assert report.limits["LiteRT.js"] == []
    step = ("serving_default", {"x": X})
    (seen,) = in_chromium(tmp_path, [("m", "wasm", [step, step, ("reset", {}), step])])
    first, hidden = recurrent(WEIGHTS, jnp.zeros(64), X)
    want = [first, recurrent(WEIGHTS, hidden, X)[0], first]
    np.testing.assert_allclose([seen["outputs"][i]["output"] for i in (0, 1, 3)], want, atol=1e-4)


def test_each_precision_on_wasm(tmp_path):
    def fn(w, ids):
        return jnp.tanh(jnp.asarray(w)[ids] @ w) @ w.T

    feeds, precisions = (
        {"ids": np.arange(8, dtype=np.int32)},
        ["float16", "dynamic", "int4", "int8", "int16"],
    )
    reports = [export(fn, tmp_path / name, feeds, quantize=name) for name in precisions]
    runs = [(name, "wasm", [("serving_default", feeds)]) for name in precisions]
    for report, seen in zip(reports, in_chromium(tmp_path, runs), strict=True):
        # A number that lies between two quantised values may be rounded to either.
        np.testing.assert_allclose(
            seen["outputs"][0]["output"], run(report, **feeds)["output"].ravel(), atol=5e-3
        )


def test_the_report_says_what_will_not_run(tmp_path):
    faults = {
        "bool": export(lambda _, x: x > 0, tmp_path / "bool", {"x": X}),
        "int16": export(
            lambda _, x: x.astype(jnp.int16), tmp_path / "int16", {"x": X}, exact_dtypes=True
        ),
        "dynamic": export(lambda w, x: x @ w, tmp_path / "dynamic", {"x": "f32[b,64]"}),
    }
    fine = export(lambda _, x: x + 1, tmp_path / "bytes", {"x": "u8[2]"}, exact_dtypes=True)
    runs = [(name, "wasm", [("serving_default", {"x": X})]) for name in faults]
    runs.append(("bytes", "wasm", [("serving_default", {"x": np.uint8([1, 255])})]))
    *failures, success = in_chromium(tmp_path, runs)
    for (name, report), seen in zip(faults.items(), failures):
        assert "error" in seen and name in report.limits["LiteRT.js"][0]
    assert fine.limits["LiteRT.js"] == [] and success["outputs"] == [{"output": [2, 0]}]


@pytest.mark.parametrize("names", [["masked", "decode"], slow([*DELEGATED])], ids=["two", "all"])
def test_models_for_the_gpu_delegate_run_wholly_on_webgpu(names, tmp_path):
    runs, wanted = [], []
    for name in names:
        fn, params, options = DELEGATED[name]()
        report = export(
            fn, tmp_path / name.replace(" ", ""), params=params, delegate="gpu", **options
        )
        feeds = options.get("examples", [options["inputs"]] * 2)[1]
        feeds = feeds | {f"state_{side}": x for side, x in options.get("state", {}).items()}
        runs.append((report.path.name, "webgpu", [("serving_default", feeds)]))
        wanted.append(run(report, **{key: np.asarray(x) for key, x in feeds.items()}))
    for name, want, seen in zip(names, wanted, in_chromium(tmp_path, runs)):
        assert (seen.get("accelerator"), seen.get("whole")) == ("webgpu", True), (name, seen)
        for output, y in want.items():
            np.testing.assert_allclose(
                seen["outputs"][0][output], y.ravel(), 1e-3, 1e-3, err_msg=name
            )


def test_an_int4_table_on_webgpu(tmp_path):
    def fn(w, ids):
        return jnp.tanh(jnp.asarray(w)[ids])

    feeds = {"ids": np.arange(8, dtype=np.int32)}
    report = export(fn, tmp_path / "m", feeds, quantize=jax2tf.Recipe("int4", budget=0.5))
    assert "EMBEDDING_LOOKUP" in report.op_counts
    (seen,) = in_chromium(tmp_path, [("m", "webgpu", [("serving_default", feeds)])], jspi=True)
    want = run(report, **feeds)["output"].ravel()
    np.testing.assert_allclose(seen["outputs"][0]["output"], want, atol=1e-5)
