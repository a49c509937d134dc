"""`delegate="gpu"`: the same numbers from the ops that the delegate has, and a list of the rest."""

import inspect
import re
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from delegated_models import DELEGATED, REPRESENTATIVE
from helpers import assert_trees_close, normal
from litert_files import export, run, slow
from pretrained_models import PRETRAINED

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]


def for_gpu(build, path, **changes):
    fn, params, options = build()
    return jax2tf.export(fn, params, path, to="tflite", **{"delegate": "gpu"} | options | changes)


@pytest.mark.parametrize("name", [x if x in REPRESENTATIVE else slow(x) for x in DELEGATED])
def test_nothing_falls_back(name, tmp_path):
    report = for_gpu(DELEGATED[name], tmp_path / "m.tflite")
    assert report.verified and report.limits["GPU delegate"] == []


def test_an_update_of_several_rows_may_be_infinite(tmp_path):
    def fn(_, cache, rows, start):
        return jax.lax.dynamic_update_slice(cache, rows, (start, 0))

    rows = np.float32([[1, -np.inf], [2, 3]])
    feeds = {"cache": normal(5, 2), "rows": rows, "start": np.array(2, np.int32)}
    report = export(fn, None, tmp_path, feeds, delegate="gpu", assume_finite=False)
    np.testing.assert_array_equal(run(report, **feeds)["output"], fn(None, **feeds))


def test_what_falls_back_is_listed_with_its_line(tmp_path):
    def fn(_, total, x):
        order = jnp.argmax(x > 0, 1)
        return order, total + x

    report = export(fn, None, tmp_path, {"x": "f32[2,3]"}, delegate="gpu", state=normal(2, 3))
    listed = "\n".join(report.limits["GPU delegate"])
    assert f"ARG_MAX at {__file__}:{inspect.getsourcelines(fn)[1] + 1}: " in listed
    assert "explicit_state=True" in listed and "ADD" not in listed
    report = export(
        lambda _, x: -x, None, tmp_path, {"x": "f32[b]"}, delegate="gpu", overwrite=True
    )
    assert "fixed sizes" in report.limits["GPU delegate"][0]


def test_integers_go_into_floats_only_where_that_is_exact(tmp_path):
    def fn(_, a, b, x):
        mixed = ((a > 3) | ~(b + 2 <= jnp.arange(4))) & (x > -1)
        masks = [a == b, a - b > 0, a == 2**24, mixed, (mixed[:, None] & (x > 0)).any(0)]
        return [jnp.where(mask, x, -x) for mask in masks], (a - b) * x, jnp.clip(a, 0, 9) * x

    a, b = np.int32([2**24 + 1, 2**30 + 1, -5, 2]), np.int32([2**24, 2**30, -(2**28), 2])
    feeds = {"a": a, "b": b, "x": normal(4)}
    got = run(export(fn, None, tmp_path, feeds, delegate="gpu"), **feeds)
    want = jax.tree.leaves(jax.jit(fn)(None, **feeds))
    assert_trees_close([got[name] for name in sorted(got)], want)


def test_constant_masks_and_short_slices(tmp_path):
    def fn(_, x):
        return jnp.pad(jnp.where(np.eye(3, dtype=bool), x[:, :1], x[:1]).ravel()[1:], 1)

    report = export(fn, None, tmp_path, {"x": normal(3, 3)}, delegate="gpu")
    assert report.verified and report.limits["GPU delegate"] == []


def test_the_forms_for_webgpu_keep_several_dimensions_dynamic(tmp_path):
    def fn(_, x):
        y = jax.lax.cumsum(x, 2, reverse=True)
        return y, y.argmax(2), jnp.cumsum(y, 0), jnp.pad(y, 1), jnp.subtract(*jnp.split(y, 2, 2))

    x = normal(3, 5, 6)
    got = run(export(fn, None, tmp_path, {"x": "f32[b,t,6]"}), x=x)
    assert_trees_close([got[name] for name in sorted(got)], list(jax.jit(fn)(None, x)))


ANALYSE = """
import sys, tensorflow as tf
tf.lite.experimental.Analyzer.analyze(model_path=sys.argv[1], gpu_compatibility=True)
"""


@pytest.fixture(scope="module")
def refused(tensorflow_release):
    """The operators that the analyzer of TensorFlow 2.15 refuses; later ones refuse none."""
    python = tensorflow_release("2.15.1")

    def analyse(path):
        text = subprocess.check_output([python, "-c", ANALYSE, path], text=True)
        assert "Op#0" in text
        return re.findall(r"Op#\d+ (\w+)\(.*\n\s*GPU COMPATIBILITY WARNING: (?!Subgraph)(.*)", text)

    return analyse


def whole(name):
    import smollm2_model

    from tools.benchmark.models.networks import NETWORKS

    if name == "mobilenet":
        model = NETWORKS[name]()
        return model.fn, model.params, {"inputs": {"x": "f32[1,224,224,3]"}}
    if name == "smollm2":
        model = smollm2_model.pretrained()
        options = {"state": model.empty_cache(64), "explicit_state": True}
        return (
            model.step,
            None,
            options | {"inputs": {"tokens": "i32[1,1]", "positions": "i32[1,1]"}},
        )
    fn, params, options = PRETRAINED[name]()
    fixed = {n: re.sub(r"\bt\b", "32", x.replace("b,", "1,")) for n, x in options["inputs"].items()}
    return fn, params, {"inputs": fixed}


@pytest.mark.slow
@pytest.mark.parametrize("name", [*DELEGATED, "resnet50", "mobilenet", "minilm", "smollm2"])
def test_tensorflows_analyzer_agrees(name, refused, tmp_path):
    report = for_gpu(DELEGATED.get(name) or (lambda: whole(name)), tmp_path / "m.tflite")
    listed = report.limits["GPU delegate"]
    print(*listed, sep="\n")
    assert {code for code, _ in refused(report.path)} <= {line.split()[0] for line in listed}
    # Only the lookup of tokens, before the first layer.
    assert len({line.split(" at ")[1].split(": ")[0] for line in listed}) <= (
        name in ("minilm", "smollm2")
    )


@pytest.mark.slow
def test_the_analyzer_can_refuse(refused, tmp_path):
    report = for_gpu(DELEGATED["grouped"], tmp_path / "m.tflite", delegate=None)
    assert "BROADCAST_TO" in dict(refused(report.path))
