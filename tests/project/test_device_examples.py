"""The examples that generate, listen and stream, on their real weights."""

import itertools
import os
import re
import runpy
import subprocess
import sys

import pytest
from places import ROOT

from jax2tf.language import generation

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process, pytest.mark.needs("tflite")]


def printed(script, *arguments):
    """Runs a large example in its own process, which frees all its memory."""
    command = [sys.executable, ROOT / "examples" / script, *map(str, arguments)]
    # Unlike the suite's small programs, these models run for long enough to repay optimising.
    environment = os.environ | {"JAX_DISABLE_MOST_OPTIMIZATIONS": "0"}
    done = subprocess.run(command, capture_output=True, text=True, env=environment)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.mark.slow
@pytest.mark.parametrize("name", ["model.tflite", "saved"])
def test_smollm2_gives_jaxs_tokens(name, tmp_path):
    text = printed("smollm2/generate.py", "--context", 256, "-o", tmp_path / name)
    assert "greedy tokens are JAX's, after each prefill and up to position 255" in text
    _, _, tokenizer = generation.read_export(tmp_path / name)
    question = tokenizer.prompt([{"role": "user", "content": "What is the capital of France?"}])
    with generation.open_model(tmp_path / name, isolated=True) as decoder:
        assert "Paris" in tokenizer.decode(itertools.islice(decoder.generate(question), 12))


@pytest.mark.slow
def test_whisper_hears_the_sentence(tmp_path):
    text = printed("whisper/transcribe.py", "-o", tmp_path / "model.tflite")
    assert "is nice today and the sun is shining" in text.replace(",", "")


def test_a_signal_in_chunks_gives_what_it_gives_at_once(tmp_path, capsys):
    main = runpy.run_path(ROOT / "examples/streaming.py")["main"]
    main(["--steps", "100", "-o", str(tmp_path / "model.tflite")])
    text = capsys.readouterr().out
    before, after, difference = map(float, re.findall(r"\d\.\d+(?:e-\d+)?", text)[-3:])
    assert after < 0.6 * before and difference < 1e-5


def test_a_text_model_takes_raw_strings(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/text_serving.py")["main"](["-o", str(tmp_path)])
    text = capsys.readouterr().out
    assert "next line: debugger" in text and "uppercase?: string-methods" in text
