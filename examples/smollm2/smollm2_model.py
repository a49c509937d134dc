"""SmolLM2, a Llama-style decoder, in Flax NNX, for one sequence with a cache of keys and values."""

import dataclasses
import json
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx
from huggingface_hub import snapshot_download
from safetensors import safe_open

NAME = "HuggingFaceTB/SmolLM2-135M-Instruct"


@dataclasses.dataclass(frozen=True)
class Config:
    """The model's sizes, named as in the checkpoint's config.json."""

    vocab_size: int
    hidden_size: int
    intermediate_size: int
    num_hidden_layers: int
    num_attention_heads: int
    num_key_value_heads: int
    rope_theta: float = 10000.0
    rms_norm_eps: float = 1e-5

    @property
    def head_size(self):
        return self.hidden_size // self.num_attention_heads


def rotated(x, angles):
    a, b = jnp.split(x, 2, -1)
    cos, sin = jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1)


class Layer(nnx.Module):
    def __init__(self, config, rngs):
        width, hidden = config.hidden_size, config.intermediate_size
        shared = config.num_key_value_heads * config.head_size

        def dense(inputs, outputs):
            return nnx.Linear(inputs, outputs, use_bias=False, rngs=rngs)

        self.input_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.q_proj, self.o_proj = dense(width, width), dense(width, width)
        self.k_proj, self.v_proj = dense(width, shared), dense(width, shared)
        self.post_attention_layernorm = nnx.RMSNorm(width, epsilon=config.rms_norm_eps, rngs=rngs)
        self.gate_proj, self.up_proj = dense(width, hidden), dense(width, hidden)
        self.down_proj = dense(hidden, width)

    def __call__(self, x, cache, start, angles, visible):
        (groups, context, size), count = cache["k"].shape, len(x)
        y = self.input_layernorm(x)
        q, k, v = (
            project(y).reshape(count, -1, size).swapaxes(0, 1)
            for project in (self.q_proj, self.k_proj, self.v_proj)
        )
        k = jax.lax.dynamic_update_slice(cache["k"], rotated(k, angles), (0, start, 0))
        v = jax.lax.dynamic_update_slice(cache["v"], v, (0, start, 0))
        # The heads that share a key become extra rows of one matmul.
        q = (rotated(q, angles) * size**-0.5).reshape(groups, -1, size)
        scores = jnp.where(visible, (q @ k.mT).reshape(-1, count, context), -1e4)
        mixed = jax.nn.softmax(scores).reshape(groups, -1, context) @ v
        x += self.o_proj(mixed.reshape(-1, count, size).swapaxes(0, 1).reshape(count, -1))
        y = self.post_attention_layernorm(x)
        return x + self.down_proj(jax.nn.silu(self.gate_proj(y)) * self.up_proj(y)), {
            "k": k,
            "v": v,
        }


class SmolLM2(nnx.Module):
    def __init__(self, config, rngs):
        self.config = config
        self.embed_tokens = nnx.Embed(config.vocab_size, config.hidden_size, rngs=rngs)
        self.layers = nnx.List([Layer(config, rngs) for _ in range(config.num_hidden_layers)])
        self.norm = nnx.RMSNorm(config.hidden_size, epsilon=config.rms_norm_eps, rngs=rngs)

    def empty_cache(self, context):
        shape = (self.config.num_key_value_heads, context, self.config.head_size)
        return [{side: np.zeros(shape, np.float32) for side in "kv"} for _ in self.layers]

    def step(self, cache, tokens, positions):
        """The logits [1, T, vocabulary] after `tokens` [1, T], and the new cache."""
        (_, context, size), places = cache[0]["k"].shape, positions.T
        angles = places * np.float32(self.config.rope_theta ** (-np.arange(0, size, 2) / size))
        visible = jnp.arange(context) <= places
        x, new = self.embed_tokens(tokens[0]), []
        for layer, old in zip(self.layers, cache):
            x, kept = layer(x, old, positions[0, 0], angles, visible)
            new.append(kept)
        return self.embed_tokens.attend(self.norm(x))[None], new


def download():
    return Path(snapshot_download(NAME, allow_patterns=["*.json", "model.safetensors"]))


def with_weights(config, weight):
    """A model whose arrays come from `weight(path, shape)`, with no random initialisation."""
    structure, state = nnx.split(nnx.eval_shape(lambda: SmolLM2(config, nnx.Rngs(0))))
    for path, variable in nnx.to_flat_state(state):
        variable.set_value(jnp.asarray(weight(path, variable.shape), jnp.float32))
    return nnx.merge(structure, state)


def pretrained():
    """The trained model, converted from bfloat16 to float32."""
    folder = download()
    settings = json.loads((folder / "config.json").read_text())
    config = Config(*(settings[field.name] for field in dataclasses.fields(Config)))
    with safe_open(folder / "model.safetensors", "numpy") as file:
        names = {name.replace("self_attn.", "").replace("mlp.", ""): name for name in file.keys()}  # noqa: SIM118

        def weight(path, shape):
            array = file.get_tensor(names[".".join(["model", *map(str, path[:-1]), "weight"])])
            return array.T if path[-1] == "kernel" else array

        return with_weights(config, weight)
