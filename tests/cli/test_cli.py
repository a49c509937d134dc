import json
import signal
import subprocess
import sys
import textwrap

import numpy as np
import pytest

from jax2tf import __version__
from jax2tf.cli.main import main
from jax2tf.cli.values import named_literals

pytestmark = pytest.mark.any_jax

MODELS = """\
import os

import jax
import jax.numpy as jnp

print("chatter from Python")
os.write(1, b"chatter from C\\n")


def affine(params, x, scale=1.0):
    return {"y": scale * (x @ params["kernel"] + params["bias"])}


def subtract(first, second):
    return {"difference": first - second}


def broken(x):
    return x @ jnp.ones((7, 7))


def branching(x):
    return x if x.sum() > 0 else -x


def calls_python(x):
    return jax.pure_callback(abs, jax.ShapeDtypeStruct(x.shape, x.dtype), x)


def linen():
    import flax.linen as nn

    return nn.Dense


def bert():
    from transformers import BertConfig, FlaxBertModel

    sizes = dict(hidden_size=4, intermediate_size=4, num_attention_heads=1, num_hidden_layers=1)
    return FlaxBertModel(BertConfig(vocab_size=9, **sizes))


number = 3
"""
RNG = np.random.default_rng(0)
KERNEL, BIAS, X = (RNG.normal(size=shape).astype(np.float32) for shape in ((3, 2), (2,), (5, 3)))
AFFINE = ["models.py:affine", "--params", "weights.npz", "--input", "x=f32[?, 3]"]


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (tmp_path / "models.py").write_text(MODELS)
    np.savez(tmp_path / "weights.npz", kernel=KERNEL, bias=BIAS)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.delitem(sys.modules, "models", raising=False)  # Other tests have one of that name.
    yield tmp_path
    for name, module in list(sys.modules.items()):
        if str(vars(module).get("__file__") if module else "").startswith(str(tmp_path)):
            del sys.modules[name]


def command(*arguments):
    return [sys.executable, "-m", "jax2tf", *arguments]


def serve(path, **inputs):
    import tensorflow as tf

    model = tf.saved_model.load(path)
    return {name: y.numpy() for name, y in model.signatures["serving_default"](**inputs).items()}


def line_of(text):
    return next(n for n, line in enumerate(MODELS.splitlines(), 1) if text in line)


def test_help_and_version_import_neither_jax_nor_tensorflow():
    code = textwrap.dedent("""
        import contextlib, sys
        from jax2tf.cli.main import main
        for arguments in (["--help"], ["export", "--help"], ["check", "-h"], ["--version"]):
            with contextlib.suppress(SystemExit):
                main(arguments)
        assert not {"jax", "tensorflow"} & set(sys.modules)
    """)
    done = subprocess.run([sys.executable, "-c", code], capture_output=True, text=True, check=True)
    assert "--params" in done.stdout
    assert done.stdout.endswith(f"jax2tf {__version__}\n")


@pytest.mark.large_process
def test_a_real_process_prints_only_json_and_progress(monkeypatch):
    monkeypatch.delenv("TF_CPP_MIN_LOG_LEVEL")
    arguments = command("export", *AFFINE, "--kwarg", "scale=2", "-o", "out", "--json")
    done = subprocess.run(arguments, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert "notes" in json.loads(done.stdout)
    assert [line for line in done.stderr.splitlines() if not line.startswith("[")] == [
        "chatter from Python"
    ]
    np.testing.assert_allclose(serve("out", x=X)["y"], 2 * (X @ KERNEL + BIAS), atol=1e-5)


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_stops_it_cleanly(project, number):
    (project / "slow.py").write_text(
        "import signal, time\n"
        # A test run in the background inherits an ignored SIGINT.
        "signal.signal(signal.SIGINT, signal.default_int_handler)\n"
        "print('waiting', flush=True)\n"
        "time.sleep(600)\n"
    )
    arguments = command("export", "slow.py:f", "-i", "x=f32[1]", "-o", "out", "--quiet")
    with subprocess.Popen(arguments, stderr=subprocess.PIPE, text=True) as process:
        assert process.stderr.readline() == "waiting\n"
        process.send_signal(number)
        assert process.stderr.read() == f"error: stopped by {number.name}\n"
    assert process.returncode == 128 + number
    assert not (project / "out").exists()


def test_an_export_is_replaced_only_on_request(capsys):
    np.save("x.npy", X)
    arguments = ["export", *AFFINE, "-o", "out", "--example", "x.npy"]
    assert main(arguments) == 0
    assert main([*arguments, "--kwarg", "scale=3"]) == 1
    assert "overwrite" in capsys.readouterr().err
    assert main([*arguments, "--kwarg", "scale=3", "--overwrite"]) == 0
    np.testing.assert_allclose(serve("out", x=X)["y"], 3 * (X @ KERNEL + BIAS), atol=1e-5)


def test_inputs_go_to_the_parameters_of_their_name():
    np.savez("example.npz", second=X, first=X)
    assert main(["export", "models:subtract", "--example", "example.npz", "-o", "out"]) == 0
    np.testing.assert_array_equal(serve("out", first=2 * X, second=X)["difference"], X)


def test_a_linen_class_to_tflite(project):
    from ai_edge_litert.interpreter import Interpreter

    model = ["flax.linen:Dense", "--build", "features=2", "--params", "weights.npz"]
    assert main(["export", *model, "-i", "x=f32[b,3]", "-o", "dense.tflite"]) == 0
    (y,) = Interpreter("dense.tflite").get_signature_runner()(x=X).values()
    np.testing.assert_allclose(y, X @ KERNEL + BIAS, atol=1e-5)


@pytest.mark.slow
def test_a_transformers_model_with_a_checkpoint(project):
    import jax

    from jax2tf.cli.locate import import_module

    bert = import_module("models.py").bert()
    bert.params = jax.tree.map(lambda x: RNG.normal(size=x.shape).astype(x.dtype), bert.params)
    bert.save_pretrained(project / "saved")
    inputs = ["-i", "attention_mask=i32[?,?]", "-i", "input_ids=i32[?,?]"]
    assert main(["export", "models.py:bert", "--params", "saved", *inputs, "-o", "out"]) == 0
    batch = {"input_ids": np.int32([[5, 2, 7]]), "attention_mask": np.int32([[1, 1, 0]])}
    outputs = serve("out", **batch)
    for name, expected in bert(**batch).items():
        np.testing.assert_allclose(outputs[name], expected, atol=1e-4)


def test_check_reports_every_target(capsys):
    assert main(["check", *AFFINE]) == 0
    lines = [line.split() for line in capsys.readouterr().out.splitlines()]
    targets = "savedmodel", "serving", "tfjs", "tflite", "onnx"
    assert lines[:5] == [[target, "converts"] for target in targets]
    (verdict, reason) = map(" ".join, lines[5:])
    assert verdict == "micro does not convert" and "a dynamic dimension" in reason


def test_check_names_what_stands_in_the_way(capsys):
    arguments = ["models.py:calls_python", "-i", "x=f32[2]", "--to", "tfjs", "--json"]
    assert main(["check", *arguments]) == 1
    ((target, verdict),) = json.loads(capsys.readouterr().out)["targets"].items()
    assert (target, verdict["converts"]) == ("tfjs", False)
    assert f"models.py:{line_of('pure_callback')}" in verdict["obstacles"][0]["source"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("models.py -i x=f32[1]", "write MODULE:NAME"),
        ("absent.py:f -i x=f32[1]", "no Python file absent.py"),
        ("absent.module:f -i x=f32[1]", "no module named 'absent.module'"),
        ("models.py:afine -i x=f32[1]", "did you mean affine?"),
        ("models.py:number -i x=f32[1]", "it must be a function"),
        ("models.py:affine", "describe each input"),
        ("models.py:affine -i f32[1]", "needs a name"),
        ("models.py:affine -i x=f32[1] -i x=f32[2]", "given twice"),
        ("models.py:affine -i x=f33[1]", "unknown dtype"),
        ("models.py:affine -i x=f32[1]", "give its checkpoint with --params"),
        ("models.py:affine -i x=f32[1] --params absent", "no file or folder 'absent'"),
        ("models.py:affine -i x=f32[1] --params models.py", "none of the formats"),
        ("models.py:broken -i x=f32[1] --params weights.npz", "no place for the weights"),
        ("models.py:broken -i x=f32[1] -i y=f32[1]", "no place for y in --input"),
        ("models.py:broken -i x=f32[1] --kwarg train=False", "no place for --kwarg train"),
        ("models.py:broken -i x=f32[1] --kwarg a=print(1)", "cannot read 'print(1)'"),
        ("models.py:broken -i x=f32[1] --example weights.npz", "holds kernel, bias"),
        ("models.py:subtract -i first=f32[1]", "nothing is given for second"),
        ("models.py:linen -i x=f32[1]", "--build features=VALUE"),
        ("models.py:broken -i x=f32[1] --to coreml", "invalid choice"),
        ("models.py:broken -i x=f32[1] --tolerance nan", "at least 0"),
        ("models.py:broken -i x=f32[1]", f"models.py:{line_of('(7, 7)')}"),
        ("models.py:branching -i x=f32[1]", f"models.py:{line_of('x.sum()')}"),
    ],
)
def test_mistakes_get_a_short_message(capsys, project, arguments, message):
    assert main(["export", *arguments.split(), "-o", "out", "--json", "--quiet"]) in (1, 2)
    out, err = capsys.readouterr()
    assert message in err
    assert "Traceback" not in err
    assert len(err.splitlines()) <= 12
    assert json.loads(out)["error"]["message"] in err
    assert not (project / "out").exists()


@pytest.mark.parametrize("source", ["def f(:", "import absent_package", "raise SystemExit(0)"])
def test_a_module_that_fails_to_import_is_shown_with_its_line(capsys, project, source):
    (project / "faulty.py").write_text(f"# A first line.\n{source}\n")
    assert main(["check", "faulty:f", "-i", "x=f32[1]"]) == 1
    assert "faulty.py:2" in capsys.readouterr().err
    assert main(["check", "faulty:f", "-i", "x=f32[1]", "--debug"]) == 1
    assert "Traceback" in capsys.readouterr().err


def test_a_file_in_a_package_keeps_its_relative_imports(project):
    from jax2tf.cli.locate import import_module

    package = project / "src" / "nets"
    package.mkdir(parents=True)
    (package / "__init__.py").write_text("WIDTH = 7")
    (package / "small.py").write_text("from . import WIDTH")
    assert import_module("src/nets/small.py").WIDTH == 7


@pytest.mark.parametrize(
    ("text", "value"),
    [("false", False), ("None", None), ("1e-3", 1e-3), ("(3, 3)", (3, 3)), ("org/net", "org/net")],
)
def test_constants_are_literals(text, value):
    assert named_literals("--kwarg", [f"a = {text}"]) == {"a": value}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (json.dumps({"x": X.tolist()}), "Exported"),
        (json.dumps(X.tolist()), "Exported"),
        ('{"x": [[1, 2, 3], [4]]}', "as JSON"),
        ('{"x": [["1", "2", "3"]]}', "other than numbers"),
        ('{"x": [[1, 2', "as JSON"),
    ],
    ids=["named", "unnamed", "ragged", "strings", "cut"],
)
def test_an_example_may_be_json(project, capsys, text, message):
    (project / "example").write_text(text)
    status = main(["export", *AFFINE, "--example", "example", "-o", "m.tflite"])
    assert status == (0 if message == "Exported" else 1)
    assert message in "".join(capsys.readouterr())
