"""A runtime's process reports its faults, and outlives neither the export nor its parent."""

import itertools
import os
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest
from helpers import needing

import jax2tf
from jax2tf.backends.common.child_process import RuntimeProcess, python_command
from jax2tf.backends.common.timeouts import OutOfTime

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


# A whole runtime, whose model is a file that holds a Python expression.
WORKER = """
import os, sys, time
from jax2tf.backends.common import protocol

def load(path):
    code = open(path).read()
    return lambda inputs: eval(code, globals(), inputs)

protocol.serve(load)
"""
ARRAYS = {"a": np.arange(6.0).reshape(2, 3).T, "b": np.array(True), "c": np.zeros((0, 2), "i2")}


@pytest.fixture
def run(tmp_path):
    """Runs an expression in the worker, and checks afterwards that the next call works."""
    (worker := tmp_path / "worker.py").write_text(WORKER)
    paths = (tmp_path / str(n) for n in itertools.count())

    def run(code, seconds=None):
        (path := next(paths)).write_text(code)
        return runtime.call(path, ARRAYS, seconds).arrays

    with RuntimeProcess("Eval", python_command(worker), "try less") as runtime:
        yield run
        np.testing.assert_equal(run("print('noise', flush=True) or dict(a=a, b=b, c=c)"), ARRAYS)


def test_an_error_is_reported(run):
    with pytest.raises(jax2tf.ExportError, match="Eval could not run the model: division by zero"):
        run("1 / 0")


def test_a_crash_is_reported_with_the_last_error_printed(run):
    with pytest.raises(jax2tf.ExportError, match=r"status 3, after 'Error: full'\); try less"):
        run(r"os.write(2, b'Error: full\n at main') and os._exit(3)")


def test_a_hang_is_stopped(run):
    with pytest.raises(OutOfTime):
        run("time.sleep(600)", 0.5)


@pytest.mark.parametrize("seconds", [None, 600])
def test_an_interrupted_call_leaves_no_reply_for_the_next(run, seconds):
    with pytest.raises(KeyboardInterrupt):
        run("os.kill(os.getppid(), 2) or time.sleep(5) or {}", seconds)


PARENT = """
import sys
from jax2tf.backends.common.child_process import RuntimeProcess

busy = '''
import os, sys
print(os.getpid(), file=open(sys.argv[1], "w"), flush=True)
while True: pass
'''
RuntimeProcess("Busy", [sys.executable, "-c", busy, sys.argv[1]], "").call("model", {}, None)
"""


def is_running(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def test_a_busy_child_ends_when_its_parent_is_killed(tmp_path):
    os.mkfifo(pipe := tmp_path / "pid")
    with subprocess.Popen([sys.executable, "-c", PARENT, pipe]) as parent, pipe.open() as lines:
        child = int(lines.readline())
        assert is_running(child)
        parent.kill()
    deadline = time.monotonic() + 20
    while (running := is_running(child)) and time.monotonic() < deadline:
        time.sleep(0.01)
    if running:
        os.kill(child, 9)
    assert not running
