"""The public functions of jax.numpy and its relatives, through tools/functions.py."""

import subprocess
import sys

import numpy as np
import pytest
from helpers import needing
from places import ROOT
from runtimes import MISSING

TOOLS = ROOT / "tools"
sys.path.insert(0, str(TOOLS))
import function_cases  # noqa: E402
import functions  # noqa: E402
import support_table  # noqa: E402
import sweep  # noqa: E402

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]

FORMATS = list(map(needing, sweep.FORMATS))
SAMPLE = ("numpy.interp", "numpy.median", "nn.log_softmax", "scipy.fft.dctn", "scipy.stats.mode")


def score(path, formats, *options):
    command = [sys.executable, TOOLS / "functions.py", *formats, "--output", path, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    return sweep.read_results([path])


def test_every_function_has_a_case_or_a_reason():
    known = function_cases.CALLS.keys() | function_cases.LEFT_OUT.keys()
    assert function_cases.public_functions().keys() - known == set()


@pytest.mark.needs("tflite")
def test_a_sample_in_this_process():
    names = [f"jax.{name}" for name in SAMPLE]
    assert functions._outcomes(names, "tflite", "b", 600) == dict.fromkeys(names, ("ok", ""))


@pytest.mark.slow
def test_a_sample(tmp_path):
    formats = [to for to in sweep.FORMATS if not MISSING[to]()]
    results = score(tmp_path / "results.jsonl", formats, "--match", f"^jax.({'|'.join(SAMPLE)})$")
    assert [result.verdict for result in results] == ["ok"] * len(SAMPLE) * len(formats)


@pytest.mark.slow
@pytest.mark.parametrize("to", FORMATS)
def test_every_function(to, tmp_path):
    verdicts = [result.verdict for result in score(tmp_path / "results.jsonl", [to])]
    assert verdicts.count("refused") <= 0.02 * verdicts.count("ok")


def test_the_comparison_finds_each_kind_of_difference():
    want = np.float32([1e-9, 2e-9, np.nan, np.inf])
    assert functions.difference(want * np.float32(1.0001), want) is None
    assert functions.difference(want * 2, want)
    assert functions.difference(np.nan_to_num(want), want)
    assert functions.difference(want[None], want)
    assert functions.difference(np.int32([2**30 + 1]), np.int32([2**30]))
    assert functions.difference(np.int32([256]), np.uint8([0]))


def test_the_support_table_lists_what_is_refused_or_not_tried():
    rows = [("sin", "ok", ""), ("roots", "refused", "complex"), ("load", "skipped", "no array")]
    page = support_table.page(
        [sweep.Result("tfjs", "jax.numpy", f"jax.numpy.{name}", *rest) for name, *rest in rows]
    )
    assert "| `jax.numpy` | 1/2 |" in page
    assert "| complex | `numpy.roots` |" in page
    assert "| no array | `numpy.load` |" in page
