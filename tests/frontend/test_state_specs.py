"""Explicit state that is given as specs, whose dimensions may be dynamic."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from helpers import assert_trees_close, needing, normal
from litert_files import allocated

import jax2tf
from jax2tf import InputError, Signature, VerificationError

pytestmark = pytest.mark.needs("tflite")
W = normal(4, 4) / 2


def export(fn, params, folder, **options):
    options = {"inputs": {"x": "f32[b,4]"}, "to": "tflite", "explicit_state": True} | options
    return jax2tf.export(fn, params, folder / "m", **options)


def cell(w, h, x):
    h = jnp.tanh(h @ w + x)
    return 2 * h, h


def sizes_verified(report, name):
    return set(re.findall(rf"\b{name}=(\d+)", report.verification))


def test_a_client_chooses_the_batch_and_the_first_value(tmp_path):
    def step(w, state, x):
        y, h = cell(w, state["h"], x)
        return y * state["count"], {"count": state["count"] + 1, "h": h}

    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 4"), np.float32)
    report = export(step, W, tmp_path, state={"count": np.int32(1), "h": spec})
    assert list(report.state) == ["state_count", "state_h"]
    assert len(sizes_verified(report, "b")) > 1
    run = allocated(report).get_signature_runner()
    for batch in (7, 1):
        state = {"count": np.array(3, np.int32), "h": normal(batch, 4)}
        feeds = {f"state_{name}": x for name, x in state.items()}
        for x in normal(3, batch, 4, seed=1):
            got, (want, state) = run(x=x, **feeds), step(W, state, x)
            feeds = {name: got[f"new_{name}"] for name in feeds}
            assert_trees_close(got["output"], want, 1e-4)


@pytest.mark.any_jax
@pytest.mark.parametrize("to", ["savedmodel", needing("serving"), needing("tfjs")])
def test_other_formats(to, tmp_path):
    report = export(cell, W, tmp_path, state="f32[b,4]", to=to)
    assert report.verified and report.state["state"]["spec"] == "float32[b,4]"
    assert not [warning for warning in report.warnings if "cannot batch" in warning]


@pytest.mark.any_jax
def test_every_spelling_of_a_spec(tmp_path):
    def step(_, state, x):
        *arrays, key = state
        noise = jax.random.normal(key, (4,))
        return sum(arrays) + noise, (*(a + x for a in arrays), jax.random.fold_in(key, 1))

    state = (
        "f64[?,4]",
        tf.TensorSpec([None, 4]),
        "float32(-1, 4)",
        jax.eval_shape(jax.random.key, 0),
    )
    report = export(step, None, tmp_path, inputs={"x": "f32[None,4]"}, state=state)
    specs = [part["spec"] for part in report.state.values()]
    assert report.verified and specs == ["float32[batch,4]"] * 3 + ["uint32[2]"]


def recall(w, memory, x):
    return jax.nn.softmax(x @ memory.T) @ memory, 0.9 * memory + x.mean(0)


@pytest.mark.any_jax
def test_unnamed_dimensions_are_independent_where_the_model_allows(tmp_path):
    report = export(recall, None, tmp_path, inputs={"x": "f32[?,4]"}, state="f32[?,4]")
    x, memory = normal(2, 4), normal(9, 4, seed=1)
    got = allocated(report).get_signature_runner()(x=x, state=memory)
    assert_trees_close(got["output"], recall(None, memory, x)[0])


@pytest.mark.any_jax
def test_signatures_share_dimensions_that_only_the_state_has(tmp_path):
    size = Signature(lambda _, m: (m.sum(1), m), {}, constraints=["slots <= 64"])
    report = export(
        recall,
        None,
        tmp_path,
        state="f32[slots,4]",
        constraints=["slots >= 2*b"],
        examples=[{"x": normal(2, 4)}, {"x": normal(30, 4)}],
        signatures={"size": size},
    )
    assert report.verified and len(sizes_verified(report, "slots")) > 1


@pytest.mark.any_jax
def test_a_module_takes_state_as_a_spec(tmp_path):
    model = nnx.GRUCell(4, 3, rngs=nnx.Rngs(0))
    assert export(model, None, tmp_path, state="f32[b,3]").verified


@pytest.mark.any_jax
def test_a_fault_that_needs_several_steps_is_found_and_can_be_replayed(tmp_path, faulty):
    wrong = faulty(lambda x: jnp.where(x > 1500, 0, x))

    def fn(_, total, x):
        return (wrong(total) + x, total + 1000)

    with pytest.raises(VerificationError, match="The 3 calls") as raised:
        export(fn, None, tmp_path, state="f32[b,4]")
    folder = tmp_path / re.search(r"saved in (\S+);", str(raised.value))[1]
    examples = [dict(np.load(file)) for file in sorted(folder.iterdir())]
    with pytest.raises(VerificationError, match="on example 3"):
        export(fn, None, tmp_path, state="f32[b,4]", examples=examples)


@pytest.mark.any_jax
def test_an_example_may_give_the_state(tmp_path, faulty):
    wrong = faulty(lambda x: jnp.where(x == 123.5, 0, x))

    def fn(_, state, x):
        return (wrong(state["h"]) + x, state)

    examples = [{"x": normal(2, 4)}, {"x": normal(2, 4), "state": {"h": np.full((2, 4), 123.5)}}]
    with pytest.raises(VerificationError, match="on example 2"):
        export(fn, None, tmp_path, state={"h": "f32[b,4]"}, examples=examples)


@pytest.mark.any_jax
def test_quantised_with_examples_of_several_sizes(tmp_path):
    def step(w, h, x):
        h = jnp.tanh(h @ w[0] + x @ w[1])
        return h, h

    w = [normal(128, 128) / 24, normal(32, 128, seed=1) / 8]
    examples = [{"x": normal(2 + n // 8, 32, seed=n)} for n in range(16)]
    options = {"inputs": {"x": "f32[b,32]"}, "examples": examples, "quantize": "int8"}
    report = export(step, w, tmp_path, state="f32[b,128]", **options)
    assert report.size_bytes < 0.5 * (w[0].nbytes + w[1].nbytes)
    assert not [warning for warning in report.warnings if "do not calibrate" in warning]
    run, got, want = allocated(report).get_signature_runner(), *np.zeros((2, 5, 128), "f4")
    for x in normal(20, 5, 32, seed=99):
        got, want = run(x=x, state=got)["new_state"], step(w, want, x)[1]
    assert np.linalg.norm(got - want) < 0.05 * np.linalg.norm(want)


@pytest.mark.any_jax
@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (cell, {"explicit_state": False}, "state is given as a spec.*explicit_state=True"),
        (cell, {"state": "f32[n,4]"}, "dimensions b, n are dynamic"),
        (cell, {"state": "f32[b,4"}, "'state': cannot read the spec"),
        (cell, {"examples": [{"x": W, "state": W[:2]}]}, "dimension 0 of state is declared as b"),
        (cell, {"examples": [{"x": W[:, :2]}]}, r"x is \[4, 2\] for \[b, 4\]"),
        (lambda _, s, x: (x, jnp.vstack([s, x])), {}, r"returns it as float32\[2\*b,4\].*grows"),
    ],
)
def test_refusals(fn, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        export(fn, W, tmp_path, **{"state": "f32[b,4]"} | options)
    assert not list(tmp_path.iterdir())
