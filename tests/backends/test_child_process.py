"""No runtime's process outlives the export, or the process that started it."""

import os
import subprocess
import sys
import time
from pathlib import Path

import pytest
from helpers import needing

import jax2tf

pytestmark = [
    pytest.mark.skipif(sys.platform != "linux", reason="reads /proc"),
    pytest.mark.any_jax,
]


def children():
    return {
        pid
        for file in Path("/proc/self/task").glob("*/children")
        for pid in file.read_text().split()
    }


@pytest.mark.parametrize("to", [needing("tfjs"), needing("tflite")])
def test_an_export_leaves_no_process(to, tmp_path):
    before = children()
    assert jax2tf.export(
        lambda _, x: -x, None, tmp_path / "m", inputs={"x": "f32[b]"}, to=to
    ).verified
    assert children() <= before


PARENT = """
import sys, time
from jax2tf.backends.common import child_process

child = child_process.start([sys.executable, "-c", "print(flush=True)\\nwhile True: pass"], sys.stderr)
child.stdout.readline()
print(child.pid, flush=True)
time.sleep(60)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_busy_child_ends_when_its_parent_is_killed():
    with subprocess.Popen([sys.executable, "-c", PARENT], stdout=subprocess.PIPE) as parent:
        child = int(parent.stdout.readline())
        assert is_running(child)
        parent.kill()
    deadline = time.monotonic() + 20
    while (running := is_running(child)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if running:
        os.kill(child, 9)
    assert not running
