"""Attention over the part of a cache that is in use, and caches that are updated in place."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from litert_files import export, in_chromium, run, tables

from jax2tf.backends.common.subgraph import EntryPoint, Operator, Subgraph, Tensor, constant

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

CONTEXT, COUNT, HEADS, SIZE = 300, 2, 2, 4
# The last start that fits each bucket, and the first of the next.
STARTS = [0, 62, 63, 126, 127, 254, 255, CONTEXT - COUNT]
FEEDS = {
    "x": normal(COUNT, 2 * HEADS, SIZE),
    "start": np.int32([5]),
    **{name: normal(HEADS, CONTEXT, SIZE, seed=n) for n, name in enumerate(["k", "v"], 1)},
    "both": normal(2, CONTEXT, HEADS, SIZE, seed=3),
}


def attend(x, start, k, v, squash=lambda scores: scores):
    scores = jnp.einsum("thgd,hsd->hgts", x.reshape(COUNT, HEADS, -1, SIZE), k) / 2
    visible = jnp.arange(CONTEXT) <= start + jnp.arange(COUNT)[:, None]
    weights = jax.nn.softmax(jnp.where(visible, squash(scores), -1e30))
    return jnp.einsum("hgts,hsd->thgd", weights, v).reshape(x.shape)


def layers(_, x, start, k, v, both):
    """Two layers on one cache, and one with capped scores whose cache is in another layout."""
    (start,), rows = start, x.reshape(COUNT, 2, HEADS, SIZE).swapaxes(0, 1)
    k, v = (
        jax.lax.dynamic_update_slice(old, new.swapaxes(0, 1), (0, start, 0))
        for old, new in zip((k, v), rows)
    )
    both = jax.lax.dynamic_update_slice(both, rows, (0, start, 0, 0))
    x = attend(attend(x, start, k, v), start, k, v)
    x = attend(
        x,
        start,
        *(each.swapaxes(0, 1) for each in (both[0], both[1])),
        lambda s: 3 * jnp.tanh(s / 3),
    )
    return {"y": x, "new_k": k, "new_v": v, "new_both": both}


def at(start, **others):
    return FEEDS | {"start": np.int32([start])} | others


def assert_as_in_jax(got, feeds):
    for name, want in jax.jit(layers)(None, **feeds).items():
        np.testing.assert_allclose(np.reshape(got[name], want.shape), want, atol=1e-5, err_msg=name)


def opcodes(report):
    """Those of the first signature, in order."""
    from ai_edge_litert.schema_py_generated import BuiltinOperator

    model, names = tables(report), {code: name for name, code in vars(BuiltinOperator).items()}
    operators = map(model.Subgraphs(0).Operators, range(model.Subgraphs(0).OperatorsLength()))
    return [names[model.OperatorCodes(x.OpcodeIndex()).BuiltinCode()] for x in operators]


@pytest.fixture(scope="module", autouse=True)
def moderate_caches():
    """These tests fill the caches themselves, which otherwise has all of them read."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("jax2tf.exporting.api._takes_no_floats", lambda entries: True)
        yield


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return export(layers, None, tmp_path_factory.mktemp("caches"), FEEDS)


def test_each_bucket_gives_jaxs_answer(report):
    for start in STARTS:
        assert_as_in_jax(run(report, **at(start)), at(start))


def test_positions_beyond_the_bucket_are_not_read(report):
    poisoned = np.where(np.arange(CONTEXT)[:, None] < 128, FEEDS["v"], np.nan)
    np.testing.assert_array_equal(
        run(report, **at(126, v=poisoned))["y"], run(report, **at(126))["y"]
    )
    assert np.isnan(run(report, **at(127, v=poisoned))["y"]).all()


def test_layers_share_their_branches_and_an_update_writes_the_output_itself(report):
    assert (report.op_counts["IF"], report.op_counts["SOFTMAX"]) == (3 * 4, 2 * 4)
    main = tables(report).Subgraphs(0)
    places = [i for i, x in enumerate(opcodes(report)) if x == "DYNAMIC_UPDATE_SLICE"]
    updated = [main.Operators(i).Outputs(0) for i in places]
    assert sorted(updated) == sorted(main.OutputsAsNumpy()[1:])


def test_a_held_cache_is_assigned_once_its_branches_have_read_it(tmp_path):
    def step(_, cache, x, start):
        outputs = layers(None, x, start, **cache)
        return outputs["y"], {name: outputs[f"new_{name}"] for name in cache}

    cache = {name: FEEDS[name] for name in ("k", "v", "both")}
    report = export(step, None, tmp_path, {n: FEEDS[n] for n in ("x", "start")}, state=cache)
    kinds = [x for x in opcodes(report) if x.endswith(("IF", "_VARIABLE"))]
    assert report.verified
    assert kinds[:13] == ["READ_VARIABLE"] * 3 + ["IF"] * 8 + ["ASSIGN_VARIABLE"] * 2


@pytest.mark.slow
def test_a_file_for_a_gpu_has_no_branches(tmp_path):
    assert "IF" not in export(layers, None, tmp_path, FEEDS, delegate="gpu").op_counts


@pytest.mark.slow
@pytest.mark.needs("browser")
def test_in_a_browser(report):
    starts = [5, 200, CONTEXT - COUNT, 5]
    calls = [("serving_default", at(start)) for start in starts]
    runs = [(report.path.name, where, calls) for where in ("wasm", "webgpu")]
    for (_, where, _), seen in zip(runs, in_chromium(report.path.parent, runs, jspi=True)):
        assert seen["accelerator"] == where
        for start, got in zip(starts, seen["outputs"], strict=True):
            assert_as_in_jax(got, at(start))


@pytest.mark.parametrize("is_guarded", [True, False])
def test_a_cache_is_copied_if_it_is_read_after_its_update(is_guarded, tmp_path):
    """Without the copy, one buffer as input and output gives another answer."""
    from ai_edge_litert.compiled_model import CompiledModel

    from jax2tf.backends.tflite import in_place, writer

    old, new, negated = (Tensor((4,), np.dtype(np.float32)) for _ in range(3))
    update = [old, constant([9], np.float32), constant([1], np.int32)]
    operators = [Operator("DYNAMIC_UPDATE_SLICE", update, [new]), Operator("NEG", [old], [negated])]
    step = EntryPoint(Subgraph("step", [old], operators, [new, negated]), ["k"], ["k", "y"])
    if is_guarded:
        in_place.copy_overwritten_inputs(step)
    writer.write([step], [{}], tmp_path / "model.tflite", {})

    model = CompiledModel.from_file(str(tmp_path / "model.tflite"))
    k, y = (model.create_output_buffer_by_name("step", name) for name in "ky")
    k.write(np.float32([1, 2, 3, 4]))
    model.run_by_name("step", {"k": k}, {"k": k, "y": y})
    assert k.read(4, np.float32).tolist() == [1, 9, 3, 4]
    assert (y.read(4, np.float32).tolist() == [-1, -2, -3, -4]) == is_guarded
