"""The error budget: what would break it is rescaled or kept wide, and the report says so."""

import json
import re

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal
from jax import lax
from litert_files import allocated, export, run

import jax2tf
from jax2tf import InputError, Recipe, VerificationError
from jax2tf.cli.main import main

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

WIDTH = 64
PARAMS = {name: normal(WIDTH, WIDTH, seed=i) / 8 for i, name in enumerate(["first", "mid", "last"])}
# What the ops that watch for NaN add to each signature.
GUARD_BYTES = 1000
INPUTS = {"x": f"f32[b,{WIDTH}]"}
SEEN, UNSEEN = normal(256, WIDTH, seed=5), normal(256, WIDTH, seed=6)
OUTLIERS = np.float32([300, 100, *[1] * (WIDTH - 2)])
LIMITS = {"float16": 0.01, "dynamic": 0.08, "int8": 0.08, "int16": 0.08, "int4": 0.28}


def error(got, want):
    return np.sqrt(np.mean((got - np.asarray(want)) ** 2)) / np.std(want)


def mlp(p, x):
    return nn.relu(nn.relu(x @ p["first"]) @ p["mid"]) @ p["last"]


def exported(fn, folder, quantize, params=PARAMS, **options):
    return export(fn, params, folder, INPUTS, quantize=quantize, examples=[{"x": SEEN}], **options)


def precisions(report):
    return {x["name"]: x["precision"] for x in report.quantization["layers"] if x["weights"]}


def in_a_loop(p, x):
    def step(h, _):
        return jnp.tanh((h * OUTLIERS) @ (p["mid"] / OUTLIERS[:, None]) + x), None

    return lax.scan(step, x @ p["first"], length=4)[0] @ p["last"]


TRAPS = {
    "logarithm": lambda p, x: jnp.log(nn.sigmoid(4 * x @ p["first"]) + 1e-9) @ p["last"],
    "division": lambda p, x: (x @ p["first"] / (1e-2 + nn.relu(x @ p["mid"]))) @ p["last"],
    "sharp softmax": lambda p, x: nn.softmax(30 * x @ p["first"]) @ p["last"],
    "offset before a norm": lambda p, x: (
        nn.standardize(x @ p["first"] + 300, algorithm="stable") @ p["last"]
    ),
    "mask": lambda p, x: nn.softmax(x @ p["first"] + jnp.where(x > -1, 0, -1e9)) @ p["last"],
    "outlier channels": lambda p, x: (jnp.tanh(x) * OUTLIERS) @ (p["mid"] / OUTLIERS[:, None]),
    "outliers in a loop": in_a_loop,
    "cancellation": lambda p, x: (
        (x @ (p["first"] + p["mid"] / 200) - jnp.sin(x) * 0 - (x + 1e-9) @ p["first"]) @ p["last"]
    ),
    "huge weights": lambda p, x: jnp.tanh((x * 1e-7) @ (p["first"] * 1e7)) @ p["last"],
    "tiny weights": lambda p, x: jnp.tanh((x * 1e7) @ (p["first"] * 1e-7)) @ p["last"],
    "phases": lambda p, x: jnp.sin(x @ (p["first"] * 500)) @ p["last"],
}


@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        pytest.param(name, quantize, marks=[pytest.mark.slow] * (place != number % len(LIMITS)))
        for number, name in enumerate(TRAPS, 2)
        for place, quantize in enumerate(LIMITS)
    ],
)
def test_no_trap_ruins_the_model(name, quantize, tmp_path):
    report = exported(TRAPS[name], tmp_path, quantize)
    assert report.verified and report.max_error <= report.tolerance
    assert error(run(report, x=UNSEEN)["output"], TRAPS[name](PARAMS, UNSEEN)) < LIMITS[quantize]


def test_only_the_layer_at_fault_is_kept_wide_and_the_report_says_why(tmp_path):
    page = tmp_path / "report.html"
    params = {"<b>first": PARAMS["first"], "last": PARAMS["last"]}

    def fn(p, x):
        return jnp.sin(x @ (p["<b>first"] * 500)) @ p["last"]

    steps = []
    report = exported(fn, tmp_path, "dynamic", params, html_report=page, progress=steps.append)
    assert precisions(report) == {"<b>first": "float32", "last": "dynamic"}
    assert re.search(
        r"kept in float32: <b>first at .*test_quantised.py:\d+: in dynamic", str(report)
    )
    (output,) = json.loads(json.dumps(report.to_dict()))["quantization"]["outputs"]
    held_out = SEEN[3::4]
    got, want = run(report, x=held_out)["output"], np.asarray(fn(params, held_out))
    # The report adds one standard error.
    assert 1 <= output["error"] / error(got, want) < 1.05
    assert output["top_class_agreement"] == np.mean(got.argmax(1) == want.argmax(1))
    assert any(step.startswith("Calibrating") for step in steps)
    text = page.read_text()
    assert "<svg" in text and "&lt;b&gt;first" in text and "<b>first" not in text
    assert not re.search("src=|href=|<script", text)


@pytest.mark.parametrize("quantize", ["dynamic", "int8"])
def test_outlier_channels_are_rescaled_and_not_widened(quantize, tmp_path):
    params = PARAMS | {
        "first": PARAMS["first"] * OUTLIERS,
        "mid": PARAMS["mid"] / OUTLIERS[:, None],
    }
    report = exported(mlp, tmp_path, quantize, params)
    assert precisions(report) == {"first": quantize, "mid": quantize, "last": "dynamic"}
    assert error(run(report, x=UNSEEN)["output"], mlp(params, UNSEEN)) < 0.05
    even = export(mlp, PARAMS, tmp_path, INPUTS, quantize="dynamic", overwrite=True)
    assert report.op_counts["MUL"] == even.op_counts["MUL"] <= 2  # Those of the guard.


def test_a_tied_table_with_outlier_channels(tmp_path):
    def fn(table, ids):
        return (jnp.tanh(table[ids] * OUTLIERS) * OUTLIERS) @ table.T

    table, ids = jnp.asarray(normal(512, WIDTH) / OUTLIERS), np.arange(512, dtype=np.int32)
    report = export(fn, table, tmp_path, {"ids": ids}, quantize="dynamic")
    assert report.size_bytes < 0.4 * table.nbytes
    assert error(run(report, ids=ids)["output"], fn(table, ids)) < 0.05


def test_int4_makes_up_for_its_errors_on_inputs_like_the_examples(tmp_path):
    mixing = normal(8, WIDTH)
    seen, unseen = (x[:, :8] @ mixing + x / 10 for x in (SEEN, UNSEEN))
    errors = []
    for examples in ([], [{"x": seen}]):
        options = {"quantize": "int4", "examples": examples, "overwrite": True}
        report = export(lambda w, x: x @ w, PARAMS["first"], tmp_path, INPUTS, **options)
        errors.append(error(run(report, x=unseen)["output"], unseen @ PARAMS["first"]))
    assert errors[1] < 0.6 * errors[0] < 0.06


def test_a_tolerance_holds_for_each_element(tmp_path):
    report = exported(mlp, tmp_path, "int4", tolerance=0.3)
    got, want = run(report, x=SEEN)["output"], np.asarray(mlp(PARAMS, SEEN))
    worst = np.max(np.abs(got - want) / (np.abs(want) + np.abs(want).mean()))
    assert report.tolerance == 0.3 and report.max_error == pytest.approx(worst, rel=0.01)
    assert 0.01 < worst <= 0.3


@pytest.mark.parametrize(
    "options",
    [
        {"quantize": "int8", "tolerance": 1e-5},
        {"quantize": Recipe("int4", weights={"mid": "int4"}, budget=0.02)},
    ],
)
def test_a_budget_that_cannot_be_met_names_the_layers(options, tmp_path):
    with pytest.raises(VerificationError, match=r"- mid at .*test_quantised.py:\d+"):
        exported(mlp, tmp_path, **options)
    assert not list(tmp_path.iterdir())


def test_a_recipe_sets_and_exempts_weights_that_would_be_merged(tmp_path):
    model = nn.MultiHeadDotProductAttention(2)
    x = SEEN.reshape(32, 8, WIDTH)
    recipe = Recipe("dynamic", weights={"key": "float32", "params/*lue/kernel": "int4"}, budget=0.3)
    report = export(
        model.apply, model.init(jax.random.key(0), x), tmp_path, {"x": x}, quantize=recipe
    )
    assert precisions(report) == {
        f"params/{name}/kernel": to
        for name, to in [
            ("query", "dynamic"),
            ("key", "float32"),
            ("value", "int4"),
            ("out", "dynamic"),
        ]
    }


def test_calibration_follows_state_and_signatures_share_their_weights(tmp_path):
    def step(p, total, x):
        total = 0.8 * total + abs(x)
        return mlp(p, total), total

    examples = [{"x": x[None]} for x in SEEN[:40]]
    other = jax2tf.Signature(step, {"x": "f32[1,64]"}, examples=examples[:2])
    options = {"state": np.zeros((1, WIDTH), np.float32), "signatures": {"other": other}}
    report = export(
        step, PARAMS, tmp_path, {"x": "f32[1,64]"}, quantize="int8", examples=examples, **options
    )
    assert precisions(report) == {"first": "int8", "mid": "int8", "last": "dynamic"}
    assert report.size_bytes < 0.55 * sum(w.nbytes for w in PARAMS.values()) + 2 * GUARD_BYTES
    call = allocated(report).get_signature_runner("serving_default")
    got = np.concatenate([call(x=x[None])["output"] for x in UNSEEN[:36]])
    want = lax.scan(lambda total, x: step(PARAMS, total, x)[::-1], UNSEEN[0] * 0, UNSEEN[:36])[1]
    assert error(got, want) < 0.06


def test_layers_under_a_scan_are_each_quantised(tmp_path):
    def fn(stack, x):
        return lax.scan(lambda h, w: (jnp.tanh(h @ w), h.sum(1)), x, stack, reverse=True)

    report = exported(fn, tmp_path, "int4", np.stack(list(PARAMS.values())))
    assert report.op_counts["FULLY_CONNECTED"] == 3 and report.size_bytes < 12_000 + GUARD_BYTES


@pytest.mark.needs("tfjs")
def test_the_budget_holds_on_tfjs(tmp_path):
    report = jax2tf.export(
        TRAPS["phases"], PARAMS, tmp_path, inputs=INPUTS, to="tfjs", quantize="uint8"
    )
    assert precisions(report) == {"first": "float32", "last": "uint8"} and report.max_error < 0.03


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"quantize": "int4", "to": "tfjs"}, "tfjs takes float16 or uint8"),
        ({"quantize": Recipe("dynamic", weights={"mid": "int3"})}, "to 'int3'"),
        ({"quantize": "int16"}, "example inputs"),
        ({"quantize": Recipe("dynamic", weights={"mid": "int8"})}, "example inputs"),
        (
            {"quantize": Recipe("dynamic", weights={"frist": "float32"})},
            "no weight; there are first",
        ),
        ({"quantize": "int8", "examples": [{"x": SEEN}, {"x": SEEN * np.nan}]}, "example 2 .* NaN"),
        ({"quantize": Recipe("int4", logits=["scores"])}, "`logits` names 'scores'"),
        ({"quantize": 8}, "name or a jax2tf.Recipe"),
        ({"html_report": __file__, "overwrite": True}, "left alone"),
    ],
)
def test_bad_input_is_refused_before_any_slow_step(options, message, tmp_path):
    steps = []
    with pytest.raises(InputError, match=message):
        options = {"to": "tflite", "inputs": INPUTS, "progress": steps.append} | options
        jax2tf.export(mlp, PARAMS, tmp_path / "m", **options)
    assert steps in ([], ["Tracing"]) and not list(tmp_path.iterdir())


def test_the_command_takes_a_recipe(tmp_path, monkeypatch, capsys):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "two.py").write_text("def fn(p, x):\n    return x @ p['first'] @ p['last']")
    np.savez("p.npz", **PARAMS)
    flags = (
        "--quantize int4 --quantize-weight last=float16 --budget 0.2 --html-report r.html --json"
        " --logits output"
    )
    command = f"export two.py:fn --params p.npz -i x=f32[b,64] -o m.tflite {flags}"
    assert main(command.split()) == 0
    facts = json.loads(capsys.readouterr().out)["quantization"]
    assert [x["precision"] for x in facts["layers"]] == ["int4", "float16"]
    assert facts["outputs"][0]["logits"]
    assert facts["budget"] == 0.2 and (tmp_path / "r.html").exists()
