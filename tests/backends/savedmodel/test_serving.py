"""Versions, warm-up and batching warnings, and the clients in serving/."""

import functools
import json
import os
import runpy
import shutil
import socket
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import yaml
from places import ROOT

import jax2tf
from jax2tf.backends import FORMATS
from jax2tf.backends.common.destination import Destination
from jax2tf.backends.savedmodel import batching, serving
from jax2tf.errors import InputError, MissingDependencyError

pytestmark = [pytest.mark.needs("serving"), pytest.mark.any_jax]

SERVING = ROOT / "serving"
rest_client = runpy.run_path(str(SERVING / "rest_client.py"))
grpc_client = runpy.run_path(str(SERVING / "grpc_client.py"))

PARAMS = np.random.default_rng(0).normal(size=(4, 3)).astype(np.float32)
X = np.arange(8).reshape(2, 4) / 8


def model(params, x):
    return {"y": jnp.tanh(x @ params)}


def export(folder, params=PARAMS, spec="float32[b,4]"):
    return jax2tf.export(model, params, folder, inputs={"x": spec}, to="serving")


def assert_is_the_answer(y, params=PARAMS):
    np.testing.assert_allclose(y, model(params, X)["y"], atol=1e-5)


@pytest.fixture(scope="module")
def report(tmp_path_factory):
    return export(tmp_path_factory.mktemp("models") / "model")


@pytest.fixture(scope="module")
def loaded(report):
    return tf.saved_model.load(str(report.path))


def test_each_export_adds_a_version_and_leaves_nothing_else(tmp_path):
    folder = tmp_path / "model"
    first, second = export(folder), export(folder, -PARAMS, "float32[2,4]")
    assert [Path(first.path), Path(second.path)] == sorted(folder.iterdir())
    assert sorted(os.listdir(folder)) == ["1", "2"] and os.listdir(tmp_path) == ["model"]
    for version, params in ((first, PARAMS), (second, -PARAMS)):
        restored = tf.saved_model.load(str(version.path))
        y = restored.signatures["serving_default"](x=tf.constant(X, tf.float32))["y"]
        assert_is_the_answer(y, params)
    assert not any("cannot batch" in warning for warning in first.warnings)
    assert any("cannot batch" in warning for warning in second.warnings)


def test_concurrent_exporters_get_a_version_each(tmp_path):
    folder = tmp_path / "model"
    for name in ("9", "0010", "latest", "²"):
        (folder / name).mkdir(parents=True)
    barrier = threading.Barrier(12)

    def publish(index):
        staged = folder / f".staged-{index}"
        staged.mkdir()
        (staged / "saved_model.pb").write_text(str(index))
        barrier.wait()
        return Destination(folder, FORMATS["serving"]).put(staged)

    with ThreadPoolExecutor(12) as pool:
        versions = list(pool.map(publish, range(12)))
    assert sorted(int(version.name) for version in versions) == list(range(11, 23))
    assert [int((version / "saved_model.pb").read_text()) for version in versions] == [*range(12)]
    with pytest.raises(InputError, match="itself a SavedModel"):
        Destination(versions[0], FORMATS["serving"]).check()


def test_every_warmup_record_parses_and_runs(report, loaded):
    from tensorflow_serving.apis import prediction_log_pb2

    records = list(tf.data.TFRecordDataset(str(report.path / serving.WARMUP_FILE)))
    assert records
    for record in records:
        request = prediction_log_pb2.PredictionLog.FromString(record.numpy()).predict_log.request
        x = tf.make_ndarray(request.inputs["x"])
        y = loaded.signatures[request.model_spec.signature_name](x=tf.constant(x))["y"]
        np.testing.assert_allclose(y, model(PARAMS, x)["y"], atol=1e-5)


def test_warmup_limits_and_missing_extra(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="at most 1000"):
        serving.write_warmup(tmp_path, [("serving_default", {"x": X})] * 1001)
    monkeypatch.setitem(sys.modules, "tensorflow_serving", None)
    with pytest.raises(MissingDependencyError, match="pip install tensorflow-serving-api"):
        jax2tf.export(model, PARAMS, tmp_path, inputs={"x": X}, to="serving")


@pytest.mark.parametrize(
    ("shape", "fn", "expected"),
    [
        ([None, 4], tf.negative, None),
        ([2, 4], tf.negative, "no dynamic leading dimension on input 'myInput', output 'y'"),
        ([None, 4], tf.reduce_sum, "no dynamic leading dimension on output 'y'"),
        ([None, None], tf.negative, "after the first of input 'myInput'"),
    ],
)
def test_batching_warnings(shape, fn, expected):
    function = tf.function(lambda x: {"y": fn(x)}, autograph=False)
    concrete = function.get_concrete_function(tf.TensorSpec(shape, name="myInput"))
    obstacle = batching.shape_obstacle(concrete)
    found = [obstacle] if obstacle else batching.conditions("serving_default", concrete)
    assert [expected in warning for warning in found] == ([True] if expected else [])


slow = functools.partial(pytest.param, marks=pytest.mark.slow)


def warmup_of(version):
    from tensorflow_serving.apis.prediction_log_pb2 import PredictionLog

    for record in tf.data.TFRecordDataset(str(version / serving.WARMUP_FILE)):
        request = PredictionLog.FromString(record.numpy()).predict_log.request
        yield {name: tf.make_ndarray(x) for name, x in request.inputs.items()}


@pytest.mark.parametrize(
    ("fn", "other", "options", "expected"),
    [
        (lambda _, x, y: x @ y.T, "n", {}, "b on input 'x', n on input 'y'"),
        (lambda _, x, y: (x + y).ravel(), "b", {}, "4*b on output"),
        (lambda _, x, y: x - y.mean(0), "b", {}, "depends on the other rows"),
        slow(lambda _, x, y: x - 0.02 * y.sum(0), "b", {}, "depends on the other rows"),
        (lambda _, x, y: (x + y) / x.shape[0], "b", {}, "depends on the other rows"),
        slow(lambda _, x, y: x + y.cumsum(0), "b", {}, "depends on the other rows"),
        slow(lambda _, x, y: x @ y.T, "b", {}, "depends on the other rows"),
        (lambda _, x, y: x + y, "b", {"postprocess": lambda z: z[1:]}, "another leading size"),
    ],
)
def test_the_report_says_what_cannot_be_batched(tmp_path, fn, other, options, expected):
    inputs = {"x": "f32[b,4]", "y": f"f32[{other},4]"}
    report = jax2tf.export(fn, None, tmp_path, inputs=inputs, to="serving", **options)
    (warning,) = (text for text in report.warnings if "cannot batch" in text)
    assert expected in warning
    if "rows" in expected:  # Only the warm-up keeps a server with batching from mixing them.
        assert any(len(feeds["x"]) > 64 for feeds in warmup_of(report.path))


@pytest.mark.parametrize("other", ["b", "n"])
def test_the_batcher_accepts_the_warmup_of_independent_rows(tmp_path, other):
    examples = [{"x": np.ones((rows, 4), "f4"), "y": np.ones(rows, "f4")} for rows in (100, 1)]
    report = jax2tf.export(
        lambda w, x, y: {"scores": jnp.tanh(x @ w), "best": (x @ w).argmax(1), "y": -y},
        PARAMS,
        tmp_path,
        inputs={"x": "f32[b,4]", "y": f"f32[{other}]"},
        examples=examples,
        to="serving",
    )
    said = ["one leading size" in text for text in report.warnings if "batch" in text]
    assert said == [True] * (other == "n")
    sizes = {(len(feeds["x"]), len(feeds["y"])) for feeds in warmup_of(report.path)}
    assert (64, 64) in sizes and all(1 <= x == y <= 64 for x, y in sizes)


@pytest.fixture
def rest_url(loaded):
    """A stand-in that follows TF Serving's REST reference, around the real SavedModel."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            status, reply = 404, {"error": "Servable not found"}
            if self.path in ("/v1/models/model:predict", "/v1/models/model/versions/1:predict"):
                x = tf.constant(body["inputs"]["x"], tf.float32)
                y = loaded.signatures[body["signature_name"]](x=x)["y"]
                status, reply = 200, {"outputs": y.numpy().tolist()}
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(reply).encode())

    with HTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.fixture
def grpc_address(report, loaded):
    """A stand-in on the official service definition, around the real SavedModel."""
    import grpc
    from tensorflow.core.protobuf.saved_model_pb2 import SavedModel
    from tensorflow_serving.apis import (
        get_model_metadata_pb2,
        predict_pb2,
        prediction_service_pb2_grpc,
    )

    saved = SavedModel.FromString((report.path / "saved_model.pb").read_bytes())

    class Service(prediction_service_pb2_grpc.PredictionServiceServicer):
        def GetModelMetadata(self, request, context):
            if request.model_spec.name != "model" or request.model_spec.version.value > 1:
                context.abort(grpc.StatusCode.NOT_FOUND, "Servable not found")
            signatures = saved.meta_graphs[0].signature_def
            response = get_model_metadata_pb2.GetModelMetadataResponse()
            response.metadata[request.metadata_field[0]].Pack(
                get_model_metadata_pb2.SignatureDefMap(signature_def=signatures)
            )
            return response

        def Predict(self, request, context):
            feeds = {name: tf.constant(tf.make_ndarray(x)) for name, x in request.inputs.items()}
            outputs = loaded.signatures[request.model_spec.signature_name](**feeds)
            protos = {name: tf.make_tensor_proto(y) for name, y in outputs.items()}
            return predict_pb2.PredictResponse(outputs=protos)

    server = grpc.server(ThreadPoolExecutor(1))
    prediction_service_pb2_grpc.add_PredictionServiceServicer_to_server(Service(), server)
    port = server.add_insecure_port("127.0.0.1:0")
    server.start()
    yield f"127.0.0.1:{port}"
    server.stop(None)


def test_rest_client(rest_url, capsys):
    assert_is_the_answer(rest_client["predict"](rest_url, {"x": X}, version=1))
    rest_client["main"](["--url", rest_url, json.dumps({"x": X.tolist()})])
    assert_is_the_answer(json.loads(capsys.readouterr().out))
    with pytest.raises(SystemExit, match=r"404.*Servable not found"):
        rest_client["main"](["--url", rest_url, "--version", "2", "{}"])


def test_grpc_client(grpc_address, capsys):
    with grpc_client["connect"](grpc_address) as channel:
        assert_is_the_answer(grpc_client["Client"](channel, version=1).predict({"x": X})["y"])
    grpc_client["main"](["--address", grpc_address, json.dumps({"x": X.tolist()})])
    assert_is_the_answer(json.loads(capsys.readouterr().out)["y"])
    for options, message in [
        (["--version", "2"], "NOT_FOUND"),
        (["--signature", "other"], "serving_default"),
        ([], r"the inputs are \['x'\]"),
    ]:
        with pytest.raises(SystemExit, match=message):
            grpc_client["main"](["--address", grpc_address, *options, "{}"])


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        return listener.getsockname()[1]


@pytest.fixture
def real_server(tmp_path):
    """The real server with the files of serving/config: its model folder, and its two ports."""
    has_binary = shutil.which("tensorflow_model_server")
    if not has_binary and not (
        shutil.which("docker")
        and subprocess.run(["docker", "info"], capture_output=True, timeout=60).returncode == 0
    ):
        pytest.skip("needs tensorflow_model_server on PATH, or a running Docker engine")
    folder, config = tmp_path / "model", shutil.copytree(SERVING / "config", tmp_path / "config")
    export(folder)
    models = config / "models.config"
    models.write_text(models.read_text().replace('"/models/model"', json.dumps(str(folder))))
    ports = free_port(), free_port()
    flags = [
        f"--port={ports[0]}",
        f"--rest_api_port={ports[1]}",
        f"--model_config_file={models}",
        "--enable_batching=true",
        f"--batching_parameters_file={config}/batching.config",
    ]
    command = ["tensorflow_model_server"]
    if not has_binary:
        deployment = yaml.safe_load((SERVING / "kubernetes/cpu/deployment.yaml").read_text())
        image = deployment["spec"]["template"]["spec"]["containers"][0]["image"]
        if subprocess.run(["docker", "pull", image], capture_output=True, timeout=900).returncode:
            pytest.skip(f"Docker could not pull {image}")
        command = ["docker", "run", "--rm", "--init", f"--volume={tmp_path}:{tmp_path}:ro"]
        command += [f"--publish=127.0.0.1:{port}:{port}" for port in ports]
        command += ["--entrypoint=tensorflow_model_server", image]
    with subprocess.Popen(command + flags) as process:
        yield folder, f"127.0.0.1:{ports[0]}", f"http://127.0.0.1:{ports[1]}"
        process.terminate()


def test_the_real_server_answers_and_picks_up_a_new_version(real_server):
    folder, address, url = real_server

    def ask_once_loaded(version):
        for _ in range(240):
            try:
                return rest_client["predict"](url, {"x": X}, version=version)
            except RuntimeError as error:
                reason = str(error)
                time.sleep(0.5)
        pytest.fail(reason)

    assert_is_the_answer(ask_once_loaded(1))
    export(folder, -PARAMS)
    assert_is_the_answer(ask_once_loaded(2), -PARAMS)
    with grpc_client["connect"](address) as channel:
        assert_is_the_answer(grpc_client["Client"](channel).predict({"x": X})["y"], -PARAMS)


def test_a_version_is_on_disk_before_it_has_its_name(tmp_path, monkeypatch):
    folder, synced, fsync = tmp_path / "model", set(), os.fsync

    def watched(descriptor):
        fsync(descriptor)
        if not (folder / "1").exists():
            synced.add(os.fstat(descriptor).st_ino)

    monkeypatch.setattr(os, "fsync", watched)
    version = Path(export(folder).path)
    assert {part.stat().st_ino for part in [version, *version.rglob("*")]} <= synced


@pytest.mark.parametrize("test_cases", [False, slow(True)])
def test_warmup_has_an_examples_shape_and_only_on_request_its_values(tmp_path, test_cases):
    example = np.linspace(0.1, 0.9, 44, dtype=np.float32).reshape(11, 4)
    options = {"inputs": {"x": "f32[b,4]"}, "examples": [{"x": example}], "test_cases": test_cases}
    version = jax2tf.export(model, PARAMS, tmp_path, to="serving", **options).path
    assert any(feeds["x"].shape == example.shape for feeds in warmup_of(version))
    stored = b"".join(file.read_bytes() for file in version.rglob("*") if file.is_file())
    assert any(row.tobytes() in stored for row in example) == test_cases
