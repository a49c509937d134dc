"""Exports of decoders with each kind of cache, run as an application would, against JAX."""

import itertools
import re

import decoders
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from places import ROOT

import jax2tf
from jax2tf.language import generation
from jax2tf.language.signatures import Signatures

pytestmark = pytest.mark.needs("tflite")
slow = pytest.mark.slow
TOKENS = np.random.default_rng(1).integers(decoders.VOCAB, size=64).tolist()
PATHS = {"tflite": "m.tflite", "litertlm": "m.litertlm", "onnx": "m", "savedmodel": "m"}


def exported(model, folder, to="tflite", **options):
    step, params, cache = model
    options |= {"cache": cache, "tokenizer": decoders.byte_tokenizer(folder), "to": to}
    report = jax2tf.export_language_model(step, params, folder / PATHS[to], **options)
    assert report.verified
    return report


def one_by_one(model, tokens):
    """The logits after each token, from the step as it was written."""
    step, params, cache = model
    step, rows = jax.jit(step), []
    for position, token in enumerate(tokens):
        logits, cache = step(params, cache, np.int32([[token]]), np.int32([[position]]))
        rows.append(np.asarray(logits[0, 0], np.float32))
    return np.stack(rows)


def assert_reads_as_jax(path, want):
    """Two conversations of 64 tokens, with padded prefills; the last passes position 63."""
    with generation.open_model(path) as decoder:
        for first in (5, 2):
            decoder.reset()
            decoder.call(TOKENS[:first], 8)
            decoder.prefill(TOKENS[first:58])
            decoder.call(TOKENS[58:61], 8)
            got = [decoder.decode(token) for token in TOKENS[61:]]
            np.testing.assert_allclose(got, want[61:], atol=2e-4)


@pytest.fixture(scope="module")
def in_bfloat16(tmp_path_factory):
    folder, model = tmp_path_factory.mktemp("bfloat16"), decoders.plain(dtype=jnp.bfloat16)
    options = {"html_report": folder / "report.html", "description": "Writes noise."}
    return model, exported(model, folder, prefill_lengths=[8], **options)


def test_bfloat16_is_computed_in_float32(in_bfloat16):
    (step, *trees), report = in_bfloat16
    want = one_by_one((step, *jax.tree.map(lambda x: x.astype(np.float32), trees)), TOKENS)
    assert_reads_as_jax(report.path, want)
    assert report.max_error < 1e-4


def test_the_report_lists_the_signatures_and_the_cache(in_bfloat16):
    _, report = in_bfloat16
    assert report.signatures["decode"]["outputs"] == {"logits": "float32[1,1,320]"}
    assert report.signatures["prefill_8"]["outputs"] == {}
    assert report.state["kv_cache_v_1"]["spec"] == "float32[1,64,2,16]"
    assert "up to position 63" in report.verification and not report.warnings
    assert jax2tf.inspect(report.path).description == "Writes noise."
    assert "prefill_8" in (report.path.parent / "report.html").read_text()


def test_an_export_is_replaced_only_when_asked(in_bfloat16):
    model, report = in_bfloat16
    with pytest.raises(jax2tf.InputError, match="overwrite"):
        exported(model, report.path.parent)


@slow
def test_a_wrong_export_is_not_put_in_place(tmp_path, monkeypatch):
    """Padding goes into recurrent state, as it would without the loops."""
    monkeypatch.setattr(Signatures, "_prefill", lambda self, *xs: (None, self._read(*xs)[1]))
    with pytest.raises(jax2tf.VerificationError, match="after prefill_8, the export's logits"):
        exported(decoders.recurrent(), tmp_path, context=32)
    assert [x.name for x in tmp_path.iterdir()] == ["tokenizer.json"]


@slow
def test_a_call_that_takes_too_long_names_the_limit(in_bfloat16, tmp_path):
    with pytest.raises(jax2tf.ExportError, match="time_limit=60"):
        exported(in_bfloat16[0], tmp_path, prefill_lengths=[8], time_limit=0.01)


@slow
def test_weights_that_the_step_closes_over_stay_narrow(in_bfloat16, tmp_path):
    (step, params, cache), report = in_bfloat16
    model = lambda _, *inputs: step(params, *inputs), None, cache
    assert exported(model, tmp_path, prefill_lengths=[8]).size_bytes < 1.1 * report.size_bytes


MODELS = {
    "counted": decoders.counted,
    "scanned": decoders.scanned,
    "sliding": decoders.sliding,
    "sliding, written first": lambda: decoders.sliding(write_first=True),
    "recurrent": decoders.recurrent,
    "nnx": decoders.in_nnx,
}


@pytest.mark.parametrize(
    ("name", "to"),
    [
        pytest.param(*case, marks=() if case == ("recurrent", "onnx") else slow)
        for case in itertools.product(MODELS, PATHS)
    ],
)
def test_each_kind_of_cache_is_read_as_in_jax(name, to, tmp_path, needs):
    needs(to)
    model = MODELS[name]()
    report = exported(
        model, tmp_path, to, context=64, prefill_lengths=[8, 32][: 1 + (to != "onnx")]
    )
    assert_reads_as_jax(report.path, one_by_one(model, TOKENS))


@slow
@pytest.mark.parametrize("family", ["GPT2", "Llama", "Gemma", "Mistral"])
def test_hugging_faces_models(family, tmp_path):
    model = decoders.in_transformers(family)
    report = exported(model, tmp_path, prefill_lengths=[8])
    assert not report.warnings and "WHILE" not in report.op_counts
    assert_reads_as_jax(report.path, one_by_one(model, TOKENS))


def test_int4_is_measured_on_text_that_the_model_wrote(tmp_path):
    step, params, cache = decoders.plain(32)
    model = step, params | {"layers": params["layers"][:1]}, cache[:1]
    facts = (report := exported(model, tmp_path, quantize="int4", prefill_lengths=[8])).quantization
    assert "the model's own text, held out" in facts["measured_on"]
    assert {x["precision"] for x in facts["layers"] if "prefill" not in x["reason"]} == {"int4"}
    with generation.open_model(report.path) as decoder:
        got = jax.nn.log_softmax(np.stack([decoder.decode(token) for token in TOKENS[:32]]))
    want = jax.nn.log_softmax(one_by_one(model, TOKENS[:32]))
    divergence = np.mean(np.sum(np.exp(want) * (want - got), 1))
    assert 0.5 < facts["outputs"][0]["divergence"] / divergence < 2


@slow
@pytest.mark.parametrize("to", ["tflite", "onnx"])
def test_a_tight_budget_widens_layers_and_examples_calibrate(to, tmp_path, needs):
    needs(to)
    recipe, text = jax2tf.Recipe("int4", budget=0.1), (ROOT / "LICENSE").read_text()
    options = {"quantize": recipe, "examples": [text], "prefill_lengths": [8]}
    report = exported(decoders.plain(), tmp_path, to, **options)
    assert "tokens of the examples, held out" in report.quantization["measured_on"]
    assert report.max_error <= 0.1
    assert "budget" in {layer["chosen_by"] for layer in report.quantization["layers"]}


@slow
def test_int8_is_dynamic_inside_the_loops_of_a_ring_buffer(tmp_path):
    report = exported(decoders.sliding(), tmp_path, quantize="int8", context=64)
    assert {layer["precision"] for layer in report.quantization["layers"]} == {"dynamic"}


@slow
@pytest.mark.parametrize("section", ["A Hugging Face model", "An NNX model"])
def test_the_manuals_programs_run(section, tmp_path, monkeypatch):
    page = (ROOT / "docs/language-models.md").read_text()
    program = re.search(rf"## {section}\n.*?```python\n(.*?)```", page, re.DOTALL)[1]
    monkeypatch.chdir(decoders.byte_tokenizer(tmp_path).parent)
    exec(program, names := {})
    assert names["report"].verified
