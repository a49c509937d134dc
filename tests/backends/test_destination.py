"""What is at an export's destination is whole, whatever happens, and never the user's own files."""

import os
import re
import shutil
import signal
import socket
import subprocess
import sys
import time
import zipfile

import numpy as np
import pytest
import tensorflow as tf
from helpers import normal

import jax2tf
from jax2tf.backends.common import atomic, remote, scratch
from jax2tf.backends.savedmodel import origin

pytestmark = pytest.mark.any_jax


def export(path, weights=None, **options):
    weights = np.ones(2, np.float32) if weights is None else weights
    return jax2tf.export(lambda w, x: w * x, weights, path, inputs={"x": "f32[]"}, **options)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_export_is_replaced_only_on_request(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(atomic, "_swap", lambda a, b: False)
    path = tmp_path / "new" / "model"
    export(path)
    with pytest.raises(jax2tf.InputError, match="overwrite=True"):
        export(path)
    export(path, np.float32([3, 4]), overwrite=True)
    np.testing.assert_array_equal(tf.saved_model.load(path)(2.0), [6, 8])
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(
    "files", [["model"], ["model/thesis.tex"], ["model/saved_model.pb", "model/notes.txt"]]
)
def test_anything_else_is_never_replaced(tmp_path, files):
    for name in files:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_text("mine")
    before = snapshot(tmp_path)
    with pytest.raises(jax2tf.InputError, match="other than an export"):
        export(tmp_path / "model", overwrite=True)
    assert snapshot(tmp_path) == before


def test_an_address_is_not_taken_for_a_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(jax2tf.InputError, match="then upload"):
        export("store://bucket/model")
    assert not list(tmp_path.iterdir())


def test_odd_characters_in_the_path(tmp_path):
    assert export(tmp_path / "modèle 100% {a}?").verified
    with pytest.raises(jax2tf.InputError, match="brackets"):
        export(tmp_path / "run[lr=0.1]" / "model")


def test_a_link_is_followed_and_kept(tmp_path):
    (tmp_path / "real").mkdir()
    (tmp_path / "link").symlink_to("real")
    export(tmp_path / "link")
    assert (tmp_path / "link").is_symlink() and (tmp_path / "real" / "saved_model.pb").exists()


def test_a_failed_write_leaves_the_previous_export(tmp_path):
    resource = pytest.importorskip("resource")
    export(tmp_path / "model")
    before, limits = snapshot(tmp_path), resource.getrlimit(resource.RLIMIT_FSIZE)
    # Writes then fail partway through a file, as on a full disk.
    resource.setrlimit(resource.RLIMIT_FSIZE, (2**23, limits[1]))
    try:
        with pytest.raises(jax2tf.ExportError, match=r"cannot write.*too large"):
            export(tmp_path / "model", normal(2**22), overwrite=True)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert snapshot(tmp_path) == before


KILLED = """
import os, signal, jax2tf

def progress(step):
    if step.startswith("Verifying"):
        os.kill(os.getpid(), signal.SIGKILL)

options = {"inputs": {"x": "f32[]"}, "overwrite": True, "progress": progress}
jax2tf.export(lambda _, x: -x, None, "model", **options)
"""


@pytest.mark.large_process
def test_a_kill_leaves_the_previous_export(tmp_path):
    export(tmp_path / "model")
    before = snapshot(tmp_path / "model")
    assert (
        subprocess.run([sys.executable, "-c", KILLED], cwd=tmp_path).returncode == -signal.SIGKILL
    )
    assert snapshot(tmp_path / "model") == before
    assert len(list(tmp_path.iterdir())) == 2
    assert export(tmp_path / "model", overwrite=True).verified
    assert os.listdir(tmp_path) == ["model"]


def refused(path, match, **options):
    before = snapshot(path.parent)
    with pytest.raises(jax2tf.InputError, match=match):
        export(path, overwrite=True, **options)
    assert snapshot(path.parent) == before


@pytest.mark.parametrize(
    ("to", "names"),
    [
        (
            "savedmodel",
            "assets/labels.txt assets/x variables/old.bak debug/notes assets.extra/a/b.txt "
            "assets.extra/tf_serving_warmup_requests",
        ),
        ("tfjs", "labels.json group1-shard9.bin groups.bin extra/model.json"),
    ],
)
def test_what_a_user_added_is_never_deleted(tmp_path, to, names):
    export(tmp_path / "made", to=to)
    for number, name in enumerate(names.split()):
        path = shutil.copytree(tmp_path / "made", tmp_path / str(number) / "model")
        (path / name).parent.mkdir(parents=True, exist_ok=True)
        (path / name).write_text("mine")
        refused(path, re.escape(name), to=to)
    (tmp_path / "made" / ".DS_Store").touch()
    export(tmp_path / "made", to=to, overwrite=True)


def test_our_own_assets_and_warm_up_are_replaced(tmp_path):
    (tmp_path / "words.txt").write_text("cat\ndog\n")
    table = tf.lookup.StaticHashTable(
        tf.lookup.TextFileInitializer(str(tmp_path / "words.txt"), tf.string, -2, tf.int64, -1), 0
    )
    preprocess = tf.function(
        lambda word: tf.cast(table.lookup(word), tf.float32),
        input_signature=[tf.TensorSpec([], tf.string)],
    )
    options = {"preprocess": preprocess, "examples": [{"word": "dog"}]}
    version = export(tmp_path / "model", to="serving", **options).path
    assert {"assets/words.txt", origin.WARMUP_FILE} <= set(remote.entries(version))
    export(version, overwrite=True)
    assert not (version / "assets.extra").exists()


def test_other_tools_models_are_never_replaced(tmp_path):
    module = tf.Module()
    module.f = tf.function(lambda x: x + 1, input_signature=[tf.TensorSpec([1])])
    tf.saved_model.save(module, tmp_path / "saved")
    refused(tmp_path / "saved", "other than an export")

    (tmp_path / "web").mkdir()
    for text in ("[1", "[]", '{"weightsManifest": [], "convertedBy": "TensorFlow.js Converter"}'):
        (tmp_path / "web" / "model.json").write_text(text)
        refused(tmp_path / "web", "other than an export", to="tfjs")

    traces = [module.f.get_concrete_function()]
    theirs = tf.lite.TFLiteConverter.from_concrete_functions(traces, module).convert()
    for content in (theirs, theirs[:40]):
        (tmp_path / "m.tflite").write_bytes(content)
        refused(tmp_path / "m.tflite", "other than an export")

    # As the first release wrote its files.
    first = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "saved")).convert()
    (tmp_path / "m.tflite").write_bytes(first)
    export(tmp_path / "m.tflite", overwrite=True)
    with zipfile.ZipFile(tmp_path / "m.tflite", "a") as metadata:
        metadata.writestr("labels.txt", "cat")
    refused(tmp_path / "m.tflite", "other than an export")


@pytest.mark.parametrize(
    ("to", "has_links"), [("savedmodel", True), ("tfjs", True), ("tflite", True), ("tflite", False)]
)
def test_of_two_exports_to_a_new_path_one_is_refused(tmp_path, monkeypatch, to, has_links):
    """The rival arrives at the last moment: after every check."""
    path, add, theirs = tmp_path / "model", atomic.add, {}

    def overtaken(staged, goal):
        monkeypatch.setattr(atomic, "add", add)
        export(path, np.float32([3, 4]), to=to)
        theirs.update(
            {x: text for x, text in snapshot(tmp_path).items() if "jax2tf-" not in str(x)}
        )
        return add(staged, goal)

    def no_link(*_):
        raise PermissionError

    monkeypatch.setattr(atomic, "add", overtaken)
    if not has_links:
        monkeypatch.setattr(os, "link", no_link)
    with pytest.raises(jax2tf.InputError, match="holds an export"):
        export(path, to=to)
    assert theirs and snapshot(tmp_path) == theirs


def test_of_two_exports_to_a_new_page_one_is_refused(tmp_path):
    page = tmp_path / "report.html"

    def rival(step):
        if step.startswith("Verifying") and not page.exists():
            export(tmp_path / "rival.tflite", html_report=page)

    with pytest.raises(jax2tf.InputError, match="exported, but without its page"):
        export(tmp_path / "model.tflite", html_report=page, progress=rival)
    assert "rival.tflite" in page.read_text() and len(list(tmp_path.iterdir())) == 3


def test_only_abandoned_folders_are_swept(tmp_path):
    def left(name, host, days):
        (folder := tmp_path / name).mkdir()
        if host:
            (folder / ".host").write_text(host)
        os.utime(folder, (when := time.time() - days * 24 * 3600, when))
        return folder

    left(".a.jax2tf-00000000", socket.gethostname(), 0)
    left(".a.jax2tf-11111111", "elsewhere", 2)
    left(".a.jax2tf-22222222", None, 2)
    kept = {
        left(".a.jax2tf-33333333", "elsewhere", 0),
        left(".a.jax2tf-44444444", None, 0),
        left(".a.jax2tf-55555555.previous", None, 2),
        left(".a.jax2tf-notes", None, 2),
    }
    with scratch.folder(tmp_path, "running") as running:
        os.utime(running, (0, 0))
        path = export(tmp_path / "model.tflite").path
        assert set(tmp_path.iterdir()) == {*kept, running, path}
