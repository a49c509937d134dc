"""Train a policy that swings a pendulum up, export it to ONNX, and run it in closed loop."""

import argparse
import os
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

import jax2tf

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # ONNX Runtime reports its use by default.
import onnxruntime

# The motor has half the torque of gravity, so the policy has to gather speed first.
GRAVITY, MAX_TORQUE, DT, STEPS = 10.0, 5.0, 0.05, 100


def simulate(angle, speed, torque):
    """Advances pendulums by one step. The angle 0 is upright."""
    speed = speed + DT * (GRAVITY * jnp.sin(angle) + torque - 0.1 * speed)
    return angle + DT * speed, speed


class Policy(nn.Module):
    @nn.compact
    def __call__(self, angle, speed):
        x = jnp.stack([jnp.cos(angle), jnp.sin(angle), speed / 4], -1)
        x = nn.tanh(nn.Dense(32)(nn.tanh(nn.Dense(32)(x))))
        return {"torque": MAX_TORQUE * nn.tanh(nn.Dense(1)(x))[:, 0]}


def train(policy, updates):
    """Minimises the pendulums' distance from upright, by gradients through the simulation."""
    optimiser = optax.chain(optax.clip_by_global_norm(1), optax.adam(3e-3))

    def cost(params, key):
        def step(state, _):
            angle, speed = simulate(*state, policy.apply(params, *state)["torque"])
            energy = speed**2 / (2 * GRAVITY) + jnp.cos(angle) - 1  # 0 when at rest on top.
            return (angle, speed), jnp.mean(1 - jnp.cos(angle) + abs(energy))

        start = jax.random.uniform(key, (2, 128), minval=-np.pi, maxval=np.pi)
        return jax.lax.scan(step, tuple(start), length=STEPS // 2)[1].mean()

    def update(state, key):
        params, moments = state
        change, moments = optimiser.update(jax.grad(cost)(params, key), moments)
        return (optax.apply_updates(params, change), moments), None

    params = policy.init(jax.random.key(0), jnp.zeros(1), jnp.zeros(1))
    keys = jax.random.split(jax.random.key(1), updates)
    return jax.lax.scan(update, (params, optimiser.init(params)), keys)[0][0]


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", type=Path, default=Path("out/pendulum.onnx"))
    parser.add_argument("--updates", type=int, default=400)
    options = parser.parse_args(arguments)

    policy = Policy()
    params = train(policy, options.updates)
    inputs = {"angle": "float32[robots]", "speed": "float32[robots]"}
    print(jax2tf.export(policy.apply, params, options.output, inputs=inputs, overwrite=True))

    session, in_jax = onnxruntime.InferenceSession(options.output), jax.jit(policy.apply)
    angle = np.float32(np.pi + np.linspace(-0.5, 0.5, 64))  # All hang down, at rest.
    speed, difference = np.zeros_like(angle), 0.0
    for _ in range(2 * STEPS):
        (torque,) = session.run(["torque"], {"angle": angle, "speed": speed})
        difference = max(difference, abs(torque - in_jax(params, angle, speed)["torque"]).max())
        angle, speed = map(np.asarray, simulate(angle, speed, torque))
    upright = np.sum((np.cos(angle) > np.cos(0.1)) & (abs(speed) < 0.5))
    print(f"After {2 * STEPS * DT:g} s on ONNX Runtime, {upright} of 64 pendulums stand upright.")
    print(f"The torques differ from JAX's by at most {difference:.1e}.")


if __name__ == "__main__":
    main()
