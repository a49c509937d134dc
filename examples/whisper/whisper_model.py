"""Whisper in plain JAX, from 16 kHz samples to tokens. Weights keep their checkpoint's names."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

WINDOW, HOP, HEAD_SIZE = 400, 160, 64
END = 50257
# Start of transcript, English, transcribe, no timestamps.
PROMPT = (50258, 50259, 50359, 50363)


def log_mel(samples, filters):
    padded = jnp.pad(samples, WINDOW // 2, "reflect")
    frames = padded[HOP * np.arange(len(samples) // HOP)[:, None] + np.arange(WINDOW)]
    spectrum = jnp.fft.rfft(frames * np.float32(np.hanning(WINDOW + 1)[:-1]))
    levels = jnp.log10(jnp.maximum((spectrum.real**2 + spectrum.imag**2) @ filters.T, 1e-10))
    return (jnp.maximum(levels, levels.max() - 8) + 4) / 4


def dense(p, name, x):
    return x @ p[f"{name}.weight"].T + p.get(f"{name}.bias", 0)


def norm(p, name, x):
    return jax.nn.standardize(x, algorithm="stable") * p[f"{name}.weight"] + p[f"{name}.bias"]


def heads(p, name, x):
    return dense(p, name, x).reshape(len(x), -1, HEAD_SIZE).swapaxes(0, 1)


def keys_and_values(p, name, x):
    return heads(p, f"{name}.k_proj", x), heads(p, f"{name}.v_proj", x)


def attend(p, name, x, keys, values, visible=True):
    scores = heads(p, f"{name}.q_proj", x) * HEAD_SIZE**-0.5 @ keys.mT
    mixed = jax.nn.softmax(jnp.where(visible, scores, -1e4)) @ values
    return dense(p, f"{name}.out_proj", mixed.swapaxes(0, 1).reshape(x.shape))


def feed_forward(p, layer, x):
    hidden = dense(p, f"{layer}.fc1", norm(p, f"{layer}.final_layer_norm", x))
    return x + dense(p, f"{layer}.fc2", jax.nn.gelu(hidden, approximate=False))


def layers(p, side):
    count = sum(name.startswith(f"model.{side}.") and name.endswith("fc1.bias") for name in p)
    return [f"model.{side}.layers.{i}" for i in range(count)]


def encode(p, mel):
    x = mel[None]
    for stride, name in enumerate(["model.encoder.conv1", "model.encoder.conv2"], 1):
        axes = ("NWC", "OIW", "NWC")
        x = lax.conv_general_dilated(x, p[f"{name}.weight"], [stride], [(1, 1)], None, None, axes)
        x = jax.nn.gelu(x + p[f"{name}.bias"], approximate=False)
    x = x[0] + p["model.encoder.embed_positions.weight"]
    for layer in layers(p, "encoder"):
        y, name = norm(p, f"{layer}.self_attn_layer_norm", x), f"{layer}.self_attn"
        x = feed_forward(p, layer, x + attend(p, name, y, *keys_and_values(p, name, y)))
    return norm(p, "model.encoder.layer_norm", x)


def decode(p, audio_kv, caches, token, position):
    table = p["model.decoder.embed_tokens.weight"]
    x, new = (table[token] + p["model.decoder.embed_positions.weight"][position])[None], []
    for layer, audio, cache in zip(layers(p, "decoder"), audio_kv, caches):
        y, name = norm(p, f"{layer}.self_attn_layer_norm", x), f"{layer}.self_attn"
        pairs = zip(cache, keys_and_values(p, name, y))
        new.append([lax.dynamic_update_slice(old, row, (0, position, 0)) for old, row in pairs])
        x += attend(p, name, y, *new[-1], jnp.arange(cache[0].shape[1]) <= position)
        y = norm(p, f"{layer}.encoder_attn_layer_norm", x)
        x = feed_forward(p, layer, x + attend(p, f"{layer}.encoder_attn", y, *audio))
    return (norm(p, "model.decoder.layer_norm", x) @ table.T)[0], new


def transcribe(p, samples, filters, length=96):
    """Greedy tokens for 30 seconds of English. After the last one, `END` fills the rest."""
    audio = encode(p, log_mel(samples, filters))
    audio_kv = [
        keys_and_values(p, f"{layer}.encoder_attn", audio) for layer in layers(p, "decoder")
    ]
    caches = [[jnp.zeros((len(keys), length, HEAD_SIZE))] * 2 for keys, _ in audio_kv]

    def unfinished(state):
        position, tokens, _ = state
        return (position < length - 1) & (tokens[position] != END)

    def step(state):
        position, tokens, caches = state
        logits, caches = decode(p, audio_kv, caches, tokens[position], position)
        # The tokens beyond `END` are languages, tasks and timestamps.
        token = jnp.where(
            position < len(PROMPT) - 1, tokens[position + 1], logits[: END + 1].argmax()
        )
        return position + 1, tokens.at[position + 1].set(token), caches

    tokens = jnp.array([*PROMPT, *[END] * (length - len(PROMPT))])
    return {"tokens": lax.while_loop(unfinished, step, (0, tokens, caches))[1]}
