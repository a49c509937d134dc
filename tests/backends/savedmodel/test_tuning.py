"""`jit_compile="auto"`: which graphs it times, and that each is right when it is kept."""

from types import SimpleNamespace

import jax.numpy as jnp
import pytest
import tensorflow as tf
from helpers import assert_trees_close, normal
from jax import lax

import jax2tf
from jax2tf.backends.savedmodel import tuning

pytestmark = pytest.mark.any_jax

CANDIDATES = {"plain": False, "xla": True, "mixed": "mixed", "xla-cpu": True}
INPUTS = {"x": "f32[b,6,6,4]"}


def network(kernel, x):
    options = {"dimension_numbers": ("NHWC", "HWIO", "NHWC"), "feature_group_count": 4}
    return jnp.tanh(lax.conv_general_dilated(x, kernel, (2, 2), "SAME", **options) / 3) ** 2


@pytest.mark.parametrize("winner", CANDIDATES)
def test_the_fastest_candidate_is_kept_and_gives_jaxs_answer(winner, tmp_path, monkeypatch):
    """A scripted clock picks the winner, since a real one would pick at random."""
    seen = []

    def clock(model, tensors):
        if model not in seen:
            seen.append(model)
        return 1.0 if list(CANDIDATES)[seen.index(model)] == winner else 2.0

    monkeypatch.setattr(tuning, "_milliseconds", clock)
    kernel, x = normal(3, 3, 1, 4), normal(7, 6, 6, 4)
    report = jax2tf.export(network, kernel, tmp_path / "model", inputs=INPUTS, jit_compile="auto")
    assert list(report.timings) == list(CANDIDATES)
    assert report.jit_compile == CANDIDATES[winner]
    assert f"kept {winner}\n" in str(report)
    assert ("DepthwiseConv2dNative" in report.op_counts) == (winner != "xla-cpu")
    assert_trees_close(tf.saved_model.load(report.path)(x), network(kernel, x))


def test_candidates_that_would_change_nothing_are_not_timed(tmp_path):
    report = jax2tf.export(
        lambda _, x: jnp.tanh(x), None, tmp_path / "model", inputs=INPUTS, jit_compile="auto"
    )
    assert list(report.timings) == ["plain", "xla"]
    assert min(report.timings.values()) > 0


@pytest.mark.parametrize(("slower", "rounds"), [(1.05, 10), (2.0, 5)])
def test_close_candidates_are_timed_for_longer(slower, rounds, monkeypatch):
    calls = []

    def clock(model, tensors):
        calls.append(model)
        return model

    monkeypatch.setattr(tuning, "_milliseconds", clock)
    monkeypatch.setattr(tuning, "time", SimpleNamespace(perf_counter=lambda: 1.01 * len(calls)))
    assert tuning._time_interleaved({"a": 1.0, "b": slower}, []) == pytest.approx(
        {"a": 1.0, "b": slower}
    )
    assert len(calls) == 2 * rounds


def test_a_change_of_pace_does_not_pick_the_winner():
    """The machine slows down in the third round, between `b`'s turn and `a`'s."""
    times = [(10, 11), (10, 11), (20, 11), (20, 22), (20, 22)]
    typical = tuning.typical_times([{"a": a, "b": b} for a, b in times])
    assert typical["b"] / typical["a"] == pytest.approx(1.1)
