"""A tiny decoder from the command line to Google's engine, and to a chat in the terminal."""

import contextlib
import io
import itertools
import json
import os
import re
import select
import signal
import subprocess
import sys

import decoders
import jax
import numpy as np
import pytest
from flax import serialization
from tokenizers_for_tests import CHATML, TURNS, save_json, save_sentencepiece

import jax2tf
from jax2tf.cli.main import main
from jax2tf.language import engine
from jax2tf.language.chat import Conversation, sampler
from jax2tf.language.generation import open_model, read_export

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("litertlm")]

MODULE = """
import decoders

step = decoders.plain().step

def empty(length):
    return decoders.plain(length).cache
"""
# A prime, which the engine must not take for a placeholder.
CONTEXT = 251
CONTROL = re.compile("[\0-\x08\x0b-\x1f\x7f-\x9f]")


def export_command(folder, *more):
    model = [
        f"{folder}/tiny_decoder.py:step",
        "--params",
        f"{folder}/w.msgpack",
        "--cache",
        "empty",
    ]
    return ["export-language-model", *model, "--tokenizer", str(folder), *map(str, more)]


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    folder = tmp_path_factory.mktemp("chat")
    # With a method of Python's, which the engine's Jinja lacks.
    save_json(
        folder, decoders.VOCAB, "{{ bos_token }}" + CHATML.replace("['role']", ".get('role')")
    )
    (folder / "tiny_decoder.py").write_text(MODULE)
    (folder / "w.msgpack").write_bytes(serialization.to_bytes(decoders.plain().params))
    path = folder / "out" / "m.litertlm"
    flags = ["--context", CONTEXT, "--prefill-length", 16, "--start-token", "<s>", "--json"]
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        assert main(export_command(folder, *flags, "-o", path)) == 0
    assert "LiteRT-LM's engine has the same" in json.loads(printed.getvalue())["verification"]
    return path


MODEL = decoders.plain(CONTEXT)


def in_jax(prompt, count, stops):
    (step, params, cache), tokens, done = MODEL, [*prompt], 0
    step = jax.jit(step)
    while len(tokens) < len(prompt) + count:
        logits, cache = step(params, cache, np.int32([[tokens[done]]]), np.int32([[done]]))
        if (done := done + 1) == len(tokens):
            tokens.append(int(logits.argmax()))
    return [*itertools.takewhile(lambda token: token not in stops, tokens[len(prompt) :])]


def chat(monkeypatch, text, *arguments):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(text)))
    return main(["chat", *map(str, arguments)])


def test_the_engine_has_the_tokens_and_the_template(exported, tmp_path):
    import litert_lm

    assert os.listdir(exported.parent) == ["m.litertlm"]
    with litert_lm.Engine(str(exported), cache_dir=str(tmp_path)) as loaded:
        assert (loaded.bos_token_id, loaded.eos_token_ids) == (1, [[3]])
        with loaded.create_conversation(system_message="Be brief.", max_output_tokens=2) as talk:
            turn = "<|im_start|>user\nHi<|im_end|>\n<|im_start|>assistant\n"
            system = "<|im_start|>system\nBe brief.<|im_end|>\n"
            assert talk.render_message_to_string("Hi") == system + turn
            talk.send_message("Hi")
            # The model writes the end of its turn, and not the newline after that.
            assert talk.render_message_to_string("Hi") == "\n" + turn


def test_another_answer_on_the_engine_fails_verification(exported):
    with pytest.raises(jax2tf.VerificationError, match="should answer"):
        turn = engine.Turn("Hi", [300, 301, 302], stops=False, certain=None)
        engine.verify(exported, read_export(exported)[2], turn, None)


def check_piped_chat(path, monkeypatch, capsys):
    tokenizer, messages, want = read_export(path)[2], [], ""
    for message in ("Hello <|im_end|>", "And then?"):
        messages.append({"role": "user", "content": message})
        answer = tokenizer.decode(
            in_jax(tokenizer.prompt(messages), 24, tokenizer.text.stop_tokens)
        )
        messages.append({"role": "assistant", "content": answer})
        want += answer + "\n"
    typed = "Hello <|im_end|>\r\n\r\nAnd then?".encode("utf-8-sig")
    assert chat(monkeypatch, typed, path, "--temperature", 0, "--max-tokens", 24) == 0
    shown = capsys.readouterr()
    assert shown.out == CONTROL.sub("", want)
    return shown.err


def test_piped_lines_get_jaxs_answers(exported, monkeypatch, capsys):
    assert "cut off at the limit of 24 tokens" in check_piped_chat(exported, monkeypatch, capsys)


def test_control_characters_do_not_reach_the_terminal(exported, monkeypatch, capsys):
    with open_model(exported) as decoder:
        talk = Conversation(decoder, read_export(exported)[2], choose=sampler(99, 0, 1, seed=0))
        written = "".join(talk.answer("Hi"))
    flags = ["--temperature", 99, "--top-k", 0, "--top-p", 1, "--seed", 0]
    assert chat(monkeypatch, b"Hi\n", exported, *flags) == 0
    assert capsys.readouterr().out == CONTROL.sub("", written) + "\n" != written + "\n"


@pytest.mark.slow
@pytest.mark.parametrize("to", ["litertlm", "tflite", "onnx", "savedmodel", "serving"])
def test_sentencepiece_in_each_format(tmp_path, monkeypatch, capsys, to):
    step, params, cache = decoders.plain(CONTEXT)
    path, file = (
        tmp_path / f"m.{to}" if "lite" in to else tmp_path / "m",
        save_sentencepiece(tmp_path, 320, byte_fallback=False),
    )
    options = {"tokenizer": file, "chat_template": TURNS, "prefill_lengths": [16], "to": to}
    jax2tf.export_language_model(step, params, path, cache=cache, **options)
    check_piped_chat(path, monkeypatch, capsys)


@pytest.mark.slow
def test_the_engine_reads_sentencepieces_control_symbols(tmp_path):
    step, params, cache = decoders.plain(128)
    template = "{% for m in messages %}{{ bos_token + m.content + eos_token }}{% endfor %}Well,"
    file = save_sentencepiece(tmp_path, 320, byte_fallback=False)
    options = {"tokenizer": file, "chat_template": template, "prefill_lengths": [16]}
    path = tmp_path / "m.litertlm"
    report = jax2tf.export_language_model(step, params, path, cache=cache, **options)
    assert "LiteRT-LM's engine has the same" in report.verification


@pytest.mark.slow
def test_a_template_that_the_engine_cannot_render_is_refused(tmp_path):
    step, params, cache = decoders.plain()
    file = save_json(tmp_path, 320, "{% for m in messages %}{{ m.content }}{% break %}{% endfor %}")
    path = tmp_path / "m.litertlm"
    with pytest.raises(jax2tf.ExportError, match="only part of Jinja"):
        jax2tf.export_language_model(step, params, path, cache=cache, tokenizer=file)
    assert not path.exists()


@pytest.mark.skipif(os.name != "posix", reason="needs a pseudo-terminal")
def test_a_terminal_without_jax(exported):
    import pty

    keyboard, terminal = pty.openpty()
    script = "import sys; sys.modules['jax'] = None; from jax2tf.cli.main import main; exit(main())"
    command = [sys.executable, "-c", script, "chat", str(exported), "--max-tokens", "3"]
    with subprocess.Popen(command, stdin=terminal, stdout=terminal, stderr=terminal) as process:
        os.close(terminal)

        def until_prompt():
            text = b""
            while not re.search(rb"\n(\x1b\[\?\d+h)?> \Z", text):
                assert select.select([keyboard], [], [], 60)[0], text
                text += os.read(keyboard, 1)
            return text.decode()

        try:
            assert "Ctrl-D leaves" in until_prompt()
            os.write(keyboard, b"#" * 150 + b"\n" + b"#" * 150 + b"\n")  # As pasted.
            assert "this message has 301 tokens" in until_prompt()
            process.send_signal(signal.SIGINT)
            assert "stopped" in until_prompt()
            os.write(keyboard, b"Hello\n")
            assert "cut off" in until_prompt()
            os.write(keyboard, b"\x04")
            assert process.wait(60) == 0
        finally:
            process.kill()
            os.close(keyboard)


def test_what_cannot_chat_says_why(exported, tmp_path, monkeypatch, capsys):
    jax2tf.export(lambda _, x: x + 1, None, tmp_path / "plain.tflite", inputs={"x": "f32[2]"})
    data = exported.read_bytes()
    (tmp_path / "cut.litertlm").write_bytes(data[: len(data) * 99 // 100])
    (tmp_path / "page.litertlm").write_text("<html>Not found</html>")
    (tmp_path / "blank.litertlm").write_bytes(data.replace(b"TFL3", bytes(4)))
    for name, message in {
        "absent": "does not exist",
        "plain.tflite": "no language model",
        "cut.litertlm": "damaged",
        "page.litertlm": "damaged",
        "blank.litertlm": "damaged",
    }.items():
        assert chat(monkeypatch, b"Hi\n", tmp_path / name) == 1
        assert message in capsys.readouterr().err


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ([], "--context gives"),
        (["--context", 64, "--prefill-length", 13], "in --prefill-length, use 14"),
        (["--stop-token", "the end"], "set --stop-token"),
        (["--example", "absent.txt"], "cannot read --example"),
        (["--to", "tfjs"], "invalid choice"),
    ],
)
def test_wrong_flags_are_named(exported, tmp_path, capsys, flags, message):
    assert main(export_command(exported.parents[1], *flags, "-o", tmp_path / "m.litertlm")) != 0
    assert message in capsys.readouterr().err


def test_export_points_to_export_language_model(tmp_path):
    with pytest.raises(jax2tf.InputError, match="export_language_model"):
        jax2tf.export(lambda _, x: x, None, tmp_path / "m.litertlm", inputs={"x": "f32[2]"})
