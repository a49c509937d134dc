"""What earlier releases wrote opens, runs and can be replaced. store.py made the archives."""

import json
import runpy
import shutil
from pathlib import Path

import numpy as np
import pytest

import jax2tf
from jax2tf.existing.opening import opened

pytestmark = pytest.mark.any_jax

HERE = Path(__file__).parent
STORE = runpy.run_path(str(HERE / "store.py"))
W, X = STORE["W"], STORE["X"]
# As a share of the largest output: half a step of each rounding, summed over 64 products.
TOLERANCES = {None: 1e-5, "uint8": 0.02, "int8": 0.02, "int4": 0.14}


@pytest.fixture(
    params=[
        pytest.param((version, name, x), marks=pytest.mark.needs(x["to"]), id=f"{version}-{name}")
        for version, exports in STORE["EXPORTS"].items()
        for name, x in exports.items()
    ]
)
def stored(request, tmp_path):
    """An export's path, the options that made it, and its report."""
    version, name, options = request.param
    shutil.unpack_archive(HERE / f"version{version}.zip", tmp_path)
    return tmp_path / name, options, json.loads((tmp_path / "reports.json").read_text())[name]


def test_inspect_reads_it(stored):
    path, options, report = stored
    found = jax2tf.inspect(path)
    assert (found.to, found.size_bytes) == (options["to"], report["size_bytes"])
    assert found.signatures["serving_default"]["inputs"] == {"x": "float32[?,64]"}
    assert list(found.signatures["serving_default"]["outputs"]) == ["y"]


@pytest.mark.slow
def test_it_gives_jaxs_answers(stored):
    path, options, _ = stored
    want = np.asarray(STORE["layer"](W, X)["y"])
    answers = [want.sum(0), 2 * want.sum(0)] if "state" in options else [want]
    with opened(path) as found, found.reader.runtimes() as runtimes:
        assert runtimes
        for run in runtimes.values():
            for answer in answers:
                limit = TOLERANCES[options.get("quantize")] * answer.max()
                got = run("serving_default", {"x": X})["y"]
                np.testing.assert_allclose(got, answer, rtol=0, atol=limit)


@pytest.mark.slow
def test_it_is_replaced_and_its_report_keeps_its_fields(stored):
    path, options, report = stored
    new = json.loads(json.dumps(STORE["export"](path, options, overwrite=True).to_dict()))
    kinds = {name: type(value) for name, value in report.items() if value is not None}
    assert {name: type(new[name]) for name in kinds} == kinds
