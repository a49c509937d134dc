"""Train a causal denoiser, and export it with state, so that it takes a signal in chunks."""

import argparse
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from ai_edge_litert.interpreter import Interpreter

import jax2tf

TAPS, WIDTH = 9, 32


class Denoiser(nn.Module):
    @nn.compact
    def __call__(self, memory, noisy):
        """Denoises one chunk. `memory` has the convolution's last inputs and the GRU's state."""
        recent = jnp.concatenate([memory["recent"], noisy], 1)
        features = nn.tanh(nn.Conv(WIDTH, (TAPS,), padding="VALID")(recent))
        rnn = nn.RNN(nn.GRUCell(WIDTH), return_carry=True)
        hidden, states = rnn(features, initial_carry=memory["hidden"])
        return {"clean": nn.Dense(1)(states)}, {"recent": recent[:, 1 - TAPS :], "hidden": hidden}


def silence(batch):
    return {"recent": jnp.zeros((batch, TAPS - 1, 1)), "hidden": jnp.zeros((batch, WIDTH))}


def tones(rng, batch, length):
    phases = rng.uniform(0.05, 0.4, (batch, 1)) * np.arange(length) + rng.uniform(0, 7, (batch, 1))
    clean = np.float32(np.sin(phases)[..., None])
    return clean + np.float32(rng.normal(0, 0.5, clean.shape)), clean


def train(model, steps, rng):
    params, adam = model.init(jax.random.key(0), silence(1), np.zeros((1, 1, 1))), optax.adam(1e-2)

    @jax.jit
    def update(params, moments, noisy, clean):
        def loss(params):
            return jnp.mean(
                (model.apply(params, silence(len(noisy)), noisy)[0]["clean"] - clean) ** 2
            )

        changes, moments = adam.update(jax.grad(loss)(params), moments)
        return optax.apply_updates(params, changes), moments

    moments = adam.init(params)
    for _ in range(steps):
        params, moments = update(params, moments, *tones(rng, 32, 100))
    return params


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/denoiser.tflite"))
    options = parser.parse_args(argv)

    model, rng = Denoiser(), np.random.default_rng(0)
    params = train(model, options.steps, rng)
    inputs = {"noisy": "float32[1,t,1]"}
    report = jax2tf.export(
        model, params, options.output, inputs=inputs, state=silence(1), to="tflite", overwrite=True
    )
    print(report)

    noisy, clean = tones(rng, 1, 1000)
    run = Interpreter(str(report.path)).get_signature_runner("serving_default")
    chunks = np.split(noisy, [1, 4, 160, 320, 321, 700], axis=1)
    streamed = np.concatenate([run(noisy=chunk)["clean"] for chunk in chunks], 1)
    at_once = model.apply(params, silence(1), noisy)[0]["clean"]
    print(f"noise: {np.std(noisy - clean):.2f} before, {np.std(streamed - clean):.2f} after")
    print(
        f"largest difference from JAX on the whole signal: {np.abs(streamed - at_once).max():.1e}"
    )


if __name__ == "__main__":
    main()
