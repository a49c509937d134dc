"""docs/training.md, run as it stands."""

import re

import numpy as np
import pytest
from places import ROOT

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("tflite")]


def test_the_page_trains_saves_and_restores_as_optax_does(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    blocks = re.findall(r"```python\n(.*?)```", (ROOT / "docs/training.md").read_text(), re.DOTALL)
    exec("\n".join(blocks), page := {})
    assert page["report"].verified

    state, step, losses = page["starting_from"](page["head"]), page["jax"].jit(page["train"]), []
    for _ in page["losses"]:
        outputs, state = step(page["frozen"], state, page["x"], page["label"])
        losses.append(outputs["loss"])
    # Adam divides by the gradient's size, so fifty steps add up rounding errors.
    np.testing.assert_allclose(page["losses"], losses, rtol=1e-3)
    np.testing.assert_allclose(np.load("head.npz")["w"], state["head"]["w"], atol=1e-3)
    assert np.mean(page["guesses"] == page["label"]) > 0.9
