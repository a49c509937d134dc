"""Small models of the kinds that a GPU delegate has to take whole: `fn`, `params` and options."""

import functools
import sys

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
from helpers import normal
from places import ROOT

sys.path += [str(ROOT / "examples/smollm2"), str(ROOT)]


def _initialised(module, **feeds):
    return module.apply, jax.jit(module.init)(jax.random.key(0), *feeds.values()), {"inputs": feeds}


class Mobile(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.relu(nn.BatchNorm(True)(nn.Conv(16, (7, 7), 2, 3)(x.transpose(0, 2, 3, 1))))
        x = nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)])
        y = nn.hard_swish(nn.Conv(16, (3, 3), feature_group_count=16)(x))
        x += nn.relu6(
            nn.Conv(16, (1, 1))(y * nn.sigmoid(nn.Dense(16)(y.mean((1, 2), keepdims=True))))
        )
        return nn.Dense(10)(x.mean((1, 2)))


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, keep=None):
        mask = None if keep is None else nn.make_attention_mask(keep > 0, keep > 0)
        x = nn.LayerNorm()(x + nn.MultiHeadDotProductAttention(2)(x, mask=mask))
        return x + nn.Dense(32)(nn.gelu(nn.Dense(64)(x), approximate=False))


class ViT(nn.Module):
    @nn.compact
    def __call__(self, x):
        x = nn.Conv(32, (8, 8), 8)(x).reshape(len(x), -1, 32)
        first = jnp.tile(self.param("first", nn.initializers.normal(), (1, 1, 32)), (len(x), 1, 1))
        x = jnp.concatenate([first, x], 1) + self.param(
            "places", nn.initializers.normal(), (17, 32)
        )
        return nn.Dense(10)(Block()(x)[:, 0])


def grouped_attention():
    def fn(_, q, k, v):
        return jax.nn.dot_product_attention(
            q, jnp.repeat(k, 2, 2), jnp.repeat(v, 2, 2), is_causal=True
        )

    return (
        fn,
        None,
        {
            "inputs": {
                "q": normal(1, 5, 4, 8),
                "k": normal(1, 5, 2, 8),
                "v": normal(1, 5, 2, 8, seed=1),
            }
        },
    )


def decoder_layer(count):
    import smollm2_model

    config = smollm2_model.Config(64, 32, 64, 1, 4, 2)
    model = smollm2_model.with_weights(config, lambda path, shape: normal(*shape) / 4)

    def fn(model, cache, x, start):
        places = (start + jnp.arange(count))[:, None]
        angles, visible = places * np.float32([1, 0.1, 0.01, 0.001]), jnp.arange(16) <= places
        return model.layers[0](x, cache, start, angles, visible)

    examples = [
        {"x": normal(count, 32, seed=i), "start": np.int32(n)}
        for i, n in enumerate([0, 3, -2, 15, 99])
    ]
    state = {side: normal(2, 16, 8) for side in "kv"}
    return (
        fn,
        model,
        {"inputs": examples[0], "examples": examples, "state": state, "explicit_state": True},
    )


def assorted(shape):
    """Each kind of op along each axis, since the delegate gives each rank a layout of its own."""

    def fn(_, x):
        fixed, results = normal(*shape, seed=1), {}
        for axis in range(x.ndim):
            row, line = x.max(axis, keepdims=True), fixed.max(axis, keepdims=True)
            along = {
                "mean": x.mean(axis),
                "difference": row - x,
                "scaled": x * line,
                "outer": row * fixed,
                "softmax": jax.nn.softmax(x, axis),
                "joined": jnp.concatenate([x, -x, fixed], axis),
                "halves": jnp.subtract(*jnp.split(x, 2, axis)),
                "cut": jax.lax.slice_in_dim(x, 1, None, 1, axis),
                "running": jnp.cumsum(x, axis),
                "repeated": jnp.repeat(x, 2, axis) if x.ndim < 4 else x.T,
                "chosen": jnp.where(row > 1, x, line),
            }
            results |= {f"{name}_{axis}": y for name, y in along.items()}
        return results | {
            "quotient": fixed / (1 + x * x),
            "compared": jnp.where(x > fixed, x, 0),
            "masked": jnp.where(fixed > 0, x, -x),
            "padded": jnp.pad(x, 1),
            "dense": x @ normal(shape[-1], 3),
        }

    return fn, None, {"inputs": {"x": normal(*shape)}}


# Those of the models below that are tried without --slow.
REPRESENTATIVE = ["rank 2", "rank 4", "masked", "grouped", "decode", "prefill"]
DELEGATED = {
    **{f"rank {n}": functools.partial(assorted, (2, 4, 6, 10)[-n:]) for n in range(1, 5)},
    "mobile": lambda: _initialised(Mobile(), x=normal(1, 3, 32, 32)),
    "vit": lambda: _initialised(ViT(), x=normal(1, 32, 32, 3)),
    "vit of two": lambda: _initialised(ViT(), x=normal(2, 32, 32, 3)),
    "masked": lambda: _initialised(
        Block(), x=normal(1, 6, 32), keep=np.int32([[1, 1, 1, 1, 0, 0]])
    ),
    "grouped": grouped_attention,
    "decode": lambda: decoder_layer(1),
    "prefill": lambda: decoder_layer(4),
}
