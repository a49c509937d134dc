"""Tiny decoders with each kind of cache. Each function returns a step, its params and its cache."""

from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from flax import nnx

VOCAB, WIDTH, HEADS, KV_HEADS, HEAD, LAYERS = 320, 64, 4, 2, 16, 2


class Model(NamedTuple):
    step: object
    params: object
    cache: object


def byte_tokenizer(folder, vocab=VOCAB):
    """Writes a tokenizer.json with a token for each byte, and words that no text produces."""
    from tokenizers import Tokenizer, decoders, models, pre_tokenizers

    pieces = sorted(pre_tokenizers.ByteLevel.alphabet()) + [f"w{i}" for i in range(vocab - 256)]
    made = Tokenizer(models.BPE({piece: i for i, piece in enumerate(pieces)}, []))
    made.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    made.decoder = decoders.ByteLevel()
    made.save(str(path := folder / "tokenizer.json"))
    return path


def weights(dtype=np.float32, layers=LAYERS):
    rng, shared = np.random.default_rng(0), KV_HEADS * HEAD

    def matrix(rows, columns):
        return (rng.standard_normal((rows, columns)) / rows**0.5).astype(dtype)

    sizes = {"q": WIDTH, "k": shared, "v": shared, "o": WIDTH, "up": WIDTH, "down": WIDTH}
    blocks = [{name: matrix(WIDTH, n) for name, n in sizes.items()} for _ in range(layers)]
    return {"embed": np.ascontiguousarray(matrix(WIDTH, VOCAB).T), "layers": blocks}


def norm(x):
    return x * jax.lax.rsqrt(jnp.mean(x * x, -1, keepdims=True) + 1e-5)


def rotated(x, positions):
    angles = positions[..., None, None] * np.float32(1e4 ** (-np.arange(0, HEAD, 2) / HEAD))
    (a, b), cos, sin = jnp.split(x, 2, -1), jnp.cos(angles), jnp.sin(angles)
    return jnp.concatenate([a * cos - b * sin, b * cos + a * sin], -1).astype(x.dtype)


def block(p, x, positions, mix):
    """One layer. `mix(q, k, v)`, on arrays [1, T, heads, HEAD], gives its result and its cache."""
    q, k, v = ((norm(x) @ p[name]).reshape(*x.shape[:2], -1, HEAD) for name in "qkv")
    mixed, cache = mix(rotated(q, positions), rotated(k, positions), v)
    x += mixed.reshape(x.shape) @ p["o"]
    return x + jax.nn.silu(norm(x) @ p["up"]) @ p["down"], cache


def from_mixer(mixer, layer_cache, dtype=np.float32):
    """A decoder whose layers mix tokens by `mixer(cache, positions[T], q, k, v)`."""

    def step(params, cache, tokens, positions):
        x, new = jnp.asarray(params["embed"])[tokens], []
        for p, old in zip(params["layers"], cache):
            x, kept = block(p, x, positions, lambda *qkv, old=old: mixer(old, positions[0], *qkv))
            new.append(kept)
        return norm(x) @ params["embed"].T, new

    return Model(step, weights(dtype), [layer_cache] * LAYERS)


def attend(q, k, v, visible):
    return jax.nn.dot_product_attention(q, k, v, mask=visible[None, None])


def rows(length, dtype=np.float32):
    return np.zeros((1, length, KV_HEADS, HEAD), dtype)


class KeysAndValues(NamedTuple):
    k: object
    v: object


def write_and_attend(old, positions, q, k, v):
    new = [jax.lax.dynamic_update_slice_in_dim(*xs, positions[0], 1) for xs in zip(old, (k, v))]
    visible = jnp.arange(old.k.shape[1]) <= positions[:, None]
    return attend(q, *new, visible), KeysAndValues(*new)


def plain(context=64, dtype=np.float32):
    """Keys and values [1, context, heads, size], written by dynamic_update_slice."""
    empty = KeysAndValues(rows(context, dtype), rows(context, dtype))
    return from_mixer(write_and_attend, empty, dtype)


def counted(context=64):
    """With a counter of its own, a mask of the rows in use, and each row's position or -1."""

    def mixer(old, positions, q, k, v):
        at = old["index"] + jnp.arange(len(positions))
        new = {"k": old["k"].at[:, at].set(k), "v": old["v"].at[:, at].set(v)}
        new |= {"used": old["used"].at[at].set(True), "at": old["at"].at[at].set(positions)}
        visible = new["used"] & (new["at"] >= 0) & (new["at"] <= positions[:, None])
        return attend(q, new["k"], new["v"], visible), new | {"index": at[-1] + 1}

    flags = {"used": np.zeros(context, bool), "at": np.full(context, -1, np.int32)}
    return from_mixer(mixer, {"k": rows(context), "v": rows(context), "index": 0, **flags})


def scanned(context=64):
    """lax.scan over stacked weights and a stacked cache."""

    def step(params, cache, tokens, positions):
        def layer(x, own):
            return block(
                own[0], x, positions, lambda *xs: write_and_attend(own[1], positions[0], *xs)
            )

        x = jnp.asarray(params["embed"])[tokens]
        x, cache = jax.lax.scan(layer, x, (params["layers"], cache))
        return norm(x) @ params["embed"].T, cache

    _, params, cache = plain(context)
    stacked = (jax.tree.map(lambda *xs: np.stack(xs), *x) for x in (params["layers"], cache))
    return Model(step, params | {"layers": next(stacked)}, next(stacked))


def sliding(window=24, write_first=False):
    """A ring buffer. If it is written before it is read, it is right only for one token."""

    def mixer(old, positions, q, k, v):
        slots, parts = positions % window, {"k": k, "v": v, "at": positions[None]}
        new = {name: old[name].at[:, slots].set(x) for name, x in parts.items()}
        seen = new if write_first else {n: jnp.concatenate([old[n], parts[n]], 1) for n in parts}
        ago = positions[:, None] - seen["at"]
        return attend(q, seen["k"], seen["v"], (seen["at"] >= 0) & (ago >= 0) & (ago < window)), new

    empty = {"k": rows(window), "v": rows(window), "at": np.full((1, window), -1, np.int32)}
    return from_mixer(mixer, empty)


def recurrent():
    """Linear attention, whose state is one matrix a head and starts as the identity."""

    def mixer(old, positions, *qkv):
        def one(state, qkv):
            q, k, v = qkv
            state = 0.9 * state + 0.1 * k[:, :, None] * v[:, None, :]
            return state, q.reshape(KV_HEADS, -1, HEAD) @ state

        state, mixed = jax.lax.scan(one, old, tuple(x[0] for x in qkv))
        return mixed, state

    return from_mixer(mixer, np.tile(np.eye(HEAD, dtype=np.float32), (KV_HEADS, 1, 1)))


class NnxDecoder(nnx.Module):
    def __init__(self, context, rngs):
        self.embed = nnx.Embed(VOCAB, WIDTH, rngs=rngs)
        self.place = nnx.Embed(context, WIDTH, rngs=rngs)
        self.norm = nnx.LayerNorm(WIDTH, rngs=rngs)
        self.attention = nnx.MultiHeadAttention(HEADS, WIDTH, decode=True, rngs=rngs)
        self.attention.init_cache((1, context, WIDTH))
        self.head = nnx.Linear(WIDTH, VOCAB, rngs=rngs)

    def __call__(self, tokens, positions):
        x = self.embed(tokens) + self.place(positions)
        return self.head(x + self.attention(self.norm(x)))


def in_nnx(context=64):
    """nnx.MultiHeadAttention(decode=True), which takes one token at a time."""
    structure, cache, params = nnx.split(NnxDecoder(context, nnx.Rngs(0)), nnx.Cache, ...)

    def step(params, cache, tokens, positions):
        model = nnx.merge(structure, cache, params)
        return model(tokens, positions), nnx.state(model, nnx.Cache)

    return Model(step, params, cache)


def from_transformers(model, context=64):
    def step(params, cache, tokens, positions):
        mask = jnp.ones((1, context), np.int32)
        out = model(tokens, mask, positions, params=params, past_key_values=cache)
        return out.logits, out.past_key_values

    return Model(step, model.params, model.init_cache(1, context))


def in_transformers(family, context=64, dtype=np.float32):
    """Hugging Face's Flax "GPT2", "Llama", "Gemma" or "Mistral", with random weights."""
    import transformers

    sizes = {"hidden_size": WIDTH, "num_hidden_layers": LAYERS, "num_attention_heads": HEADS}
    sizes |= {"max_position_embeddings": context, "vocab_size": VOCAB, "initializer_range": 0.15}
    if family != "GPT2":
        sizes |= {"intermediate_size": WIDTH, "num_key_value_heads": KV_HEADS, "head_dim": HEAD}
    config = getattr(transformers, f"{family}Config")(**sizes, sliding_window=24)
    name = "FlaxGPT2LMHeadModel" if family == "GPT2" else f"Flax{family}ForCausalLM"
    return from_transformers(getattr(transformers, name)(config, dtype=dtype), context)
