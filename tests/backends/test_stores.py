"""Exports and checkpoints at addresses: in fsspec's memory store, and in S3 as moto serves it.

The S3 half needs the `test-s3` extra.
"""

import json
import subprocess
import sys
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor

import fsspec
import numpy as np
import orbax.checkpoint as ocp
import pytest
from safetensors.numpy import save

import jax2tf
from jax2tf.backends import selection
from jax2tf.backends.common import remote
from jax2tf.loading.checkpoints import read_checkpoint

pytestmark = pytest.mark.any_jax

W = np.eye(2, dtype=np.float32)


@pytest.fixture(scope="module")
def moto():
    """The options of a client that can reach nothing but a server on the loopback address."""
    pytest.importorskip("s3fs")
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    yield {
        "endpoint_url": "http://{}:{}".format(*server.get_host_and_port()),
        "key": "dummy",
        "secret": "dummy",
        "client_kwargs": {"region_name": "eu-west-1"},
        "config_kwargs": {"proxies": {}},
    }
    server.stop()


@pytest.fixture(params=["memory", "s3"])
def bucket(request, monkeypatch):
    """An empty bucket's address, and another job's client, which caches nothing."""
    if request.param == "s3":
        monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        monkeypatch.setitem(fsspec.config.conf, "s3", request.getfixturevalue("moto"))
    other = fsspec.filesystem(request.param, use_listings_cache=False, skip_instance_cache=True)
    other.mkdir(address := f"{request.param}://{uuid.uuid4().hex}")
    return address, other


def export(path, **options):
    return jax2tf.export(lambda w, x: x @ w, W, path, inputs={"x": "f32[b,2]"}, **options)


def contents(store, address):
    start = len(store._strip_protocol(address)) + 1
    return {name[start:]: store.cat_file(name) for name in store.find(address)}


def staged_model(folder, text):
    """Enough of a TF.js model to be taken for ours."""
    folder.mkdir()
    manifest = [{"paths": ["group1-shard1.bin"]}]
    model = {"convertedBy": "jax2tf", "weightsManifest": manifest, "text": text}
    (folder / "model.json").write_text(json.dumps(model))
    (folder / "group1-shard1.bin").write_text(text)
    return folder


def put(staged, address, to, overwrite=False):
    return selection.checked_destination(address, to, overwrite).put(staged)


@pytest.mark.parametrize("name", ["run[1]", "run*", "ru??", "run#1 %20é"])
def test_no_character_is_a_pattern(bucket, tmp_path, name):
    address, other = bucket
    other.pipe_file(f"{address}/run1/web/model.json", b"theirs")
    for text in "ab":
        put(staged_model(tmp_path / text, text), f"{address}/{name}/web", "tfjs", overwrite=True)
    held = contents(other, address)
    assert held.pop(f"{name}/web/group1-shard1.bin") == b"b" and held.pop(f"{name}/web/model.json")
    assert held == {"run1/web/model.json": b"theirs"}

    other.pipe_file(f"{address}/run1/w.safetensors", save({"w": -W}))
    other.pipe_file(f"{address}/{name}/w.safetensors", save({"w": W}))
    for path in (name, f"{name}/w.safetensors"):
        np.testing.assert_array_equal(read_checkpoint(f"{address}/{path}", print)["w"], W)


def test_a_file_and_its_page_go_to_their_addresses(bucket, tmp_path, monkeypatch):
    address, other = bucket
    monkeypatch.chdir(tmp_path)
    page = f"{address}/r[1].html"
    export(f"{address}/m[1].tflite", html_report=page)
    with pytest.raises(jax2tf.InputError, match="holds a report"):
        export(f"{address}/other.tflite", html_report=page)
    with pytest.raises(jax2tf.InputError, match="would lie in the export"):
        export(f"{address}/web", to="tfjs", html_report=f"{address}/web/r.html")
    export(f"{address}/m[1].tflite", html_report=page, overwrite=True)
    assert set(contents(other, address)) == {"m[1].tflite", "r[1].html"}
    assert b"m[1].tflite" in other.cat_file(page) and not list(tmp_path.iterdir())


def test_another_jobs_files_are_seen_at_once(bucket):
    address, other = bucket
    first = export(f"{address}/model", to="serving").path
    first.fs.ls(first.parent.path), first.fs.ls(address), first.fs.find(first.path)
    other.pipe_file(f"{address}/model/2/saved_model.pb", b"theirs")
    other.pipe_file(f"{address}/m.tflite", b"theirs")
    other.pipe_file(f"{address}/model/1/assets/labels.txt", b"theirs")
    with pytest.raises(jax2tf.InputError, match=r"labels\.txt"):
        export(first, overwrite=True)
    with pytest.raises(jax2tf.InputError, match="left alone"):
        export(f"{address}/m.tflite", overwrite=True)
    assert export(f"{address}/model", to="serving").path.name == "3"
    assert list(contents(other, address).values()).count(b"theirs") == 3


@pytest.mark.parametrize("to", ["tfjs", "serving"])
def test_exports_at_one_moment_replace_nothing(bucket, tmp_path, to):
    (address, other), barrier = bucket, threading.Barrier(3)

    def publish(text):
        staged = staged_model(tmp_path / text, text)
        barrier.wait()
        try:
            return put(staged, f"{address}/model", to)
        except jax2tf.InputError:
            return None

    with ThreadPoolExecutor(3) as pool:
        placed = {text: path for text, path in zip("abc", pool.map(publish, "abc")) if path}
    assert len(placed) == (3 if to == "serving" else 1)
    assert len(other.find(address)) == 2 * len(placed)
    for text, path in placed.items():
        assert other.cat_file(f"{path}/group1-shard1.bin") == text.encode()


@pytest.mark.parametrize("to", ["tfjs", "serving"])
def test_an_export_that_is_being_copied_is_left_alone(bucket, tmp_path, monkeypatch, to):
    address, other = bucket
    store = remote.location(address).fs
    copy = store.cp_file
    monkeypatch.setattr("jax2tf.backends.common.upload._LONGEST_PAUSE", 0)

    def overtaken(source, target):
        monkeypatch.setattr(store, "cp_file", copy)
        staged = staged_model(tmp_path / "b", "b")
        if to == "serving":
            assert put(staged, f"{address}/model", to).name == "2"
        else:
            with pytest.raises(jax2tf.InputError, match="another export is writing"):
                put(staged, f"{address}/model", to)
        copy(source, target)

    monkeypatch.setattr(store, "cp_file", overtaken)
    path = put(staged_model(tmp_path / "a", "a"), f"{address}/model", to)
    assert (tmp_path / "b").exists() and other.cat_file(f"{path}/group1-shard1.bin") == b"a"


def test_a_file_that_appears_during_the_upload_is_kept(bucket, monkeypatch):
    address, other = bucket
    store = remote.location(address).fs
    put_file = store.put_file

    def overtaken(source, target, **options):
        other.pipe_file(target, b"theirs")
        put_file(source, target, **options)

    monkeypatch.setattr(store, "put_file", overtaken)
    with pytest.raises(jax2tf.InputError, match="left alone"):
        export(f"{address}/m.tflite")
    assert contents(other, address) == {"m.tflite": b"theirs"}


@pytest.mark.parametrize("to", ["tfjs", "serving"])
def test_a_half_copied_export_goes_with_the_next(bucket, tmp_path, monkeypatch, to):
    address, other = bucket
    store, copied = remote.location(address).fs, []
    copy = store.cp_file

    def failing(source, target):
        if copied:
            raise ConnectionError
        copied.append(copy(source, target))

    with monkeypatch.context() as patch, pytest.raises(jax2tf.ExportError, match="cannot finish"):
        patch.setattr(store, "cp_file", failing)
        put(staged_model(tmp_path / "a", "a"), f"{address}/model", to)
    path = put(staged_model(tmp_path / "b", "b"), f"{address}/model", to)
    assert sorted(other.find(address)) == other.find(str(path))


KILLED = """
import json, os, pathlib, sys, fsspec
from jax2tf.backends import selection
from jax2tf.backends.common import remote
fsspec.config.conf["s3"] = json.loads(sys.argv[1])
goal = remote.location(sys.argv[2])
goal.fs.cp_file = lambda *_: os.kill(os.getpid(), 9)
selection.checked_destination(goal, "tfjs", False).put(pathlib.Path(sys.argv[3]))
"""


@pytest.mark.parametrize("bucket", ["s3"], indirect=True)
def test_a_killed_upload_goes_with_the_next(bucket, moto, tmp_path):
    address, other = bucket
    arguments = json.dumps(moto), f"{address}/web", staged_model(tmp_path / "a", "a")
    assert subprocess.run([sys.executable, "-c", KILLED, *arguments]).returncode == -9
    assert len(other.find(address)) == 3
    put(staged_model(tmp_path / "b", "b"), f"{address}/web", "tfjs")
    assert set(contents(other, address)) == {"web/model.json", "web/group1-shard1.bin"}


def test_only_the_chosen_step_is_downloaded(bucket, tmp_path, monkeypatch):
    address, other = bucket
    with ocp.CheckpointManager(tmp_path) as manager:
        for step in (1, 2, 3):
            manager.save(step, args=ocp.args.StandardSave({"w": W * step}))
    (tmp_path / "3" / "commit_success.txt").unlink()
    for file in filter(lambda x: x.is_file(), tmp_path.rglob("*")):
        other.pipe_file(f"{address}/run[1]/{file.relative_to(tmp_path)}", file.read_bytes())
    store, fetched, notes = remote.location(address).fs, [], []
    get_file = store.get_file
    monkeypatch.setattr(store, "get_file", lambda a, b: (fetched.append(a), get_file(a, b)))
    np.testing.assert_array_equal(read_checkpoint(f"{address}/run[1]", notes.append)["w"], 2 * W)
    assert fetched and all("run[1]/2/" in name for name in fetched)
    assert f"{address}/run[1]/2" in notes[0]


def test_an_index_brings_its_shards(bucket):
    address, other = bucket
    index = f"{address}/model.safetensors.index.json"
    other.pipe_file(index, json.dumps({"weight_map": {"a": "1.st", "b": "more/2.st"}}).encode())
    other.pipe_file(f"{address}/1.st", save({"a": W}))
    with pytest.raises(jax2tf.InputError, match=f"{index} lists 2.st, which is missing"):
        read_checkpoint(index, print)
    other.pipe_file(f"{address}/more/2.st", save({"b": -W}))
    for path in (index, address):
        np.testing.assert_equal(read_checkpoint(path, print), {"a": W, "b": -W})


def test_a_file_address_is_a_local_path(tmp_path):
    assert export(f"file://{tmp_path}/m.tflite").path == tmp_path / "m.tflite"
