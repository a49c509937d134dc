"""What is in a LiteRT file, and in which order."""

import dataclasses
import functools

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import assert_trees_close, normal
from jax import lax
from litert_files import allocated, export, run, run_by_position, tables

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

WEIGHT, X = normal(64, 64) / 8, normal(9, 64, seed=1)


def test_inputs_and_outputs_stand_in_the_users_order(tmp_path):
    @dataclasses.dataclass
    class State:
        hidden: jax.Array
        cell: jax.Array

    def step(_, sample, cell, unused):
        return {"z": sample + 1, "state": State(cell * 2, cell), "pair": (sample, sample), "a": 7.0}

    feeds = {"sample": normal(2), "unused": normal(1), "cell": normal(3)}
    report = export(step, None, tmp_path, feeds)
    names = ["z", "state_hidden", "state_cell", "pair_0", "pair_1", "a"]
    assert list(report.signatures["serving_default"]["outputs"]) == names
    assert [each["name"] for each in allocated(report).get_output_details()] == names
    sample, cell = feeds["sample"], feeds["cell"]
    want = [sample + 1, cell * 2, cell, sample, sample, np.float32(7)]
    assert_trees_close(run_by_position(report, *feeds.values()), want)


def test_the_default_signature_is_the_first_subgraph(tmp_path):
    other = jax2tf.Signature(lambda w, x: lax.fori_loop(0, 3, lambda _, y: y @ w, x), {"x": X})
    report = export(lambda w, x: x @ w, WEIGHT, tmp_path, {"x": X}, signatures={"again": other})
    assert_trees_close(run_by_position(report, X), [X @ WEIGHT])
    assert_trees_close(run(report, "again", x=X)["output"], X @ WEIGHT @ WEIGHT @ WEIGHT)
    assert report.size_bytes < 1.2 * WEIGHT.nbytes


def test_buffers_are_aligned_and_the_first_is_empty(tmp_path):
    report = export(lambda w, x: (x @ w + w[0])[:, 1:4] > 0, WEIGHT, tmp_path, {"x": X})
    model = tables(report)
    first, *others = map(model.Buffers, range(model.BuffersLength()))
    assert first.DataIsNone() and len(others) > 3
    assert {each._tab.Vector(each._tab.Offset(4)) % 16 for each in others} == {0}


def test_weights_that_differ_in_one_number_are_not_shared(tmp_path):
    other = WEIGHT.copy()
    other[5, 7] += 1
    report = export(
        lambda w, x: (x @ w[0]) @ w[1] @ w[2], [WEIGHT, other, other.copy()], tmp_path, {"x": X}
    )
    assert 2 * WEIGHT.nbytes < report.size_bytes < 2.2 * WEIGHT.nbytes


def test_signatures_share_the_scales_of_quantised_weights(tmp_path):
    weights, inputs = normal(32, 4096), {"x": "f32[1,32]"}

    def fn(w, x):
        return x @ w

    others = {name: jax2tf.Signature(fn, inputs) for name in "abc"}
    report = export(fn, weights, tmp_path, inputs, quantize="dynamic", signatures=others)
    # Each channel has a scale of 4 bytes and a zero point of 8.
    assert report.size_bytes < weights.size + 2 * 12 * 4096


def test_weights_beyond_the_flatbuffers_reach_lie_after_it(tmp_path, monkeypatch):
    monkeypatch.setattr("jax2tf.backends.tflite.writer._LARGEST_INSIDE", WEIGHT.nbytes + 2000)
    monkeypatch.setattr("jax2tf.ir.arrays._BLOCK", 50)
    report = export(lambda w, x: jnp.tanh(x @ w) @ (w.T + 1), WEIGHT, tmp_path, {"x": X})
    model = tables(report)
    offsets = [model.Buffers(i).Offset() for i in range(model.BuffersLength())]
    assert report.verified and [offset % 16 for offset in offsets if offset] == [0]


@pytest.mark.slow
def test_more_than_two_gigabytes(tmp_path):
    def fn(weights, x):
        return functools.reduce(lambda x, w: jnp.tanh(x @ w), weights, x)

    weights = [normal(8192, 8192, seed=seed) / 90 for seed in range(9)]
    report = export(fn, weights, tmp_path, {"x": "f32[1,8192]"})
    assert report.verified and report.size_bytes > 2.4e9


def test_a_file_with_dynamic_dimensions_allocates_before_it_is_resized(tmp_path):
    def fn(kernel, x, y):
        pooled = nn.max_pool(x, (3, 3), (2, 2))
        return pooled * kernel[0], x.reshape(-1, 8) + y[:1, :1]

    inputs = {"x": "f32[b,4*h,w,2]", "y": "f32[b+1,t]"}
    report = export(fn, normal(2, 2), tmp_path, inputs, constraints=["t >= 20", "w >= 3"])
    interpreter = allocated(report)
    interpreter.invoke()
    x, y = interpreter.get_input_details()
    assert (list(x["shape_signature"]), list(y["shape_signature"])) == ([-1, -1, -1, 2], [-1, -1])
    assert (x["shape"][0], y["shape"][0]) == (1, 2) and y["shape"][1] >= 20


def test_infinite_constants_stay_infinite(tmp_path):
    report = export(lambda _, x: jnp.where(x > 0, x, -np.inf), None, tmp_path, {"x": X})
    np.testing.assert_array_equal(run(report, x=X)["output"], np.where(X > 0, X, -np.inf))


@pytest.mark.parametrize("dtype", ["uint8", "int8", "int16", "uint16", "uint32", "float16"])
def test_exact_dtypes(dtype, tmp_path):
    def fn(_, x):
        return {"same": x, "more": x + x, "half": x.astype(np.float32) / 2}

    limits = (np.finfo if dtype == "float16" else np.iinfo)(dtype)
    x, inputs = np.array([limits.min, 0, 3, limits.max], dtype), {"x": f"{dtype}[b]"}
    report = export(fn, None, tmp_path, inputs, exact_dtypes=True)
    assert_trees_close(run(report, x=x), jax.jit(fn)(None, x))
    assert report.signatures["serving_default"]["inputs"] == inputs and not report.warnings
    report = export(fn, None, tmp_path, inputs, overwrite=True, exact_dtypes=False)
    assert allocated(report).get_input_details()[0]["dtype"] in (np.int32, np.float32)
    assert len(report.warnings) == 3 and all("exact_dtypes=True" in w for w in report.warnings)


def test_a_cameras_bytes_are_cast_once(tmp_path):
    report = export(lambda _, x: x / 255, None, tmp_path, {"x": "u8[1,4,4,3]"}, exact_dtypes=True)
    assert report.op_counts == {"CAST": 1, "DIV": 1}


def test_int64_ids_without_x64(tmp_path):
    options = {"inputs": {"ids": "int64[b]"}, "overwrite": True}
    report = export(lambda w, ids: w[ids], jnp.asarray(WEIGHT), tmp_path, **options)
    assert_trees_close(run(report, ids=np.int64([3, -1]))["output"], WEIGHT[[3, -1]])


def test_int64_under_x64_is_exact_or_refused(tmp_path):
    def fn(w, x):
        moved = (
            x[::-1],
            x[::2],
            jnp.pad(x, 1, constant_values=2**40 + 1),
            jnp.split(x, 2),
            jnp.sort(x),
        )
        sums = (
            x + x,
            x * 3 - x,
            -x,
            abs(x),
            x.sum(),
            x.cumsum(),
            x.max(),
            jnp.minimum(x, 5),
            x > 2**40,
        )
        casts = x.astype(np.float32), x.astype(np.uint32).astype(np.int64), x.astype(np.int8)
        return moved, sums, casts, w[x].argmax(-1), x.argmax(), x.at[x[1]].set(7), x.at[x].add(x)

    x = np.int64([2**40 + 1, 1, -(2**35) - 3, 2**32 - 1, 2**61 + 1, -2])
    with jax.enable_x64(True):
        weights = jnp.asarray(WEIGHT)
        report = export(fn, weights, tmp_path, {"x": x}, exact_dtypes=True)
        assert_trees_close(run_by_position(report, x), jax.tree.leaves(jax.jit(fn)(weights, x)))
        for lacking in (lambda _, x: x // 3, lambda _, x: x << 33, lambda _, x: x & 5):
            with pytest.raises(jax2tf.UnsupportedError, match="int64"):
                export(lacking, None, tmp_path, {"x": x}, exact_dtypes=True, overwrite=True)


def test_no_two_tensors_of_a_model_have_one_name(tmp_path):
    def step(_, total, x):
        return total, total + x

    options = {"state": normal(3), "signatures": {"again": jax2tf.Signature(step, {"x": "f32[3]"})}}
    model = tables(export(step, None, tmp_path, {"x": "f32[3]"}, **options))
    subgraphs = [model.Subgraphs(i) for i in range(model.SubgraphsLength())]
    names = [each.Tensors(i).Name() for each in subgraphs for i in range(each.TensorsLength())]
    assert len(names) == len(set(names)) > 10
