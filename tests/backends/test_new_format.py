"""A format that is only declared and listed gets its keywords, its flags and its sidecar files."""

import dataclasses
import inspect

import pytest

import jax2tf
from jax2tf.backends import FORMATS
from jax2tf.backends.common import atomic, remote
from jax2tf.backends.common.options import option
from jax2tf.backends.tflite import TFLITE
from jax2tf.backends.tflite.backend import Tflite
from jax2tf.backends.tflite.options import TfliteOptions
from jax2tf.cli.main import main

pytestmark = [pytest.mark.any_jax, pytest.mark.needs("tflite")]

# Read now, since `export` takes its signature from the formats that are listed at its first use.
PARAMETERS = inspect.signature(jax2tf.export).parameters


@dataclasses.dataclass(frozen=True, kw_only=True)
class StampedOptions(TfliteOptions):
    stamp_number: int | None = option(None, "Goes into a file of its own.", choices=(1, 2))


class Stamped(Tflite):
    def write(self, entries, samples, path):
        if self.options.stamp_number:
            path.with_name(f"{path.name}.stamp").write_text(str(self.options.stamp_number))
        return super().write(entries, samples, path)


def is_stamped(path):
    return path.with_name(f"{path.name}.stamp").exists()


@pytest.fixture(autouse=True)
def listed(monkeypatch):
    stamped = dataclasses.replace(
        TFLITE,
        name="stamped",
        title="stamped model",
        backend=f"{__name__}:Stamped",
        options=StampedOptions,
        suffix=".stamped",
        sidecars=lambda path: [f"{path.name}.stamp"] * is_stamped(path),
    )
    monkeypatch.setitem(FORMATS, "stamped", stamped)
    # TFLite would take these files for its own.
    monkeypatch.setitem(FORMATS, "tflite", dataclasses.replace(TFLITE, is_export=lambda _: False))


def export(path, **options):
    return jax2tf.export(lambda _, x: 2 * x, None, path, inputs={"x": "f32[2]"}, **options)


def contents(folder):
    return {file.name: file.read_bytes() for file in folder.iterdir()}


@pytest.mark.parametrize("in_a_store", [False, True])
def test_a_sidecar_comes_and_goes_with_its_export(tmp_path, in_a_store):
    folder = remote.location(f"memory://{tmp_path.name}") if in_a_store else tmp_path
    path = str(folder / "m.stamped")
    report = export(path, stamp_number=1)
    assert report.verified and report.size_bytes == sum(map(len, contents(folder).values()))
    assert contents(folder)["m.stamped.stamp"] == b"1"
    export(path, stamp_number=2, overwrite=True)
    assert contents(folder).keys() == {"m.stamped", "m.stamped.stamp"}
    assert contents(folder)["m.stamped.stamp"] == b"2"
    export(path, overwrite=True)
    assert contents(folder).keys() == {"m.stamped"}


def test_a_users_file_is_not_taken_for_a_sidecar(tmp_path):
    (tmp_path / "m.stamped.stamp").write_text("mine")
    with pytest.raises(jax2tf.ExportError, match=r"m\.stamped\.stamp is in the way"):
        export(tmp_path / "m.stamped", stamp_number=1, overwrite=True)
    assert contents(tmp_path) == {"m.stamped.stamp": b"mine"}


def test_a_failure_between_two_files_restores_both(tmp_path, monkeypatch):
    export(tmp_path / "m.stamped", stamp_number=1)
    before, add = contents(tmp_path), atomic.add

    def full_disk(staged, path):
        if path.name == "m.stamped":
            assert not path.exists(), "the old model stood beside the new sidecar"
            raise OSError("no space left")
        return add(staged, path)

    monkeypatch.setattr(atomic, "add", full_disk)
    with pytest.raises(jax2tf.ExportError, match="what was there is unchanged"):
        export(tmp_path / "m.stamped", stamp_number=2, overwrite=True)
    assert contents(tmp_path) == before


def test_the_option_is_a_flag(tmp_path, monkeypatch, capsys):
    (tmp_path / "doubling.py").write_text("def double(x):\n    return 2 * x\n")
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    arguments = ["export", "doubling.py:double", "-i", "x=f32[2]", "-q", "--stamp-number", "2"]
    assert main([*arguments, "-o", "m.stamped"]) == 0
    assert (tmp_path / "m.stamped.stamp").read_text() == "2"
    assert main([*arguments, "-o", "other"]) == 1
    assert "only a stamped model can have" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stamp_number": 3}, "stamp_number is 1, 2 or None, not 3"),
        ({"stamp_numbr": 1}, "did you mean 'stamp_number'"),
        ({"overwite": True}, "did you mean 'overwrite'"),
        ({"trainable": True}, "only a SavedModel can have `trainable`"),
    ],
)
def test_bad_options(tmp_path, options, message):
    with pytest.raises(jax2tf.InputError, match=message):
        export(tmp_path / "m.stamped", **options)


def test_the_options_of_another_format_may_be_given_at_their_defaults(tmp_path):
    names = ("jit_compile", "trainable", "buckets", "pad_values", "save_options", "delegate")
    report = export(tmp_path / "m.stamped", **{name: PARAMETERS[name].default for name in names})
    assert report.verified
