import re
import runpy

import pytest
from places import ROOT

pytestmark = [pytest.mark.needs("onnx"), pytest.mark.any_jax, pytest.mark.slow]


def test_the_exported_policy_swings_the_pendulums_up(tmp_path, capsys):
    runpy.run_path(ROOT / "examples/control.py")["main"](["-o", str(tmp_path / "policy.onnx")])
    text = capsys.readouterr().out
    assert int(re.search(r"(\d+) of 64 pendulums", text)[1]) >= 60
    assert float(re.search(r"by at most (\S+)\.", text)[1]) < 1e-4
