"""Labels and descriptions, stored test cases, `verify` and `inspect`."""

import functools
import json
import shutil
import subprocess
import sys
import zipfile

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends.common import remote, stored_cases
from jax2tf.cli.main import main
from jax2tf.exporting.labels import read_about

pytestmark = [pytest.mark.any_jax, *map(pytest.mark.needs, ["tflite", "onnx"])]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

W, X = normal(16, 3, seed=1), normal(2, 16, seed=2)
ABOUT = {
    "labels": {"logits": ["cat", 'a "dog" \\ */', "魚"]},
    "description": "Sorts <b>pets</b>.\nOn two lines.",
    "input_descriptions": {"x": "16 features, from -3 to 3"},
}
PATHS = {"tflite": "m.tflite", "onnx": "m.onnx", "savedmodel": "m", "tfjs": "m", "serving": "m"}
FORMATS = ["tflite", "onnx", "savedmodel", pytest.param("tfjs", marks=pytest.mark.needs("tfjs"))]


def classify(w, x):
    return {"logits": x @ w, "best": jnp.argmax(x @ w, -1)}


def export(path, w=W, fn=classify, **options):
    return jax2tf.export(fn, w, path, **{"inputs": {"x": "float32[b,16]"}} | options)


@pytest.fixture(scope="module")
def exported(tmp_path_factory):
    @functools.cache
    def report(to):
        path, about = tmp_path_factory.mktemp(to) / PATHS[to], ABOUT | {"test_cases": True}
        return export(path, to=to, examples=[{"x": X}], **about)

    return report


@pytest.fixture
def copied(exported, tmp_path):
    def copy(to):
        path = exported(to).path
        shutil.copytree(path.parent, tmp_path, dirs_exist_ok=True)
        return tmp_path / path.name

    return copy


def files(path):
    return [path] if path.is_file() else [x for x in path.rglob("*") if x.is_file()]


@pytest.mark.parametrize("to", [*FORMATS, slow("serving")])
def test_inspect_reads_what_the_export_reported(exported, to):
    report = exported(to)
    found = jax2tf.inspect(report.path.parent if to == "serving" else report.path)
    fields = json.loads(json.dumps(found.to_dict()))
    for name in ("path", "to", "op_counts", "test_cases", *ABOUT):
        assert fields[name] == report.to_dict()[name]
    assert {name: fields[name] for name in ABOUT} == ABOUT
    batch = "b" if to == "onnx" else "?"
    assert found.signatures["serving_default"] == {
        "inputs": {"x": f"float32[{batch},16]"},
        "outputs": {"logits": f"float32[{batch},3]", "best": f"int32[{batch}]"},
    }
    assert found.precisions["weights"]["float32"] >= W.nbytes
    assert found.min_runtime == (report.min_runtime or found.min_runtime or "some")
    assert [x["language"] for x in found.code] == [x["language"] for x in report.code]
    assert "3 labels of logits: cat" in str(found) and "3 labels of logits: cat" in str(report)


@pytest.mark.parametrize("to", [*FORMATS, slow("serving")])
def test_verify_replays_the_example_and_other_sizes(exported, to):
    report = exported(to)
    passed, cases = (
        jax2tf.verify(report.path),
        stored_cases.read(remote.location(report.test_cases)),
    )
    assert passed.calls == len(cases.calls) > 1 and not passed.changed
    assert {(x["name"], x["limit"]) for x in passed.outputs} == {("logits", 1e-3), ("best", 1e-3)}
    assert len({call.inputs["x"].shape for call in cases.calls}) > 1
    np.testing.assert_array_equal(cases.calls[0].inputs["x"], X)
    np.testing.assert_allclose(cases.calls[0].expected["logits"].values, X @ W, atol=1e-5)


@pytest.mark.parametrize("to", ["tflite", "onnx", slow("savedmodel"), slow("tfjs")])
def test_a_changed_weight_and_a_cut_file_are_found(copied, to):
    path, weight = copied(to), W[0, 0].tobytes()
    (file,) = (x for x in files(path) if weight in x.read_bytes() and x.suffix != ".zip")
    whole = file.read_bytes()
    file.write_bytes(whole.replace(weight, (W[0, 0] + 0.1).tobytes()))
    with pytest.raises(jax2tf.InputError, match=f"{file.name} has changed"):
        jax2tf.verify(path)
    # TensorFlow may notice by its own checksum.
    with pytest.raises(jax2tf.ExportError, match=r"logits of serving_default|could not load"):
        jax2tf.verify(path, allow_changed=True)
    file.write_bytes(whole[: len(whole) // 2])
    with pytest.raises(jax2tf.Jax2TfError, match=r"cut short|could not"):
        jax2tf.verify(path, allow_changed=True)


def test_a_file_that_another_tool_has_changed_is_checked_on_request(copied, tmp_path):
    import onnx

    path = copied("onnx")
    model = onnx.shape_inference.infer_shapes(onnx.load(path))
    model.graph.name = "renamed"
    onnx.save(model, other := tmp_path / "other.onnx")
    assert model.doc_string == ABOUT["description"]
    assert model.graph.input[0].doc_string == ABOUT["input_descriptions"]["x"]
    passed = jax2tf.verify(other, cases=f"{path}.cases.zip", allow_changed=True)
    assert passed.changed == ["other.onnx"]


def test_cases_are_private_by_default_and_go_with_their_export(copied, exported):
    path, cases = copied("tflite"), exported("tflite").test_cases
    assert X.tobytes() not in path.read_bytes()
    other = lambda w, y: y[:, :8] @ w[:8]  # noqa: E731
    export(path, fn=other, inputs={"y": "float32[2,16]"}, examples=[{"y": X}], overwrite=True)
    assert files(path.parent) == [path] and X.tobytes() not in path.read_bytes()
    with pytest.raises(jax2tf.InputError, match="export it again with test_cases=True"):
        jax2tf.verify(path)
    with pytest.raises(jax2tf.InputError, match="are for another model, or"):
        jax2tf.verify(path, cases=cases)
    with pytest.raises(jax2tf.InputError, match="another model: they give x, and this one takes y"):
        jax2tf.verify(path, cases=cases, allow_changed=True)
    with pytest.raises(jax2tf.InputError, match="holds no test cases"):
        jax2tf.verify(path, cases=path)


def test_cases_and_labels_that_are_not_the_exports_are_left_alone(copied):
    path = copied("tflite")
    with zipfile.ZipFile(path, "a") as archive:
        archive.writestr("vocabulary.txt", "mine")
    with pytest.raises(jax2tf.InputError, match="other than an export"):
        export(path, overwrite=True)
    path.unlink()
    with pytest.raises(jax2tf.InputError, match="test cases of an earlier export"):
        export(path, test_cases=True)


def accumulate(w, total, x):
    total = 0.5 * total + x
    return {"y": jnp.tanh(total @ w)}, total


def halve(w, total):
    return {"sum": total.sum()}, total / 2


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("m.tflite", {}),
        slow("m.tflite", {"quantize": jax2tf.Recipe("int8", integer_io=True, budget=0.1)}),
        slow("m", {"to": "micro"}),
        ("m.tflite", {"explicit_state": True}),
        slow("m", {"to": "onnx", "signatures": {"halve": jax2tf.Signature(halve, {})}}),
        slow("m", {"signatures": {"halve": jax2tf.Signature(halve, {})}}),
        slow("m", {"to": "tfjs", "explicit_state": True, "quantize": "float16"}),
        slow("m.tflite", {"explicit_state": True, "quantize": "dynamic", "tolerance": 0.5}),
    ],
)
def test_state_is_replayed_in_sequence(tmp_path, name, options):
    frames, w = normal(24, 1, 16), normal(16, 64) / 8
    model = {"inputs": {"x": "float32[1,16]"}, "state": np.ones((1, 16), np.float32)}
    examples = [{"x": x} for x in frames]
    report = export(
        tmp_path / name, w, accumulate, examples=examples, test_cases=5, **model, **options
    )
    passed = jax2tf.verify(report.path)
    assert {x["signature"] for x in passed.outputs} == report.signatures.keys() - {"reset"}
    assert passed.calls >= 5 and all(x["limit"] <= (report.tolerance or 0) for x in passed.outputs)
    assert jax2tf.inspect(report.path).codes == [
        pytest.approx(x) for x in (report.quantization or {}).get("codes", [])
    ]
    # Out of order, the same calls have other answers.
    cases = stored_cases.read(remote.location(report.test_cases))
    cases.calls[2:4] = cases.calls[3], cases.calls[2]
    stored_cases.write(cases, tmp_path / "swapped.zip")
    with pytest.raises(jax2tf.VerificationError, match="y of serving_default, in call 3"):
        jax2tf.verify(report.path, cases=tmp_path / "swapped.zip")


def test_a_quantised_file_is_held_to_its_budget_through_its_own_scales(tmp_path):
    examples, recipe = [{"x": x} for x in normal(8, 8, 16)], jax2tf.Recipe("int8", integer_io=True)
    options = {"inputs": {"x": "float32[8,16]"}, "examples": examples, "quantize": recipe}
    path = export(tmp_path / "m.tflite", fn=lambda w, x: x @ w, test_cases=2, **options).path
    passed, found = jax2tf.verify(path), jax2tf.inspect(path)
    (output,) = passed.outputs
    assert passed.calls == 2 and 1e-3 < output["error"] < output["limit"] == 0.04
    assert found.precisions["weights"]["int8"] == W.size and len(found.codes) == 2

    calls, *rest = stored_cases.read(remote.location(passed.test_cases))
    y = calls[1].expected["output"]
    calls[1].expected["output"] = y._replace(values=y.values * 1.1)
    stored_cases.write(stored_cases.StoredCases(calls, *rest), tmp_path / "off.zip")
    with pytest.raises(jax2tf.VerificationError, match="in 1 of 2 comparisons"):
        jax2tf.verify(path, cases=tmp_path / "off.zip")


@pytest.mark.slow
def test_other_tools_models_are_inspected(tmp_path):
    import tensorflow as tf

    module = tf.Module()
    module.w = tf.Variable(W)
    module.f = tf.function(lambda x: x @ module.w, [tf.TensorSpec([None, 16])])
    tf.saved_model.save(module, str(tmp_path / "m"), module.f)
    converter = tf.lite.TFLiteConverter.from_saved_model(str(tmp_path / "m"))
    (tmp_path / "m.tflite").write_bytes(converter.convert())
    for name, op in {"m": "MatMul", "m.tflite": "FULLY_CONNECTED"}.items():
        found = jax2tf.inspect(tmp_path / name)
        assert found.signatures["serving_default"]["inputs"] == {"x": "float32[?,16]"}
        assert found.op_counts == {op: 1} and found.precisions["weights"] == {"float32": W.nbytes}
        assert found.min_runtime.startswith("TensorFlow")


@pytest.mark.slow
@pytest.mark.skipif(sys.version_info >= (3, 12), reason="tflite-support needs Python 3.11")
def test_googles_own_reader_finds_the_tflite_metadata(exported, tmp_path):
    subprocess.run([sys.executable, "-m", "venv", tmp_path], check=True)
    subprocess.run([tmp_path / "bin/pip", "install", "-q", "tflite-support", "numpy<2"], check=True)
    script = """if True:
        import sys
        from tflite_support.metadata import MetadataDisplayer
        shown = MetadataDisplayer.with_model_file(sys.argv[1])
        print(shown.get_metadata_json(), shown.get_associated_file_buffer("labels.txt").decode())"""
    command = [tmp_path / "bin/python", "-c", script, exported("tflite").path]
    found, end = json.JSONDecoder().raw_decode(text := subprocess.check_output(command, text=True))
    assert text[end:].strip().splitlines() == ABOUT["labels"]["logits"]
    (subgraph,) = found["subgraph_metadata"]
    assert found["description"] == ABOUT["description"]
    assert subgraph["input_tensor_metadata"][0]["description"] == ABOUT["input_descriptions"]["x"]
    assert subgraph["output_tensor_metadata"][0]["associated_files"] == [
        {"name": "labels.txt", "type": "TENSOR_AXIS_LABELS"}
    ]


@pytest.mark.slow
def test_strings_go_through_pre_and_postprocessing(tmp_path):
    import tensorflow as tf

    spec, names = [tf.TensorSpec([None], tf.string)], tf.constant(["a", "b\0", "c"])
    steps = {
        "preprocess": tf.function(lambda raw: tf.io.decode_raw(raw, tf.float32), spec),
        "postprocess": lambda y: {"name": tf.gather(names, y["best"]), "top": y["logits"]},
    }
    with pytest.raises(jax2tf.InputError, match="test_cases needs real ones"):
        export(tmp_path / "m", test_cases=True, **steps)
    rows = [row.tobytes() for row in (*X, *np.zeros_like(X) + W[:, 1])]
    report = export(tmp_path / "m", test_cases=True, examples=[{"raw": rows}], **steps)
    assert [x["name"] for x in jax2tf.verify(report.path).outputs] == ["name", "top"]
    (call,) = stored_cases.read(remote.location(report.test_cases)).calls
    assert list(call.inputs["raw"]) == rows and call.expected["name"].values[-1] == b"b\0"


@pytest.mark.slow
@pytest.mark.parametrize("name", ["m.tflite", "m"])
def test_in_a_store(tmp_path, name):
    path, to = f"memory://{tmp_path.name}/{name}", "onnx" if name == "m" else None
    export(path, test_cases=True, to=to, **ABOUT)
    assert jax2tf.verify(path).calls and jax2tf.inspect(path).labels == ABOUT["labels"]
    export(path, overwrite=True, to=to)
    assert jax2tf.inspect(path).test_cases is None


def test_the_commands_need_no_jax(exported):
    script = """if True:
        import sys
        from jax2tf.cli.main import main
        for path in sys.argv[1:]:
            assert main(["inspect", path]) == 0
        status = main(["verify", sys.argv[1], "--json", "-q"])
        sys.exit(status or bool({"jax", "tensorflow"} & set(sys.modules)))"""
    paths = [exported(to).path for to in ("tflite", "onnx", "tfjs")]
    subprocess.run([sys.executable, "-c", script, *paths], check=True)


def test_the_commands(tmp_path, monkeypatch, capsys):
    def run(*arguments):
        status = main([*arguments, "--json"])
        return status, json.loads(capsys.readouterr().out)

    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "pets.py").write_text("def scores(x):\n    return 2 * x\n")
    (tmp_path / "a=b.txt").write_text("cat\ndog\n")
    model = ["export", "pets.py:scores", "-i", "x=f32[1,2]", "-o", "m.tflite", "--test-cases"]
    about = ["--labels", "a=b.txt", "--description", "Pets", "--input-description", "x=a=b"]
    assert run(*model, *about)[1]["test_cases"] == "m.tflite.cases.zip"
    status, found = run("inspect", "m.tflite", "--code", "kotlin")
    assert (status, found["labels"]) == (0, {"output": ["cat", "dog"]})
    assert (found["description"], found["input_descriptions"]) == ("Pets", {"x": "a=b"})
    assert [(x["language"], x["tested"]) for x in found["code"]] == [("Kotlin", False)]
    assert run("verify", "m.tflite")[1]["verified"]
    status, failure = run("verify", "m.tflite", "--time-limit", "1e-4")
    assert status == 1 and "allow more with --time-limit" in failure["error"]["message"]
    status, failure = run("verify", "m.tflite", "--cases", "gone.zip")
    assert status == 1 and "--test-cases, or name the file in --cases" in str(failure)


@pytest.mark.parametrize(
    ("name", "data"),
    [
        ("l.txt", b"\xef\xbb\xbfcat\r\nb\xc3\xa4r \r\n\r\n"),
        ("l.txt", "cat\r\nbär".encode("utf-16")),
        ("l.json", b'["cat", "b\\u00e4r"]'),
        ("config.json", '{"id2label": {"1": "bär", "0": "cat"}}'.encode()),
    ],
)
def test_label_files_as_users_save_them(tmp_path, name, data):
    (tmp_path / name).write_bytes(data)
    assert read_about({"y": tmp_path / name}, "", None).labels == {"y": ["cat", "bär"]}


def twice(w, x):
    return {"a": x @ w, "b": jax.nn.softmax(x @ w)}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"labels": ["a", "b"]}, r"2 labels, and best is int32\[b\], for 3, logits is float32"),
        ({"labels": {"best": [*"abcd"]}}, r"4 labels, and best is int32\[b\], for 3"),
        ({"labels": {"logit": [*"abc"]}}, "the outputs are best, logits"),
        ({"labels": [*"abc"], "fn": twice}, "fit several outputs, a, b; say which"),
        ({"labels": ["a", "", "c"]}, "label 2 of 3 is ''"),
        ({"labels": {"a", "b", "c"}}, "not a set"),
        ({"labels": {1: "a", 2: "b", 3: "c"}}, "count from 0"),
        ({"labels": "cat,dog,fish"}, "there is no file cat,dog,fish"),
        ({"input_descriptions": {"image": "RGB"}}, "names 'image'; the inputs are x"),
        ({"test_cases": "yes"}, "test_cases is on, off or a number"),
    ],
)
def test_bad_input_is_refused_before_jax_runs(tmp_path, options, message):
    steps = []
    with pytest.raises(jax2tf.InputError, match=message):
        export(tmp_path / "m.tflite", progress=steps.append, **options)
    assert steps in ([], ["Tracing"]) and not files(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "options"),
    [("m.litertlm", {}), ("m.tflite", {"quantize": "dynamic"}), ("m", {"to": "onnx"})],
)
def test_language_models(tmp_path, name, options):
    import decoders

    step, params, cache = decoders.plain()
    options = {"cache": cache, "tokenizer": decoders.byte_tokenizer(tmp_path), **options}
    report = jax2tf.export_language_model(step, params, tmp_path / name, test_cases=True, **options)
    found, passed = jax2tf.inspect(report.path), jax2tf.verify(report.path)
    assert found.state == report.state and found.signatures == report.signatures
    assert found.min_runtime == (report.min_runtime or found.min_runtime)
    assert passed.calls >= 3 and passed.outputs[0]["error"] > 0
    printed = []
    exec(report.code[0]["code"], {"print": printed.append})
    assert printed and not [x for x in report.warnings if "test case" in x]

    cases = stored_cases.read(remote.location(report.test_cases))
    cases.calls[0].inputs["tokens"] = cases.calls[0].inputs["tokens"][:, ::-1]
    stored_cases.write(cases, tmp_path / "other.zip")
    with pytest.raises(jax2tf.VerificationError, match="logits of decode"):
        jax2tf.verify(report.path, cases=tmp_path / "other.zip")
