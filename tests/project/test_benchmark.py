"""Each subcommand of tools/benchmark runs, on a tiny model. Nothing here asserts a speed."""

import re
import sys

import decoders
import jax
import numpy as np
import pytest
import tensorflow as tf
from helpers import needing, normal
from places import ROOT
from runtimes import CHROMIUM

sys.path.insert(0, str(ROOT))
from tools.benchmark import tables, timing
from tools.benchmark.__main__ import main
from tools.benchmark.models import networks
from tools.benchmark.models.model import Model

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("tflite")]

TINY = Model(
    lambda w, x: jax.nn.relu(x @ w), normal(8, 16), (8,), by_hand=lambda w, x: tf.nn.relu(x @ w)
)
QUICK = ["--model", "tiny", "--seconds", 0]


@pytest.fixture
def table(monkeypatch, capsys):
    """Runs a subcommand, and returns the cells of each row that it prints, by the first."""
    monkeypatch.setitem(networks.NETWORKS, "tiny", lambda: TINY)

    def run(*arguments):
        main(list(map(str, arguments)))
        rows = re.findall(r"^\| (.*) \|$", capsys.readouterr().out, re.MULTILINE)
        return {first: rest for first, *rest in (row.split(" | ") for row in rows)}

    return run


def test_ratios_are_to_the_best_peer_and_means_are_over_full_rows(capsys):
    rows = {
        "a": {"p": 2, "q": 4, "ours": 1},
        "b": {"p": 4, "q": 1, "ours": 8},
        "c": {"p": 1, "ours": 9},
    }
    tables.print_times(rows, {"ours": ["p", "q"]})
    assert capsys.readouterr().out.splitlines()[3:] == [
        "| a | 2.0 | 4.0 | 1.0 (0.50) |",
        "| b | 4.0 | 1.0 | 8.0 (8.00) |",
        "| c | 1.0 |  | 9.0 |",
        "| geometric mean |  |  | 2.00 |",
    ]


def test_a_wrong_contender_is_not_timed():
    with pytest.raises(AssertionError, match="wrong"):
        timing.race_runtimes({"right": np.sin, "wrong": np.cos}, normal(4), 0)


@pytest.mark.needs("onnx")
def test_peers(table):
    rows = table("peers", "networks", *QUICK, "--batch", 1)
    assert rows[""] == ["jax.jit", "SavedModel", "auto", "ONNX", "LiteRT", "LiteRT int8"]
    assert all(rows["tiny, batch 1"])


@pytest.mark.slow
@pytest.mark.needs("onnx")
def test_peers_on_a_program_with_a_chart(table, tmp_path):
    chart = tmp_path / "chart.png"
    rows = table("peers", "programs", "--model", "mamba", "--seconds", 0, "--chart", chart)
    assert len(rows["mamba"]) == 5 and chart.exists()


@pytest.mark.slow
def test_guard(table):
    assert len(table("guard", *QUICK, "--batch", 1)["tiny, batch 1"]) == 4


@pytest.mark.parametrize(
    "runtime",
    [pytest.param("tensorflow", marks=pytest.mark.slow), "tflite", needing("tfjs")],
)
def test_converters(table, runtime):
    rows = table("converters", runtime, *QUICK, "--batch", 1, "--rounds", 1)
    assert "export" in rows[""] and all(rows["tiny, batch 1"])


@pytest.mark.slow
@pytest.mark.needs("browser")
def test_web(table):
    rows = table("web", CHROMIUM, *QUICK, "--launches", 1)
    assert rows[""] == ["TF.js", "LiteRT.js"] and all(rows["tiny"])


@pytest.mark.slow
def test_decoder(table, monkeypatch, tmp_path):
    from tools.benchmark import decoder

    import smollm2_model  # isort: skip

    config = smollm2_model.Config(decoders.VOCAB, 16, 32, 1, 2, 1)
    model = smollm2_model.with_weights(config, lambda path, shape: normal(*shape) / 4)
    monkeypatch.setattr(decoder, "pretrained", lambda: model)
    monkeypatch.setattr(decoder, "download", lambda: decoders.byte_tokenizer(tmp_path))
    rows = table("decoder", "--precision", "float32", "--to", "tflite", "--rounds", 1)
    _, perplexity, *_, in_long_cache, _ = rows["LiteRT, float32"]
    assert float(perplexity) > 1 and re.fullmatch(r"[\d.]+ \([\d.]+\)", in_long_cache)


def test_quantisation(table, monkeypatch):
    from tools.benchmark import quantisation

    x = TINY.input(4)
    options = {"inputs": {"x": "f32[4,8]"}, "examples": [{"x": x}, {"x": -x}]}

    def score(path):
        return str(quantisation.runner(path)(x=x).shape)

    tiny = TINY.fn, TINY.params, options, ["float16"], score
    monkeypatch.setitem(quantisation.MODELS, "tiny", lambda: tiny)
    precision, _, quality, _ = table("quantisation", "tiny")["tiny"]
    assert (precision, quality) == ("float16", "(4, 16)")


def test_the_cost_of_an_export():
    from tools.benchmark import cost

    assert "times 0.00 GB" in cost.gated_layers("tflite", count=1, width=8)[1]


@pytest.mark.slow
@pytest.mark.large_process
def test_cost(table):
    seconds, memory = table("cost", "scan, 100", "--rounds", 1)["scan, 100 steps"]
    assert seconds.endswith(" s") and memory.endswith(" MB")
