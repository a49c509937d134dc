"""The test cases of JAX's authors, through tools/conformance.py."""

import json
import os
import subprocess
import sys
from collections import Counter
from types import SimpleNamespace

import numpy as np
import pytest
from helpers import needing
from places import ROOT
from runtimes import MISSING

TOOLS = ROOT / "tools"
sys.path.insert(0, str(TOOLS))
import conformance  # noqa: E402
import support_table  # noqa: E402
import sweep  # noqa: E402

pytestmark = [pytest.mark.any_jax, pytest.mark.large_process]

# The one known fault, which docs/support.md states: these cannot read the sign of a NaN.
NEGATIVE_NAN = [(to, "top_k_sort_inf_nan_inshape_float32_5_k_5") for to in ("tfjs", "onnx")]


def score(path, targets, *options):
    command = [sys.executable, TOOLS / "conformance.py", *targets, "--output", path, *options]
    done = subprocess.run(command, capture_output=True, text=True)
    assert path.exists() and path.read_text(), done.stderr
    return sweep.read_results([path])


def assert_conforms(results, target):
    results = [r for r in results if r.target == target and r.verdict != "skipped"]
    lacks_complex = target.removesuffix("-exact") in (*conformance.SMALL_RUNTIMES, "onnx")
    allowed = ("ok", "refused") if lacks_complex else ("ok",)
    faults = {(x.target, x.name): x for x in results if x.verdict not in allowed}
    assert [x for case, x in faults.items() if case not in NEGATIVE_NAN] == []
    assert Counter(result.verdict for result in results)["ok"] >= 0.9 * len(results) > 0


@pytest.fixture(params=[*conformance.MODES, *map(needing, conformance.SMALL_RUNTIMES)])
def target(request):
    return request.param


@pytest.fixture(scope="module")
def sample(tmp_path_factory):
    targets = [*conformance.MODES, *(to for to in conformance.SMALL_RUNTIMES if not MISSING[to]())]
    path = tmp_path_factory.mktemp("conformance") / "results.jsonl"
    return score(path, targets, "--per-group=3", "--sample=40")


@pytest.mark.slow
def test_a_sample(sample, target):
    assert sum(result.target == target for result in sample) == 40
    assert_conforms(sample, target)


@pytest.mark.slow
def test_every_case(target, tmp_path):
    assert_conforms(score(tmp_path / "results.jsonl", [target]), target)


@pytest.mark.slow
@pytest.mark.parametrize("target", ["savedmodel", "onnx", *conformance.EXACT])
def test_every_case_of_the_other_exports(target, tmp_path):
    if reason := MISSING[target.removesuffix("-exact")]():
        pytest.skip(reason)
    assert_conforms(score(tmp_path / "results.jsonl", [target]), target)


@pytest.mark.slow
def test_the_worker_is_replaced_when_it_dies():
    with sweep.Worker() as worker:
        assert worker.call(os._exit, 1) is None
        assert worker.call(abs, -2) == 2


def test_the_comparison_allows_only_ties_to_swap_in_an_unstable_sort():
    params = {"dimension": 0, "num_keys": 1, "is_stable": False}
    case = SimpleNamespace(group_name="sort", dtype=np.int32, params=params)
    keys, values = np.int32([1, 1, 2]), np.int32([7, 8, 9])
    assert conformance.difference(case, [keys, values[[1, 0, 2]]], [keys, values]) is None
    assert conformance.difference(case, [keys, values[[0, 2, 1]]], [keys, values])
    assert conformance.difference(case, [keys, values.astype(np.int64)], [keys, values])


def test_the_comparison_allows_singular_vectors_to_change_sign_only_together():
    case = SimpleNamespace(group_name="svd", dtype=np.float32, params={})
    u, s, vh = np.linalg.svd(np.float32([[1, 2], [3, 5]]))
    assert conformance.difference(case, [s, -u, -vh], [s, u, vh]) is None
    assert conformance.difference(case, [s, -u, vh], [s, u, vh])


def test_the_support_table_merges_results_and_shows_faults(tmp_path):
    rows = [("a", "crashed"), ("b", "wrong"), ("c", "refused"), ("d", "skipped"), ("a", "ok")]
    results = [sweep.Result("tfjs", "fft", name, verdict, "why") for name, verdict in rows]
    path = tmp_path / "results.jsonl"
    path.write_text("".join(json.dumps(result._asdict()) + "\n" for result in results))
    page = support_table.page(sweep.read_results([path]))
    assert "| TF.js | 1 | 1 | 1 | 0 | 33.3% |" in page
    assert "| `fft` | 1/3, **1 wrong** |" in page
    assert "| why | `fft` 1 |" in page


def test_the_support_table_keeps_a_section_that_has_no_results():
    exact = [sweep.Result("tflite-exact", "sort", "a", "ok")]
    sampled = [sweep.Result("tflite", "pad", "b", "ok", mode="--sample 1 --seed 0")]
    page = support_table.page(sampled, earlier=support_table.page(exact))
    assert page == support_table.page(exact + sampled)
    defaults, others = page.split("## Primitives, with `convert`")
    assert "`pad`" in defaults and "a sample: `--sample 1 --seed 0`" in defaults
    assert "`sort`" in others and "`pad`" not in others
