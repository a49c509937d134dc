"""Nested inputs, and state that lives between calls, on each runtime as its users call it."""

import dataclasses
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
from flax import nnx
from helpers import assert_trees_close, needing, normal
from litert_files import allocated

import jax2tf
from jax2tf import InputError, Signature

W, XS = normal(4, 4) / 2, normal(3, 1, 4)
HOLDING = ["savedmodel", needing("tflite")]


def caller(report):
    if report.to == "tflite":
        interpreter = allocated(report)
        return lambda name="serving_default", **xs: interpreter.get_signature_runner(name)(**xs)
    loaded = tf.saved_model.load(report.path)
    return lambda name="serving_default", **xs: loaded.signatures[name](**xs)


class Arm(NamedTuple):
    angles: object
    grip: object


@jax.tree_util.register_dataclass
@dataclasses.dataclass
class Goal:
    place: object


@pytest.mark.any_jax
@pytest.mark.parametrize("to", [*HOLDING, needing("tfjs")])
def test_nested_inputs(to, tmp_path):
    def policy(w, obs):
        return obs["arm"].angles @ w + obs["arm"].grip - obs["goals"][1].place * obs["goals"][0]

    obs = {
        "goals": [normal(2, 1), Goal(normal(2, 4, seed=1))],
        "arm": Arm(normal(2, 4), normal(2, 1, seed=2)),
    }
    specs = jax.tree.map(lambda x: f"f32[b,{x.shape[1]}]", obs)
    report = jax2tf.export(
        policy, W, tmp_path / "m", inputs={"obs": specs}, examples=[{"obs": obs}], to=to
    )
    names = report.signatures["serving_default"]["inputs"]
    assert report.verified and "example 1" in report.verification
    assert set(names) == {"obs_arm_angles", "obs_arm_grip", "obs_goals_0", "obs_goals_1_place"}


def step(w, state, x):
    key, draw = jax.random.split(state["key"])
    hidden = jnp.tanh(state["hidden"] @ w + x) + jax.random.normal(draw, (1, 4))
    return hidden * state["count"], {"hidden": hidden, "count": state["count"] + 1, "key": key}


def peek(w, state):
    return state["count"], state


def start():
    return {"hidden": normal(1, 4), "count": np.int32(1), "key": jax.random.key(3)}


@pytest.mark.parametrize(
    ("to", "options"),
    [
        ("savedmodel", {}),
        pytest.param("savedmodel", {"jit_compile": True}, marks=pytest.mark.slow),
        needing("tflite", {}),
    ],
)
@pytest.mark.any_jax
def test_signatures_share_the_state_and_reset_restores_it(to, options, tmp_path):
    options |= {
        "inputs": {"x": XS[0]},
        "state": start(),
        "signatures": {"peek": Signature(peek, {})},
    }
    call = caller(jax2tf.export(step, W, tmp_path / "m", to=to, **options))
    for _ in range(2):
        state = start()
        for x in XS:
            want, state = step(W, state, x)
            assert_trees_close(call(x=x)["output"], want, 1e-4)
        assert call("peek")["output"] == 4
        call("reset")


@pytest.mark.parametrize("to", [*HOLDING, needing("tfjs")])
@pytest.mark.any_jax
def test_explicit_state_is_listed_in_pairs(to, tmp_path):
    def count(_, state, x):
        return state["total"], {"total": state["total"] + x}

    options = {"inputs": {"x": XS[0]}, "state": {"total": XS[1]}, "explicit_state": True}
    report = jax2tf.export(count, None, tmp_path / "m", to=to, **options)
    pair = report.state["state_total"]
    assert report.verified and "reset" not in report.signatures
    if to != "tfjs":
        got = caller(report)(x=XS[0], **{pair["input"]: XS[2]})
        assert_trees_close(got[pair["output"]], XS[0] + XS[2])


class Counter(nnx.Module):
    def __init__(self):
        self.total = nnx.Variable(jnp.zeros((1, 4)))

    def __call__(self, x):
        self.total[...] += x
        return 2 * self.total[...]


def with_a_ref(params, x):
    params["total"][...] += x
    return 2 * params["total"][...]


@pytest.mark.parametrize("to", HOLDING)
@pytest.mark.parametrize(
    "build",
    [lambda: (Counter(), None), lambda: (with_a_ref, {"total": jax.new_ref(jnp.zeros((1, 4)))})],
)
def test_what_a_model_changes_is_found(build, to, tmp_path):
    report = jax2tf.export(*build(), tmp_path / "m", inputs={"x": XS[0]}, to=to)
    call = caller(report)
    assert list(report.state) == ["state_total"]
    assert_trees_close([call(x=x)["output"] for x in XS], list(2 * np.cumsum(XS, 0)))


@pytest.mark.parametrize(
    ("fn", "options", "message"),
    [
        (lambda w, s, x: x, {}, "has to return a pair"),
        (lambda w, s, x: (x, [*s.values()]), {"state": {"h": XS[1]}}, "nested otherwise"),
        (
            lambda w, s, x: (x, jnp.concatenate([s, x])),
            {},
            r"starts as float32.1,4., and .* float32.2,4.",
        ),
        (lambda w, s, x: (x, s), {"to": "tfjs"}, "explicit_state=True"),
        (
            lambda w, s, x: (x, s),
            {"signatures": {"reset": Signature(lambda w, s: (s, s), {})}},
            "reset",
        ),
        (lambda w, x: CLOSED_OVER(x), {"state": None}, "closes over"),
    ],
)
def test_state_that_cannot_be_kept_is_refused(fn, options, message, tmp_path):
    with pytest.raises(InputError, match=message):
        jax2tf.export(fn, W, tmp_path / "m", **{"inputs": {"x": XS[0]}, "state": XS[1]} | options)
    assert not list(tmp_path.iterdir())


CLOSED_OVER = Counter()


@pytest.mark.needs("tflite")
@pytest.mark.any_jax
def test_a_fault_that_shows_only_in_a_later_call_fails_the_export(tmp_path, faulty):
    wrong = faulty(lambda x: jnp.where(x > 2.5, 0, x))

    def fn(_, total, x):
        return wrong(total), total + x

    options = {"inputs": {"x": "f32[4]"}, "state": np.zeros(4, np.float32), "to": "tflite"}
    with pytest.raises(jax2tf.VerificationError, match="example 4"):
        jax2tf.export(fn, None, tmp_path / "m", examples=[{"x": np.eye(4)[2]}] * 4, **options)
