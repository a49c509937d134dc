"""Train a streaming keyword spotter, and run it on TFLite Micro in integers.

The export takes 20 ms of 16-bit samples at a time, and computes their spectrogram itself.
eSpeak NG (`apt install espeak-ng`) synthesises the speech, with other voices for the test.
"""

import argparse
import re
import shutil
import subprocess

import jax
import jax.numpy as jnp
import numpy as np
import optax
from scipy import signal
from tflite_micro import runtime

import jax2tf

WORDS = ["(other)", "yes", "no", "up", "down", "left", "right", "stop", "go"]
OTHER_WORDS = ["bed", "bird", "cat", "dog", "happy", "house", "seven", "three", "tree", "wow"]
ACCENTS = ["en-us", "en-gb", "en-gb-scotland", "en-029"]
RATE, HOP, WINDOW, BANDS, WIDTH = 16000, 320, 400, 32, 48
# How many frames back each layer looks. Together they hear 0.8 s.
DILATIONS = (1, 2, 4, 8, 16, 8)


def mel_filters():
    edges = 700 * (np.geomspace(1 + 100 / 700, 1 + 7600 / 700, BANDS + 2) - 1)
    hertz = np.fft.rfftfreq(WINDOW, 1 / RATE)
    filters = np.stack([np.interp(hertz, edges[i : i + 3], [0, 1, 0]) for i in range(BANDS)], 1)
    return np.float32(filters / filters.sum(0))


def spectrogram(frames):
    """Of magnitudes, since powers would span more than 16 bits."""
    magnitudes = jnp.abs(jnp.fft.rfft(frames * np.float32(np.hanning(WINDOW) / 32768)))
    return jnp.log(magnitudes @ mel_filters() + 0.01) / 1.5 + 1.5


def network(params, pasts, x):
    """Causal convolutions over [batch, frames, bands]. Each keeps the frames that it will need."""
    x, kept = jax.nn.relu(x @ params["first"]), []
    for (w, bias), past, gap in zip(params["layers"], pasts, DILATIONS):
        window = jnp.concatenate([past, x], 1)
        x = x + jax.nn.relu(jnp.concatenate([window[:, :-gap], x], -1) @ w + bias)
        kept.append(window[:, -gap:])
    return x @ params["last"], kept


def step(params, state, samples):
    frame = jnp.concatenate([state["samples"], samples.astype(jnp.float32)])
    logits, pasts = network(params, state["pasts"], spectrogram(frame)[None, None])
    outputs = {"word": logits[0].argmax(-1), "logits": logits[0]}
    return outputs, {"samples": frame[HOP:], "pasts": pasts}


def silence(batch):
    return [np.zeros((batch, gap, WIDTH), np.float32) for gap in DILATIONS]


def say(word, voice, rng):
    options = ["-v", f"{rng.choice(ACCENTS)}+{voice}", "-s", str(rng.integers(140, 220))]
    options += ["-p", str(rng.integers(25, 75)), "--stdout"]
    wave = subprocess.run(["espeak-ng", *options, word], capture_output=True, check=True).stdout
    x = np.frombuffer(wave[44:], np.int16).astype(np.float32)  # After the header.
    loud = np.flatnonzero(abs(x) > 0.01 * abs(x).max())
    return signal.resample_poly(x[loud[0] : loud[-1]] / abs(x).max(), RATE, 22050)[: RATE * 3 // 4]


def clips(voices, repeats, rng):
    """Seconds of noise that end in a word, and for each frame its class, or -1 within the word."""
    audio, targets, ends = [], [], HOP * np.arange(1, RATE // HOP + 1)
    for voice in voices:
        for word in [*WORDS[1:], *rng.choice(OTHER_WORDS, 3)]:
            speech, label = say(word, voice, rng), WORDS.index(word) if word in WORDS else 0
            for _ in range(repeats):
                x = signal.lfilter([1], [1, -rng.uniform(0, 0.95)], rng.normal(size=RATE))
                x *= speech.std() / x.std() * 10 ** -rng.uniform(0.5, 1.5)  # 10 to 30 dB below.
                end = RATE - rng.integers(RATE // 6)
                x[end - len(speech) : end] += speech
                audio.append(x / abs(x).max() * 32767 * 10 ** -rng.uniform(0, 1.2))  # Over 24 dB.
                early = np.where(ends < end - 0.7 * len(speech), 0, -1)
                targets.append(np.where(ends >= end, label, early))
    order = rng.permutation(len(audio))
    return np.int16(audio)[order], np.int32(targets)[order]


def train(audio, targets, steps, rng):
    def weights(*shape):
        return np.float32(rng.normal(size=shape) / np.sqrt(2 * shape[0]))

    params = {"first": weights(BANDS, WIDTH), "last": weights(WIDTH, len(WORDS))}
    params["layers"] = [(weights(2 * WIDTH, WIDTH), jnp.zeros(WIDTH)) for _ in DILATIONS]
    optimiser = optax.adamw(optax.cosine_onecycle_schedule(steps, 5e-3), weight_decay=0.1)
    padded = np.pad(audio, [(0, 0), (WINDOW - HOP, 0)])
    frames = np.lib.stride_tricks.sliding_window_view(padded, WINDOW, 1)[:, ::HOP]
    features = np.array(list(map(jax.jit(spectrogram), frames)))

    def loss(params, x, targets):
        # As one stream, so that each word follows another and not only silence.
        logits, _ = network(params, silence(1), x.reshape(1, -1, BANDS))
        losses = optax.softmax_cross_entropy_with_integer_labels(logits[0], targets.ravel().clip(0))
        # Few frames follow a word, so those count for more.
        return jnp.average(losses, weights=jnp.where(targets > 0, 8, targets == 0).ravel())

    @jax.jit
    def update(params, moments, x, targets):
        updates, moments = optimiser.update(jax.grad(loss)(params, x, targets), moments, params)
        return optax.apply_updates(params, updates), moments

    moments = optimiser.init(params)
    for batch in rng.integers(len(audio), size=(steps, 32)):
        params, moments = update(params, moments, features[batch], targets[batch])
    return params


def listen_on_micro(report, chunks):
    """As firmware would: the state starts as zero bytes, and is passed on as it comes."""
    micro = runtime.Interpreter.from_file(
        str(report.path / "model.tflite"), arena_size=report.memory["ram"]["bytes"]
    )
    inputs, outputs = map(list, report.signatures["serving_default"].values())
    links = {inputs.index(x["input"]): outputs.index(x["output"]) for x in report.state.values()}
    details = {place: micro.get_input_details(place) for place in links}
    state = {place: np.zeros(x["shape"], x["dtype"]) for place, x in details.items()}
    for samples in chunks:
        for place, x in {inputs.index("samples"): samples, **state}.items():
            micro.set_input(x, place)
        micro.invoke()
        state = {place: micro.get_output(source).copy() for place, source in links.items()}
        yield micro.get_output(outputs.index("word")).item()


def main(arguments=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("-o", "--output", default="out/keywords")
    parser.add_argument("--steps", type=int, default=4000, help="training steps")
    options = parser.parse_args(arguments)
    if not shutil.which("espeak-ng"):
        parser.error("the speech comes from eSpeak NG; install it, as with `apt install espeak-ng`")

    rng = np.random.default_rng(0)
    listed = subprocess.check_output(["espeak-ng", "--voices=variant"], text=True)
    voices = rng.permutation(sorted(re.findall(r"!v/(\w+) *$", listed, re.MULTILINE)))
    audio, targets = clips(voices[20:], 6, rng)
    params = train(audio, targets, options.steps, rng)

    state = {"samples": np.zeros(WINDOW - HOP, np.float32), "pasts": silence(1)}
    report = jax2tf.export(
        step,
        params,
        options.output,
        to="micro",
        inputs={"samples": f"int16[{HOP}]"},
        state=state,
        explicit_state=True,  # An Ethos-U55 has no variables.
        examples=[{"samples": x} for x in audio[:42].reshape(-1, HOP)],
        quantize=jax2tf.Recipe("int16", integer_io=True),
        labels={"word": WORDS},
        max_ram="64kB",
        overwrite=True,
    )
    print(report)

    audio, targets = clips(voices[:20], 3, rng)
    chunks = audio.reshape(-1, HOP)
    _, in_jax = jax.lax.scan(lambda state, x: step(params, state, x)[::-1], state, chunks)
    for name, words in {"JAX": in_jax["word"], "Micro": [*listen_on_micro(report, chunks)]}.items():
        accuracy = np.mean(np.reshape(words, targets.shape)[:, -1] == targets[:, -1])
        print(f"{name}: {accuracy:.1%} of {len(audio)} words by voices that it has not heard")


if __name__ == "__main__":
    main()
