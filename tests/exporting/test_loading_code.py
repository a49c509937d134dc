"""The report's lines that load a model are run, and give JAX's answer."""

import ast
import functools
import json
import os
import re
import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from helpers import normal
from places import ROOT
from runtimes import CHROMIUM

import jax2tf
from jax2tf.backends.common import source_text

pytestmark = [pytest.mark.any_jax, *map(pytest.mark.needs, ["tflite", "onnx"])]
slow = functools.partial(pytest.param, marks=pytest.mark.slow)

# What would end a string, a comment or a URL's path in one of the languages.
NAME = 'my "model" $x ??\' é #1'
PARAMS = {"w": normal(64, 3), "b": np.float32([1.5, -2, 3])}
EXPORTS = {
    "tflite": (f"{NAME}.tflite", {"inputs": {"x": "float32[2,64]", "n": "int32[]"}}),
    "onnx": (f"{NAME}.onnx", {}),
    "onnx folder": (NAME, {"to": "onnx"}),
    "savedmodel": (f"{NAME} s", {}),
    "tfjs": (f"{NAME} j", {"to": "tfjs"}),
}


def model(params, x, n):
    return {"y": x @ params["w"] + params["b"], "count": n + 7}


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("models")


@pytest.fixture(scope="module")
def code(folder):
    @functools.cache
    def report(kind):
        name, options = EXPORTS[kind]
        dynamic = {"inputs": {"x": "float32[2*b,64]", "n": "int32[]"}}
        return jax2tf.export(model, PARAMS, folder / name, **dynamic | options)

    def find(kind, language):
        (found,) = (x for x in report(kind).code if x["language"] == language)
        assert found["tested"]
        return found["code"]

    return find


@pytest.mark.parametrize("kind", ["tflite", "onnx", slow("onnx folder"), slow("savedmodel")])
def test_python(code, kind):
    printed = []
    exec(code(kind, "Python"), {"print": printed.append})
    y, count = printed
    assert np.all(y == PARAMS["b"]) and len(y) % 2 == 0 and count == 7


@pytest.mark.slow
@pytest.mark.needs("browser")
def test_javascript(code, folder):
    sources = [code(kind, "JavaScript") for kind in EXPORTS if kind != "savedmodel"]
    command = ["node", ROOT / "tests/support/module_page.cjs", CHROMIUM, folder]
    printed = subprocess.check_output(command, input=json.dumps(sources), text=True, timeout=300)
    for logged in json.loads(printed):
        assert isinstance(logged, list), logged
        assert (logged[0][:3], logged[1]) == (list(PARAMS["b"]), [7])


def run_cpp(source, folder, flags):
    if not shutil.which("g++"):
        pytest.skip("g++ is not installed")
    (folder / "main.cc").write_text(source)
    subprocess.run(["g++", "-std=c++17", "-w", "main.cc", *flags], cwd=folder, check=True)
    return subprocess.check_output([folder / "a.out"], text=True).splitlines()


@pytest.mark.slow
def test_cpp_on_onnx_runtime(code, tmp_path):
    if not (prefix := os.environ.get("ONNXRUNTIME_PREFIX")):
        pytest.skip("set ONNXRUNTIME_PREFIX to an environment with conda-forge's onnxruntime-cpp")
    include = next(Path(prefix).rglob("onnxruntime_cxx_api.h")).parent
    flags = [f"-I{include}", f"-L{prefix}/lib", f"-Wl,-rpath,{prefix}/lib", "-lonnxruntime"]
    assert run_cpp(code("onnx", "C++"), tmp_path, flags) == ["1.5", "7"]


@pytest.mark.slow
def test_cpp_on_tensorflow(code, tmp_path):
    import tensorflow as tf

    flags = [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    flags += ["-DNDEBUG", "-Wl,--no-as-needed", "-l:libtensorflow_cc.so.2"]
    flags += [f"-Wl,-rpath,{tf.sysconfig.get_lib()}"]
    y, count = run_cpp(code("savedmodel", "C++"), tmp_path, flags)
    assert re.match(r"\[+1.5 -2 3\]", y) and count == "7"


def test_text_stays_text():
    text = 'a"\\\n$x??/é\u2028\0\U000e0001'
    assert ast.literal_eval(source_text.python(text)) == text
    assert json.loads(source_text.javascript(text)) == text
    assert source_text.kotlin(text) == source_text.javascript(text).replace("$", "\\$")
    assert source_text.cpp(text[:10]) == r'"a\"\\\012$x\?\?/é"'
