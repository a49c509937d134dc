"""Programs of loops and small ops."""

from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax, random


class Program(NamedTuple):
    """`fn(params, x)`, and its one input."""

    fn: Callable
    params: dict
    x: np.ndarray


def _weights(**shapes):
    rng = np.random.default_rng(0)
    return {n: np.float32(rng.normal(size=s) / np.sqrt(s[0])) for n, s in shapes.items()}


def _key_from(x):
    return random.key(jnp.int32(x.ravel()[0] > 0))


def diffusion(steps=50):
    """Ancestral sampling with a small denoiser."""
    betas = np.linspace(1e-3, 0.05, steps, dtype=np.float32)
    kept = np.cumprod(1 - betas)

    def sample(p, x):
        def step(state, row):
            (x, key), (t, beta, share) = state, row
            key, own = random.split(key)
            time = jnp.sin(t * p["frequencies"])
            guess = jax.nn.silu(jax.nn.silu(x @ p["first"] + time) @ p["middle"]) @ p["last"]
            x = (x - beta * lax.rsqrt(1 - share) * guess) * lax.rsqrt(1 - beta)
            return (x + jnp.sqrt(beta) * random.normal(own, x.shape), key), None

        rows = jnp.arange(steps, dtype=x.dtype), betas, kept
        return lax.scan(step, (x, _key_from(x)), rows, reverse=True)[0][0]

    params = _weights(first=(16, 64), middle=(64, 64), last=(64, 16), frequencies=(64,))
    return Program(sample, params, np.ones((4, 16), np.float32))


def mamba(length=256, width=64, order=16):
    """One Mamba block, with its selective scan."""

    def block(p, x):
        u, gate = jnp.split(x @ p["wide"], 2, -1)
        padded = jnp.pad(u, [(3, 0), (0, 0)])
        u = jax.nn.silu(sum(padded[i : i + length] * p["taps"][i] for i in range(4)))

        def step(h, row):
            u, delta, b, c = row
            h = jnp.exp(delta[:, None] * -jnp.exp(p["decay"])) * h + (delta * u)[:, None] * b
            return h, h @ c

        rows = u, jax.nn.softplus(u @ p["delta"]), u @ p["b"], u @ p["c"]
        y = lax.scan(step, jnp.zeros((2 * width, order)), rows)[1]
        return (y + u) * jax.nn.silu(gate) @ p["narrow"]

    inner = 2 * width
    params = _weights(
        wide=(width, 2 * inner), taps=(4, inner), delta=(inner, inner), narrow=(inner, width)
    )
    params |= _weights(b=(inner, order), c=(inner, order), decay=(inner, order))
    return Program(block, params, _weights(x=(length, width))["x"])


def nuts(depth=6):
    """One step of the No-U-Turn sampler, with a multinomial choice among the path's points."""

    def draw(p, q):
        energy = jax.value_and_grad(lambda q: jax.nn.softplus(p["data"] @ q).sum() + q @ q / 2)

        def leap(_, state):
            (q, v, chosen, weight, key), size = state
            key, own = random.split(key)
            half = v - size / 2 * energy(q)[1]
            height, slope = energy(q := q + size * half)
            v = half - size / 2 * slope
            total = jnp.logaddexp(weight, -height - v @ v / 2)
            chosen = jnp.where(jnp.log(random.uniform(own)) > weight - total, q, chosen)
            return (q, v, chosen, total, key), size

        def double(state):
            level, back, front, chosen, weight, key = state
            key, own = random.split(key)
            forward = random.bernoulli(own)
            start = jax.tree.map(lambda a, b: jnp.where(forward, a, b), front, back)
            path = (*start, chosen, weight, key), jnp.where(forward, 0.02, -0.02)
            q, v, chosen, weight, key = lax.fori_loop(0, 1 << level, leap, path)[0]
            back, front = lax.cond(forward, lambda: (back, (q, v)), lambda: ((q, v), front))
            return level + 1, back, front, chosen, weight, key

        def goes_on(state):
            level, back, front = state[:3]
            span = front[0] - back[0]
            return (level < depth) & (span @ back[1] >= 0) & (span @ front[1] >= 0)

        key, own = random.split(_key_from(q))
        v = random.normal(own, q.shape)
        return lax.while_loop(
            goes_on, double, (0, (q, v), (q, v), q, -energy(q)[0] - v @ v / 2, key)
        )[3]

    return Program(draw, _weights(data=(100, 10)), np.ones(10, np.float32))


PROGRAMS = {each.__name__: each for each in (diffusion, mamba, nuts)}
