"""Many clients at once, on each kind of control flow. A deadlock ends in the time-out."""

import subprocess
import sys

import pytest

CLIENTS = """
import concurrent.futures, sys
import jax, jax.numpy as jnp, numpy as np, tensorflow as tf
from jax import lax
import jax2tf

# Fewer threads than clients, whatever the machine.
tf.config.threading.set_inter_op_parallelism_threads(2)

def branch(x):
    return lax.cond(x.max() > 2, lambda: x / 2, lambda: 0.9 * jnp.tanh(x))

def switch(x):
    return lax.switch(jnp.argmax(x), [jnp.sin, jnp.tanh, branch], x)

def loop(x):
    return lax.while_loop(lambda x: x.sum() > 1, branch, x)

def scan(x):
    return lax.scan(lambda x, shift: (branch(x + shift), x), x, jnp.arange(3.0))[1].mean(0)

def mapped(x):
    return jax.vmap(loop)(jnp.stack([x, 2 * x])).mean(0)

def repeated(step):
    return lambda _, x: lax.fori_loop(0, 300, lambda i, x: step(x + 1), x)

models = {name: repeated(globals()[name]) for name in sys.argv[2:]}
inputs, x = {"x": "float32[4]"}, np.float32([0.3, 1, 2.5, -1])
signatures = {name: jax2tf.Signature(fn, inputs) for name, fn in models.items()}
jax2tf.export(lambda _, x: x, None, sys.argv[1], inputs=inputs, signatures=signatures)
loaded = tf.saved_model.load(sys.argv[1])
with concurrent.futures.ThreadPoolExecutor(8) as clients:
    for name, fn in models.items():
        answers = clients.map(lambda _: loaded.signatures[name](x=x)["output"], range(8))
        np.testing.assert_allclose(list(answers), [fn(None, x)] * 8, atol=1e-5)
"""


@pytest.mark.any_jax
@pytest.mark.large_process
@pytest.mark.parametrize(
    "steps", ["loop", pytest.param("branch switch loop scan mapped", marks=pytest.mark.slow)]
)
def test_eight_clients_get_their_answers(steps, tmp_path):
    command = [sys.executable, "-c", CLIENTS, tmp_path / "model", *steps.split()]
    done = subprocess.run(command, capture_output=True, text=True, timeout=180)
    assert done.returncode == 0, done.stderr[-2000:]
