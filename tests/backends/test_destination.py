"""What is at an export's destination is whole, whatever happens, and never the user's own files."""

import signal
import subprocess
import sys

import numpy as np
import pytest
import tensorflow as tf
from helpers import normal

import jax2tf
from jax2tf.backends import destination

pytestmark = pytest.mark.any_jax


def export(path, weights=None, **options):
    weights = np.ones(2, np.float32) if weights is None else weights
    return jax2tf.export(lambda w, x: w * x, weights, path, inputs={"x": "f32[]"}, **options)


def snapshot(folder):
    return {file: file.read_bytes() for file in folder.rglob("*") if file.is_file()}


@pytest.mark.parametrize("can_swap", [True, False])
def test_an_export_is_replaced_only_on_request(tmp_path, monkeypatch, can_swap):
    if not can_swap:
        monkeypatch.setattr(destination, "_swap", lambda a, b: False)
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
    assert export(tmp_path / "model", overwrite=True).verified
