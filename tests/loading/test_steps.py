"""Which step of a training run is read."""

import json
import shutil

import jax
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

from jax2tf import InputError
from jax2tf.loading.checkpoints import read_checkpoint

pytestmark = pytest.mark.any_jax

W = np.eye(2, dtype=np.float32)


@pytest.fixture(scope="module")
def saved(tmp_path_factory):
    with ocp.CheckpointManager(folder := tmp_path_factory.mktemp("run")) as manager:
        for step in (2, 9, 10):
            manager.save(step, args=ocp.args.StandardSave({"w": W * step}))
    return folder


@pytest.fixture
def run(saved, tmp_path):
    return shutil.copytree(saved, tmp_path / "run[lr=0.1]*")


def step_read(path, note=print):
    return read_checkpoint(path, note)["w"][0, 0]


@pytest.mark.parametrize("prefix", ["", "gpt2_", "llama3.1_8b_", "7b-", "my.model_", "é 1_"])
def test_a_prefix_may_hold_anything(run, prefix):
    for step in list(run.iterdir()):
        step.rename(run / f"{prefix}{step.name}")
    (run / "events.out.tfevents.1700000000.host-1").touch()
    (run / "logs_2024").mkdir()
    assert step_read(run) == 10


def test_flax_files_with_a_digit_in_their_prefix(tmp_path):
    for step in (9, 10):
        (tmp_path / f"resnet50_{step}").write_bytes(serialization.to_bytes({"w": W * step}))
    assert step_read(tmp_path) == 10


def unmarked(step):
    (step / "commit_success.txt").unlink()


def uncommitted(step):
    for mark in step.parent.glob("*/commit_success.txt"):
        mark.unlink()
    record = json.loads((step / "_CHECKPOINT_METADATA").read_text())
    (step / "_CHECKPOINT_METADATA").write_text(
        json.dumps(record | {"commit_timestamp_nsecs": None})
    )


def just_begun(step):
    shutil.rmtree(step)
    step.mkdir()


def not_renamed(step):
    step.rename(f"{step}.orbax-checkpoint-tmp-1700000000")


@pytest.mark.parametrize("spoil", [unmarked, uncommitted, just_begun, not_renamed])
def test_an_unfinished_step_is_passed_over(run, spoil):
    spoil(run / "10")
    notes = []
    assert step_read(run, notes.append) == 9
    assert "still being written: 10" in notes[1]


def test_a_run_without_commit_marks_is_whole(run):
    for mark in list(run.rglob("commit_success.txt")):
        mark.unlink()
    assert step_read(run) == 10


def test_an_unfinished_step_is_not_read_on_request(run):
    uncommitted(run / "10")
    with pytest.raises(InputError, match="still being written"):
        step_read(run / "10")
    for step in ("2", "9"):
        shutil.rmtree(run / step)
    with pytest.raises(InputError, match="no finished step"):
        step_read(run)


def test_single_arrays_beside_other_items(tmp_path):
    items = ocp.args.Composite(
        params=ocp.args.StandardSave({"w": W}),
        mean=ocp.args.ArraySave(jax.numpy.asarray(-W)),
        count=ocp.args.ArraySave(3),
        key=ocp.args.JaxRandomKeySave(jax.random.key(0)),
        config=ocp.args.JsonSave({"width": 2}),
    )
    for name, args in (("many", items), ("one", ocp.args.ArraySave(W))):
        with ocp.CheckpointManager(tmp_path / name) as manager:
            manager.save(1, args=args)
    wanted = {"params": {"w": W}, "mean": -W, "count": 3}
    np.testing.assert_equal(read_checkpoint(tmp_path / "many", print), wanted)
    np.testing.assert_array_equal(read_checkpoint(tmp_path / "one", print), W)
