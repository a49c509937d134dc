"""Named files that a format stores with an export, and finding the format of a path."""

import functools
import io
import subprocess
import sys

import numpy as np
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends import selection
from jax2tf.backends.common.interface import Settings
from jax2tf.backends.onnx import writer as onnx_writer
from jax2tf.backends.tflite import writer as tflite_writer
from jax2tf.exporting import api

pytestmark = [pytest.mark.any_jax, *map(pytest.mark.needs, ["tflite", "onnx"])]

np.savez(ARCHIVE := io.BytesIO(), x=np.arange(3))
FILES = {"words.txt": "å\nb\n".encode(), "arrays.npz": ARCHIVE.getvalue(), "empty": b""}
slow = functools.partial(pytest.param, marks=pytest.mark.slow)
PATHS = [("m.tflite", "tflite"), slow("m.onnx", "onnx"), slow("o", "onnx")]
PATHS += [slow("s", "savedmodel"), slow("j", "tfjs")]


def export(monkeypatch, path, files, **options):
    monkeypatch.setattr(api, "Settings", functools.partial(Settings, attachments=files))
    weights, inputs = normal(16, 16), {"x": "f32[1,16]"}
    return jax2tf.export(lambda w, x: x @ w, weights, path, inputs=inputs, **options)


def read(path):
    form, place = selection.find_export(path)
    return form.name, form.attachments(place)


@pytest.mark.parametrize(("name", "to"), PATHS)
def test_they_come_and_go_with_the_export(tmp_path, monkeypatch, name, to):
    export(monkeypatch, path := tmp_path / name, FILES, to=to)
    assert read(path) == (to, FILES)
    export(monkeypatch, path, {}, to=to, overwrite=True)
    assert read(path) == (to, {})
    assert not [file for file in tmp_path.rglob("*") if file.name in FILES]


@pytest.mark.slow
def test_models_beyond_2_gb_have_them(tmp_path, monkeypatch):
    monkeypatch.setattr(tflite_writer, "_LARGEST_INSIDE", 100)
    monkeypatch.setattr(onnx_writer, "LARGEST_EMBEDDED", 100)
    for name in ("m.tflite", "m.onnx"):
        export(monkeypatch, tmp_path / name, FILES)
        assert read(tmp_path / name)[1] == FILES


def test_reading_needs_no_framework_and_notices_a_cut(tmp_path, monkeypatch):
    paths = [tmp_path / "m.tflite", tmp_path / "m.onnx"]
    for path in paths:
        export(monkeypatch, path, FILES)
    script = """if True:
        import sys
        from jax2tf.backends.selection import find_export
        assert all(form.attachments(path) for form, path in map(find_export, sys.argv[1:]))
        assert not {"jax", "tensorflow", "onnx", "ai_edge_litert"} & set(sys.modules)"""
    subprocess.run([sys.executable, "-c", script, *paths], check=True)
    for path in paths:
        path.write_bytes(path.read_bytes()[:-100])
        with pytest.raises(jax2tf.InputError, match="cut short"):
            read(path)


def test_finding_the_format(tmp_path):
    for name in ("v/2/saved_model.pb", "v/10/saved_model.pb", "j/model.json", "notes.txt"):
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).touch()
    found = [selection.find_export(tmp_path / name) for name in ("v", "v/2", "j/model.json")]
    assert [(form.name, path.name) for form, path in found] == [
        ("serving", "10"),
        ("savedmodel", "2"),
        ("tfjs", "j"),
    ]
    for name, message in {"notes.txt": "is no model", "gone": "does not exist"}.items():
        with pytest.raises(jax2tf.InputError, match=message):
            selection.find_export(tmp_path / name)
