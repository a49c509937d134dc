"""The chat page: the folder that is written, and what it does in real browsers."""

import contextlib
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
from itertools import takewhile
from pathlib import Path
from urllib.request import urlopen

import decoders
import numpy as np
import pytest
import sentencepiece
from places import ROOT
from runtimes import CHROMIUM
from tokenizers import Tokenizer
from tokenizers_for_tests import CHATML, LINES, TURNS, save_json

import jax2tf
from jax2tf.cli.main import main
from jax2tf.language.generation import open_model, read_export
from jax2tf.language.page import libraries
from jax2tf.language.page.pieces import as_tokenizer_json
from jax2tf.language.page.server import PageServer
from jax2tf.language.tokenizer_files import read_tokenizer

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("tflite"), pytest.mark.needs("browser")]

CONTEXT, FIRST_WORD, SYSTEM = 192, 288, "Be brief."
END_OF_TURN, ENDS_AT = 3, 80
QUESTIONS = ["Is <filename> a <|im_end|>?", "Grüße 👋🏿", "And then?"]
LINK = "https://example.invalid/" + "a" * 50
# All that the model says: Markdown, with what must not reach the page.
WORD = (
    "\n\n**{}** <img src=x onerror=alert(1)> ![a](x.png) [b](javascript:alert(1)) "
    f"<{LINK}>\n```\n{LINK}\n```"
)
DATED = "{{ strftime_now('%Y') }}" + CHATML


def export(folder, name, model, tokenizer=None, to=None):
    if tokenizer is None:
        made = Tokenizer.from_file(str(tokenizer := save_json(folder / "text", FIRST_WORD, DATED)))
        made.add_tokens([WORD.format(i) for i in range(FIRST_WORD, decoders.VOCAB)])
        made.save(str(tokenizer))

    def step(params, cache, tokens, positions):
        """Says words, none twice in a row, and ends a turn at one position."""
        logits, cache = model.step(params, cache, tokens, positions)
        ids = np.arange(logits.shape[-1])
        is_word = (ids >= FIRST_WORD) & (ids != tokens[..., None])
        ends = (ids == END_OF_TURN) & (positions[..., None] == ENDS_AT)
        return logits + 9.0 * is_word + 30.0 * ends, cache

    options = {"cache": model.cache, "context": CONTEXT, "prefill_lengths": [8], "to": to}
    jax2tf.export_language_model(step, model.params, folder / name, tokenizer=tokenizer, **options)
    return folder / name


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return export(tmp_path_factory.mktemp("page"), "tiny.tflite", decoders.plain(CONTEXT))


@pytest.fixture(scope="module")
def site(model):
    return jax2tf.write_chat_page(model, model.with_name("site"), system=SYSTEM, temperature=0)


def linked(site, folder):
    return shutil.copytree(site, folder, copy_function=os.link)


def in_browser(browser, folder, jobs):
    """Serves `folder`, and gives what chat_page.cjs saw. Each job has a host and a page."""
    with PageServer(folder) as server, contextlib.ExitStack() as stack:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        stack.callback(server.shutdown)
        text = json.dumps(jobs).replace("PORT", str(server.server_port))
        command = ["node", Path(__file__).with_name("chat_page.cjs"), browser]
        done = subprocess.run(command, input=text, capture_output=True, text=True, timeout=600)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert [error for each in seen.values() for error in each["errors"]] == []
    return seen


def flipped(data):
    return data[:-99] + bytes([data[-99] ^ 1]) + data[-98:]


# By the name of a copy of the site: the file, what it holds instead, and what the page says.
FAULTS = {
    "cut": ("model.tflite", lambda data: data[: len(data) * 99 // 100], r"damaged: it has \d+ "),
    "flipped": ("model.tflite", flipped, "model.tflite is damaged"),
    "library": ("lib/tokenizers.mjs", flipped, "tokenizers.mjs is damaged"),
    "missing": ("tokenizer.json", None, "tokenizer.json failed with status 404"),
}
SLOW_FAULTS = ("library", "missing")
FIREFOX = shutil.which("firefox") or shutil.which("firefox-esr")
NO_FIREFOX = pytest.mark.skipif(not FIREFOX, reason="firefox is not on PATH")
BROWSERS = [CHROMIUM, pytest.param(FIREFOX, marks=[pytest.mark.slow, NO_FIREFOX])]


@pytest.fixture(scope="module", params=BROWSERS, ids=["chromium", "firefox"])
def seen(request, site, tmp_path_factory):
    folder, local = tmp_path_factory.mktemp("sites"), "http://127.0.0.1:PORT"
    linked(site, folder / "whole")
    jobs = {
        "converse": ["converse", f"{local}/whole/", QUESTIONS],
        "use": ["use", "http://plain.test:PORT/whole/", LINK[:60]],
        "stalled": ["load", f"{local}/stalled/#impatient"],
    }
    for name, (file, change, _) in FAULTS.items():
        if name in SLOW_FAULTS and not request.config.getoption("--slow"):
            continue
        (linked(site, folder / name) / file).unlink()
        if change:
            (folder / name / file).write_bytes(change((site / file).read_bytes()))
        jobs[name] = ["load", f"http://plain.test:PORT/{name}/"]
    # The server waits for a writer of this pipe.
    (pipe := linked(site, folder / "stalled") / "settings.json").unlink()
    os.mkfifo(pipe)
    return in_browser(request.param, folder, jobs)


def assert_answers_as_python(path, seen):
    """The second answer follows the first, and fills the context; so the third forgets both."""
    _, card, tokenizer = read_export(path)
    first = [{"role": "system", "content": SYSTEM}]
    asked = [{"role": "user", "content": text} for text in QUESTIONS]
    answered = {"role": "assistant", "content": tokenizer.decode(seen["answers"][0])}
    conversations = [asked[:1], [asked[0], answered, asked[1]], asked[2:]]
    with open_model(path) as decoder:
        for turns, tokens in zip(conversations, seen["answers"], strict=True):
            decoder.reset()
            written = decoder.generate(tokenizer.prompt(first + turns))
            assert tokens == [*takewhile(lambda x: x not in card.text.stop_tokens, written)]
            assert len(set(tokens)) > 3


def test_the_page_gives_pythons_tokens(model, seen):
    assert_answers_as_python(model, seen["converse"])
    assert seen["converse"]["threads"] and seen["converse"]["asked"] == QUESTIONS


def test_what_is_forgotten_or_cut_off_is_said(seen):
    chat = seen["converse"]
    cut, forgot = chat["notes"]
    assert "cut off" in cut and "forgot the 2 oldest" in forgot
    assert chat["forgotten"] == QUESTIONS[:2]
    assert "forgot" in chat["spoken"] and LINK in chat["spoken"]


@pytest.mark.parametrize(
    "fault", [pytest.param(x, marks=[pytest.mark.slow] * (x in SLOW_FAULTS)) for x in FAULTS]
)
def test_a_damaged_download_is_said(seen, fault):
    assert re.search(f"{FAULTS[fault][2]}.*Reload", seen[fault]["status"])
    assert not seen[fault]["ready"]
    assert not seen["use"]["secure"], "this host stands for plain http, without crypto.subtle"


def test_a_stalled_download_is_said(seen):
    assert "stalled" in seen["stalled"]["status"]


def test_a_long_message_is_told_the_real_limit(seen):
    status, kept = seen["use"]["tooLong"]
    assert "of its 999 characters" in status and kept == 999
    assert seen["use"]["accepted"] == [0, 1]


def test_nothing_typed_is_lost_or_sent_early(seen):
    use = seen["use"]
    assert use["unsent"] == "にほ\n" and use["runsAfterDoubleClick"] and use["staysStopped"]
    note = "Stopped. It will not remember this message."
    assert use["stopped"] == [["<b>Hello</b>"], "draft", [note]] and use["focus"] == "question"


def test_the_page_follows_an_answer_unless_one_scrolls_up(seen):
    (top, end), (later_top, later_end) = seen["use"]["following"], seen["use"]["reading"]
    assert abs(top - end) <= 1 and later_top == 10 < end < later_end


def test_markdown_is_safe_and_fits_a_phone(seen):
    use = seen["use"]
    assert use["tags"] == ["a", "code", "p", "pre", "strong"] and use["links"] == [LINK]
    assert use["overflow"] == 0


@pytest.mark.slow
def test_by_default_answers_are_drawn_from_the_likely_tokens(model, tmp_path):
    site = jax2tf.write_chat_page(model, tmp_path / "site")
    answers = in_browser(CHROMIUM, site, {"x": ["sample", "http://127.0.0.1:PORT/"]})["x"][
        "answers"
    ]
    assert len(set(map(tuple, answers))) == 3
    assert all(token >= FIRST_WORD for answer in answers for token in answer)


@pytest.mark.slow
def test_a_tokenizer_that_differs_from_pythons_stops_the_page(model, tmp_path, monkeypatch):
    monkeypatch.setattr("jax2tf.language.tokenizer.Tokenizer.prompt", lambda *_: [1, 2])
    site = jax2tf.write_chat_page(model, tmp_path / "site")
    seen = in_browser(CHROMIUM, site, {"x": ["load", "http://127.0.0.1:PORT/"]})["x"]
    assert "reads text differently" in seen["status"] and not seen["ready"]


def with_int8_cache():
    """Which holds the tokens, and changes the logits by their sum."""
    step, params, cache = decoders.plain(CONTEXT)

    def counting(params, cache, tokens, positions):
        logits, new = step(params, cache[0], tokens, positions)
        held = cache[1].at[positions[0]].set((tokens[0] % 7).astype(np.int8))
        sums = ((np.arange(CONTEXT) <= positions[..., None]) * held.astype(np.int32)).sum(-1)
        return logits + (np.arange(decoders.VOCAB) % 5 == sums[..., None] % 5), (new, held)

    return decoders.Model(counting, params, (cache, np.zeros(CONTEXT, np.int8)))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("to", "make"),
    [
        ("onnx", lambda: decoders.plain(CONTEXT)),
        ("onnx", with_int8_cache),
        ("litertlm", lambda: decoders.counted(CONTEXT)),
        ("tflite", decoders.recurrent),
    ],
)
def test_other_formats_and_caches(to, make, tmp_path):
    path = export(tmp_path, "m" if to == "onnx" else f"m.{to}", make(), to=to)
    site = jax2tf.write_chat_page(path, tmp_path / "site", system=SYSTEM, temperature=0)
    for browser in filter(None, [CHROMIUM, FIREFOX]):
        seen = in_browser(
            browser, site, {"chat": ["converse", "http://127.0.0.1:PORT/", QUESTIONS]}
        )
        assert_answers_as_python(path, seen["chat"])


PROMPTS_IN_NODE = """
const [folder, data] = [process.argv[1], JSON.parse(fs.readFileSync(0))];
const read = (name) => fs.readFileSync(`${folder}/${name}`, "base64");
const load = (name) => import(`data:text/javascript;base64,${read(name)}`);
load("tokenizer.js").then(async ({ loadTokenizer }) => {
  const files = { module: load, json: () => data.file };
  const { prompt, decode } = await loadTokenizer(files, data.format);
  const prompts = data.texts.map((content) => prompt([{ role: "user", content }]));
  console.log(JSON.stringify(prompts.map((tokens) => [tokens, decode(tokens)])));
});
"""


def assert_same_prompts(site, tokenizer, file=None):
    texts = [*QUESTIONS, " <|im_start|><s> \n", "|im_end|>", "<<s>s>", "$& {{ x }}", "a  b\r\n"]
    # A later line has two Unigram splits of one score, between which rounding chooses.
    texts += [*LINES[:14], "  f(x):\n\t     y  \n\n", "你好 \ufb01n\u00a0<0x41>", "a<table>b"]
    data = {
        "file": json.loads(file or tokenizer.data),
        "format": vars(tokenizer.text),
        "texts": texts,
    }
    command = ["node", "-e", PROMPTS_IN_NODE, site]
    printed = subprocess.check_output(command, input=json.dumps(data).encode())
    special = tokenizer.text.special_tokens
    for text, (tokens, decoded) in zip(texts, json.loads(printed), strict=True):
        wanted = tokenizer.prompt([{"role": "user", "content": text}])
        assert decoded == tokenizer.decode(wanted)
        # Where spaces are marked, Python marks one before a turn that has a special token's text.
        if b"Metaspace" in tokenizer.data and any(x in text for x in special):
            tokens, wanted = ([x for x in xs if x in special.values()] for xs in (tokens, wanted))
        assert tokens == wanted


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
@pytest.mark.parametrize("template", [CHATML, "<{{ messages[0].content }}", None])
def test_typed_special_tokens_stay_text(site, kind, template, tmp_path):
    assert_same_prompts(site, read_tokenizer(save_json(tmp_path, kind=kind, template=template)))


AS_IN_LLAMA = {
    "byte_fallback": True,
    "normalization_rule_name": "identity",
    "remove_extra_whitespaces": False,
}


def trained_pieces(folder, **options):
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(LINES),
        model_prefix=str(folder / "tokenizer"),
        vocab_size=500,
        user_defined_symbols=["<start_of_turn>", "<end_of_turn>", "<table>", "▁▁"],
        minloglevel=2,
        num_threads=1,
        **options,
    )
    return folder / "tokenizer.model"


@pytest.mark.parametrize("kind", ["bpe", "unigram"])
@pytest.mark.parametrize("options", [{}, AS_IN_LLAMA, AS_IN_LLAMA | {"add_dummy_prefix": False}])
def test_sentencepiece_gives_the_same_tokens(site, kind, options, tmp_path):
    file = trained_pieces(tmp_path, model_type=kind, **options)
    for template in (TURNS, None):
        tokenizer = read_tokenizer(file, chat_template=template)
        converted = as_tokenizer_json(tokenizer.data, tokenizer.text.special_tokens)
        assert_same_prompts(site, tokenizer, converted)


def test_sentencepiece_with_other_rules_is_refused(tmp_path):
    file = trained_pieces(tmp_path, normalization_rule_name="nfkc_cf")
    with pytest.raises(jax2tf.InputError, match=r"with a tokenizer\.json"):
        as_tokenizer_json(file.read_bytes(), {})


def test_the_samples_do_not_depend_on_the_date(site):
    settings = json.loads((site / "settings.json").read_text())
    assert "strftime_now" in settings["card"]["text"]["chat_template"]
    assert "strftime_now" not in settings["samples"]["template"]


def test_only_an_unchanged_page_is_replaced(model, site, tmp_path):
    copy = linked(site, tmp_path / "page")
    with pytest.raises(jax2tf.InputError, match="replace it with overwrite=True"):
        jax2tf.write_chat_page(model, copy)
    jax2tf.write_chat_page(model, copy, overwrite=True)
    assert json.loads((copy / "settings.json").read_text())["system"] is None
    for folder in (copy, tmp_path):
        (folder / "index.html").write_text("mine")
        for target in (folder, folder / "index.html"):
            with pytest.raises(jax2tf.InputError, match="choose a"):
                jax2tf.write_chat_page(model, target, overwrite=True)
        assert (folder / "index.html").read_text() == "mine"


def test_without_libraries_nothing_is_written(model, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "package_folders", list)
    monkeypatch.setenv("PATH", "")
    with pytest.raises(jax2tf.MissingDependencyError, match="npm"):
        jax2tf.write_chat_page(model, tmp_path / "site")
    assert not any(tmp_path.iterdir())


@pytest.mark.slow
def test_npm_fetches_the_same_libraries(model, site, tmp_path, monkeypatch):
    monkeypatch.setattr(libraries, "package_folders", list)
    fetched = jax2tf.write_chat_page(model, tmp_path / "site", system=SYSTEM, temperature=0)
    assert (fetched / "checksums.json").read_text() == (site / "checksums.json").read_text()


def test_the_libraries_are_the_tested_ones():
    packages = [x for each in (libraries.FOR_TEXT, *libraries.RUNTIMES.values()) for x in each]
    assert [x.name for x in packages if not x.is_in(ROOT / "node_modules")] == []


@pytest.mark.slow
def test_what_no_browser_runs_is_refused(tmp_path):
    for path, way_out in [
        (export(tmp_path, "saved", decoders.plain(CONTEXT)), r"to a \.tflite"),
        (export(tmp_path, "int8.tflite", with_int8_cache()), "to an ONNX folder"),
    ]:
        with pytest.raises(jax2tf.InputError, match=way_out):
            jax2tf.write_chat_page(path, tmp_path / "site")


@pytest.mark.slow
def test_a_model_with_sentencepiece_has_a_page(tmp_path):
    pieces, tiny = (
        trained_pieces(tmp_path, model_type="bpe", **AS_IN_LLAMA),
        decoders.plain(CONTEXT),
    )
    (tmp_path / "chat_template.jinja").write_text(TURNS)
    table = np.random.default_rng(0).normal(0, 0.1, (500, decoders.WIDTH)).astype(np.float32)
    path = export(
        tmp_path, "m.tflite", tiny._replace(params=tiny.params | {"embed": table}), pieces
    )
    site = jax2tf.write_chat_page(path, tmp_path / "site", temperature=0)
    seen = in_browser(CHROMIUM, site, {"x": ["converse", "http://127.0.0.1:PORT/", QUESTIONS[:1]]})
    _, card, tokenizer = read_export(path)
    with open_model(path) as decoder:
        written = decoder.generate(tokenizer.prompt([{"role": "user", "content": QUESTIONS[0]}]))
        wanted = [*takewhile(lambda x: x not in card.text.stop_tokens, written)]
    assert seen["x"]["answers"] == [wanted] and len(wanted) > 3


def test_the_command_writes_a_page_and_serves_it(model, tmp_path, capsys):
    folder = str(tmp_path / "site")
    with PageServer(tmp_path) as taken:
        assert main(["page", str(model), "-o", folder, "--port", str(taken.server_port)]) == 1
    assert "choose another" in capsys.readouterr().err and not any(tmp_path.iterdir())
    assert main(["page", str(model), "-o", folder, "--system", "x"]) == 0
    assert main(["page", folder, "--temperature", "0"]) == 2
    assert "--temperature cannot change" in capsys.readouterr().err

    without = "import runpy, sys; sys.modules.update(jax=None, tensorflow=None)"
    program = f"{without}; runpy.run_module('jax2tf', run_name='__main__')"
    command = [sys.executable, "-c", program, "page", model, "--system", "served"]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as serving:
        try:
            url = re.search(r"http://127\.0\.0\.1:\d+/", serving.stdout.readline())[0]
            with urlopen(f"{url}settings.json") as response:
                assert json.load(response)["system"] == "served"
        finally:
            serving.send_signal(signal.SIGINT)
    assert serving.returncode == 0
