"""The keyword spotter: trained, run on TFLite Micro, and compiled for Arm's NPUs."""

import contextlib
import io
import re
import runpy
import subprocess
import sys

import pytest
from places import ROOT

pytestmark = [pytest.mark.slow, pytest.mark.any_jax, *map(pytest.mark.needs, ("micro", "espeak"))]


@pytest.fixture(scope="module")
def example(tmp_path_factory):
    """The export's folder, and what the script printed."""
    folder = tmp_path_factory.mktemp("example") / "keywords"
    with contextlib.redirect_stdout(io.StringIO()) as printed:
        runpy.run_path(ROOT / "examples/keywords.py")["main"](["-o", str(folder)])
    return folder, printed.getvalue()


def test_micro_is_within_a_point_of_jax(example):
    """The script runs Micro in the arena that the export reports, and caps that at 64 kB."""
    in_jax, on_micro = map(float, re.findall(r"([\d.]+)% of \d+ words", example[1]))
    # Always answering "(other)" would score 27.
    assert in_jax > 80 and abs(on_micro - in_jax) < 1
    assert "integer-only hardware: no obstacle" in example[1]


@pytest.mark.needs("vela")
@pytest.mark.parametrize("npu", ["ethos-u55-128", "ethos-u85-256"])
def test_vela_places_every_operator_on_the_npu(npu, example, tmp_path):
    from ai_edge_litert import schema_py_generated as schema

    command = [sys.executable, "-m", "ethosu.vela", "--accelerator-config", npu]
    subprocess.run([*command, "--output-dir", tmp_path, example[0] / "model.tflite"], check=True)
    model = schema.ModelT.InitFromPackedBuf((tmp_path / "model_vela.tflite").read_bytes(), 0)
    codes = [model.operatorCodes[x.opcodeIndex] for each in model.subgraphs for x in each.operators]
    assert [code.customCode for code in codes] == [b"ethos-u"]
