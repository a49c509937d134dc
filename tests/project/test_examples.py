"""The MNIST examples, with short training. test_packaging.py runs the quick start."""

import contextlib
import functools
import importlib
import json
import re
import shutil
import subprocess
import threading
from http.server import BaseHTTPRequestHandler, HTTPServer

import numpy as np
import pytest
import tensorflow as tf
from places import ROOT
from runtimes import CHROMIUM

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]

STEPS = 200


@pytest.fixture(scope="module")
def example():
    """Imports an example. Each model is trained once for all of them."""
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(ROOT / "examples" / "mnist")
        models = importlib.import_module("mnist_models")
        patch.setattr(models, "train", functools.cache(models.train))
        yield importlib.import_module


@contextlib.contextmanager
def running(server):
    threading.Thread(target=server.serve_forever, daemon=True).start()
    with server:
        try:
            yield f"http://127.0.0.1:{server.server_port}"
        finally:
            server.shutdown()


def last_percentage(capsys):
    return float(re.findall(r"([\d.]+)%", capsys.readouterr().out)[-1])


@pytest.mark.parametrize(
    ("model", "sizes", "signatures"),
    [
        ("jax", [8], {"serving_default": 8}),
        ("flax", [1, 16], {"serving_default": 1, "batch_16": 16}),
    ],
)
@pytest.mark.slow
def test_a_version_with_fixed_batch_sizes(example, tmp_path, model, sizes, signatures):
    options = ["--model", model, "--steps", STEPS, "--version", 7, "--batch-size", *sizes]
    example("save").main([*map(str, options), "-o", str(tmp_path)])
    loaded, (images, labels) = (
        tf.saved_model.load(tmp_path / "7"),
        example("mnist_models").load()[1],
    )
    assert set(loaded.signatures) == set(signatures)
    for name, size in signatures.items():
        function = loaded.signatures[name]
        assert function.structured_outputs["logits"].shape == (size, 10)
        logits = [function(image=batch)["logits"] for batch in np.split(images[:160], 160 // size)]
        assert np.mean(np.concatenate(logits).argmax(-1) == labels[:160]) > 0.85


def test_a_request_to_a_version_with_a_dynamic_batch(example, tmp_path, capsys):
    example("save").main(["--steps", str(STEPS), "-o", str(tmp_path)])
    loaded = tf.saved_model.load(tmp_path / "1")

    class RestHandler(BaseHTTPRequestHandler):
        """TF Serving's REST format, around the real export."""

        def do_POST(self):
            assert self.path == "/v1/models/model:predict"
            inputs = json.loads(self.rfile.read(int(self.headers["Content-Length"])))["inputs"]
            tensors = {name: tf.constant(x) for name, x in inputs.items()}
            (output,) = loaded.signatures["serving_default"](**tensors).values()
            self.send_response(200)
            self.end_headers()
            self.wfile.write(json.dumps({"outputs": output.numpy().tolist()}).encode())

    with running(HTTPServer(("127.0.0.1", 0), RestHandler)) as url:
        example("request").main(["--url", f"{url}/v1/models/model", "--count", "50"])
    assert last_percentage(capsys) > 85


@pytest.mark.slow
@pytest.mark.parametrize("options", [[], ["--model", "jax", "--fine-tune"]])
def test_keras_reuse(example, tmp_path, capsys, options):
    quick = ["--steps", str(STEPS), "--epochs", "1"]
    example("keras_reuse").main([*quick, *options, "-o", str(tmp_path)])
    assert last_percentage(capsys) > 85


@pytest.fixture(scope="module")
def digit_site(example, tmp_path_factory):
    example("draw").build(site := tmp_path_factory.mktemp("draw"), STEPS)
    return site


@pytest.mark.needs("browser")
def test_the_page_reads_digits_drawn_in_chromium(example, digit_site, tmp_path):
    with running(example("draw").server(digit_site, 0)) as url:
        command = ["node", ROOT / "tests/project/draw_digits.cjs", CHROMIUM, url]
        done = subprocess.run([*command, tmp_path / "page.png"], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    seen = json.loads(done.stdout)
    assert seen["status"].startswith("Running") and not seen["errors"] and not seen["offScreen"]
    after_a_gpu_crash = dict.fromkeys(["320x568", "568x320"], "7")
    assert seen["guesses"] == {"cleared": "?"} | {x: x for x in "0347"} | after_a_gpu_crash
    assert all(request.startswith((url, "data:")) for request in seen["requests"])
    assert len(seen["faults"]) == 3
    assert all("Reload" in status and guess == "?" for status, guess in seen["faults"].values())
    assert ["reload" in status for status in seen["stalled"]] == [False, True]


@pytest.mark.needs("browser")
def test_the_page_replaces_only_its_own_files(example, digit_site, tmp_path, monkeypatch):
    draw = example("draw")
    monkeypatch.setattr(draw, "train", None)
    draw.check_replaceable(edited := shutil.copytree(digit_site, tmp_path / "edited"))
    for site in (edited, tmp_path):
        (site / "index.html").write_text("mine")
        for output in (site, site / "index.html"):
            with pytest.raises(SystemExit, match="another folder with -o"):
                draw.main(["-o", str(output)])
        assert (site / "index.html").read_text() == "mine"


def test_a_port_in_use_is_found_before_training(example, tmp_path, monkeypatch):
    draw = example("draw")
    monkeypatch.setattr(draw, "train", None)
    with draw.server(tmp_path, 0) as taken, pytest.raises(SystemExit, match="Leave out --port"):
        draw.main(["--port", str(taken.server_port), "-o", str(tmp_path)])
