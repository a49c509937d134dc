"""A plain SavedModel of ours passes the stock tensorflowjs_converter.

That cannot be installed beside our TensorFlow, so it gets an environment of its own. Set
JAX2TF_STOCK_VENV to use one that exists.
"""

import os
import subprocess
import sys
from pathlib import Path

import flax.linen as nn
import jax
import numpy as np
import pytest
from helpers import normal

import jax2tf
from jax2tf.backends.tfjs import runtime as tfjs_runtime


@pytest.fixture
def converter(tmp_path):
    venv = Path(os.environ.get("JAX2TF_STOCK_VENV") or tmp_path / "venv")
    if not venv.exists():
        if sys.version_info >= (3, 12):
            pytest.skip("the requirements of tensorflowjs resolve only on Python 3.11")
        subprocess.run([sys.executable, "-m", "venv", venv], check=True)
        # In two steps: it does not import with the protobuf that its own requirements choose.
        for packages in (["tensorflowjs==4.22.0", "setuptools<81"], ["protobuf==6.31.1"]):
            subprocess.run([venv / "bin/pip", "install", "-q", *packages], check=True)
    return venv / "bin/tensorflowjs_converter"


class Network(nn.Module):
    @nn.compact
    def __call__(self, image):
        x = nn.max_pool(nn.relu(nn.Conv(8, (3, 3))(image)), (2, 2), (2, 2))
        x = nn.LayerNorm()(x.mean((1, 2)))
        return {"scores": nn.softmax(nn.Dense(5)(x))}


@pytest.mark.slow
@pytest.mark.needs("tfjs")
def test_a_plain_saved_model_passes_the_stock_converter(converter, tmp_path):
    image, saved, web = normal(3, 8, 8, 2), tmp_path / "saved", tmp_path / "web"
    params = Network().init(jax.random.key(0), image)
    jax2tf.export(Network().apply, params, saved, inputs={"image": "float32[b,8,8,2]"})
    environment = {**os.environ, "TF_ENABLE_ONEDNN_OPTS": "0", "PYTHONPATH": ""}
    command = [converter, "--input_format=tf_saved_model", saved, web]
    done = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-2000:]
    with tfjs_runtime.TfjsRuntime(timeout=120) as node:
        for backend in node.backends:
            (scores,) = node.run(web, {"image": image}, backend).values()
            np.testing.assert_allclose(scores, Network().apply(params, image)["scores"], atol=1e-5)
