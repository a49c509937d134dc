"""LiteRT runs in a process of its own, which ends with the export; TensorFlow is not needed."""

import signal
import subprocess
import sys

import numpy as np
import pytest
from helpers import normal
from litert_files import export

import jax2tf

pytestmark = [pytest.mark.needs("tflite"), pytest.mark.any_jax]

X = normal(2)


def test_a_crash_is_an_error_and_the_next_call_works(tmp_path, litert, capfd):
    path = export(lambda _, x: -x, None, tmp_path, {"x": X}).path
    with pytest.raises(jax2tf.ExportError, match="could not run"):
        litert.run(path, "serving_default", {"y": X})
    litert._process.send_signal(signal.SIGABRT)
    with pytest.raises(jax2tf.ExportError, match=r"LiteRT crashed \(exit status -6"):
        litert.run(path, "serving_default", {"x": X})
    np.testing.assert_array_equal(litert.run(path, "serving_default", {"x": X})["output"], -X)
    assert capfd.readouterr() == ("", "")


WITHOUT_TENSORFLOW = """
import sys
sys.modules["tensorflow"] = None
import numpy as np
from jax2tf.cli.main import main

open("model.py", "w").write(
    "import jax.numpy as jnp\\n"
    "def f(x):\\n"
    "    return jnp.tanh(x @ jnp.sin(jnp.ones((40, 40))))\\n"
)
np.save("x.npy", np.ones((2, 40), np.float32))
common = ["model.py:f", "--input", "x=f32[b,40]", "--json"]
assert main(["export", *common, "-o", "m.tflite", "--quantize", "int8", "--example", "x.npy"]) == 0
assert main(["check", *common, "--to", "tflite"]) == 0
assert main(["export", *common, "-o", "saved"]) == 1
"""


@pytest.mark.large_process
def test_the_command_works_without_tensorflow(tmp_path):
    command = [sys.executable, "-c", WITHOUT_TENSORFLOW]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    assert '"verified": true' in done.stdout and '"SIN"' not in done.stdout
    assert "pip install tensorflow" in done.stderr
