"""Measure SmolLM2-135M on LiteRT and ONNX Runtime beside llama.cpp: size, perplexity and speed.

    python -m tools.benchmark decoder --llama-cpp BIN --keep FOLDER

`--llama-cpp` names the folder of its programs, built for this CPU, and needs the `gguf` package.
An export takes minutes, so `--keep` names a folder whose files are used again.
"""

import contextlib
import functools
import itertools
import json
import os
import re
import subprocess
import time
from pathlib import Path
from pydoc_data.topics import topics

import numpy as np
from smollm2_model import SmolLM2, download, pretrained

import jax2tf
from jax2tf.language import generation

from .tables import print_header, print_row
from .timing import milliseconds

TEXT = "\n".join(topics.values())
# The start of Python's manual is scored, and a later part calibrates.
SCORED, EXAMPLES, STRETCHES = TEXT[:50_000], [TEXT[50_000:60_000]], 6
SHORT, LONG, PROMPT, FAR, TOKENS = 256, 4096, 128, 2000, 32
RUNTIMES = {"tflite": "LiteRT", "onnx": "ONNX Runtime"}
PEERS = {"float32": "F32", "dynamic": "Q8_0", "int4": "Q4_0"}
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def perplexity(decoder, tokens):
    """On the second half of each stretch of 256 tokens, as llama.cpp counts it."""
    losses = []
    for text in np.reshape(tokens[: STRETCHES * SHORT], (STRETCHES, SHORT)):
        decoder.reset()
        decoder.prefill(text[: SHORT // 2])
        for token, following in itertools.pairwise(text[SHORT // 2 :]):
            logits = decoder.decode(token)
            losses.append(np.logaddexp.reduce(logits, dtype=float) - logits[following])
    return np.exp(np.mean(losses))


def exported(model, folder, to, precision, context):
    path = folder / (f"{precision}-{context}" + (".tflite" if to == "tflite" else f"-{to}"))
    if not path.exists():
        options = {"cache": model().empty_cache(context), "tokenizer": download(), "to": to}
        if precision != "float32":
            options |= {"quantize": precision, "examples": EXAMPLES}
        jax2tf.export_language_model(SmolLM2.step, model(), path, **options)
    return path


def ours(paths, stack):
    """The size, the perplexity, and a function that times a prefill and the three tokens."""
    short, long = (stack.enter_context(generation.open_model(path)) for path in paths)
    tokens = generation.read_export(paths[0])[2].encode(SCORED)
    long.prefill(tokens[:FAR])

    def token(decoder, start):
        decoder.position = start - 1
        times = [milliseconds(decoder.decode, x) for x in tokens[start - 1 : start + TOKENS]]
        return np.mean(times[1:])

    def prefill():
        short.reset()
        return milliseconds(short.prefill, tokens[:PROMPT])

    def times():
        prefill()  # llama.cpp warms up too.
        return prefill(), token(short, PROMPT), token(long, PROMPT), token(long, FAR)

    size = sum(x.stat().st_size for x in [paths[0], *paths[0].glob("*")] if x.is_file())
    return size, perplexity(short, tokens), times


def write_gguf(model, path):
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    bpe = json.loads((download() / "tokenizer.json").read_text())["model"]
    file.add_tokenizer_model("gpt2")
    file.add_tokenizer_pre("smollm")
    file.add_token_list(sorted(bpe["vocab"], key=bpe["vocab"].get))
    file.add_token_merges(bpe["merges"])
    file.add_add_bos_token(False)
    file.add_context_length(LONG)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    file.add_rope_freq_base(config.rope_theta)
    arrays = {"token_embd": model.embed_tokens.embedding, "output_norm": model.norm.scale}
    for (number, layer), (own, name) in itertools.product(
        enumerate(model.layers), GGUF_NAMES.items()
    ):
        part = getattr(layer, own)
        array = part.scale if "norm" in own else np.asarray(part.kernel[...]).T
        if own in (
            "q_proj",
            "k_proj",
        ):  # It rotates adjacent features, and the model a head's halves.
            rows = np.arange(len(array)).reshape(-1, 2, config.head_size // 2)
            array = array[rows.swapaxes(1, 2).ravel()]
        arrays[f"blk.{number}.{name}"] = array
    for name, array in arrays.items():
        file.add_tensor(f"{name}.weight", np.ascontiguousarray(array[...]))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def llama_cpp(model, folder, programs, kind):
    """As `ours`. Its benchmark sizes the cache to the conversation, so one time is missing."""
    whole, path, text = folder / "F32.gguf", folder / f"{kind}.gguf", folder / "scored.txt"

    def run(name, *arguments):
        command = [programs / f"llama-{name}", *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True)

    def bench(*sizes):
        done = run("bench", "-m", path, "-t", os.cpu_count(), "-r", 1, "-o", "json", *sizes)
        return [each["avg_ns"] / 1e6 for each in json.loads(done.stdout)]

    def times():
        near, far = bench("-p", 0, "-n", TOKENS, "-d", f"{PROMPT},{FAR}")
        return *bench("-p", PROMPT, "-n", 0), near / TOKENS, np.nan, far / TOKENS

    if not whole.exists():
        write_gguf(model(), whole)
    if not path.exists():
        run("quantize", whole, path, kind)
    text.write_text(SCORED)
    done = run(
        "perplexity",
        "-m",
        path,
        "-f",
        text,
        "-c",
        SHORT,
        "--chunks",
        STRETCHES,
        "-t",
        os.cpu_count(),
    )
    score = re.search(r"PPL = ([\d.]+)", done.stdout + done.stderr)[1]
    return path.stat().st_size, float(score), times


def print_results(contenders, rounds):
    """One precision's rows. A ratio is to llama.cpp, or in the long cache to the short one."""
    samples = {label: [] for label in contenders}
    for _ in range(rounds):  # In turns, since a shared machine's speed drifts.
        for label, (_, _, times) in contenders.items():
            time.sleep(0.1)  # The threads of the last runtime spin for a while.
            samples[label].append(times())
    peer = next((x for label, x in samples.items() if "llama" in label), np.nan)
    for label, (size, score, _) in contenders.items():
        own = np.array(samples[label])
        ratios = own / (np.nan if "llama" in label else peer)
        ratios[:, 2] = own[:, 2] / own[:, 1]
        cells = (
            f"{ms:.1f} ({ratio:.2f})".replace("(nan)", "").replace("nan", "").strip()
            for ms, ratio in zip(np.median(own, 0), np.median(ratios, 0))
        )
        print_row(label, f"{size / 1e6:.0f}", f"{score:.2f}", *cells)


def add_arguments(parser):
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--keep", type=Path, help="a folder for the exports")
    parser.add_argument("--to", nargs="+", choices=RUNTIMES, default=list(RUNTIMES))
    parser.add_argument("--precision", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)


def run(options, folder):
    folder, model = options.keep or folder, functools.cache(pretrained)
    folder.mkdir(parents=True, exist_ok=True)
    tokens = [f"token, cache of {SHORT}", f"token, cache of {LONG:,}", f"token {FAR:,}"]
    print_header("MB", "perplexity", f"prefill of {PROMPT}", *tokens)
    for precision in options.precision:
        with contextlib.ExitStack() as stack:
            contenders = {}
            for to in options.to:
                paths = [exported(model, folder, to, precision, size) for size in (SHORT, LONG)]
                contenders[f"{RUNTIMES[to]}, {precision}"] = ours(paths, stack)
            if options.llama_cpp:
                kind = PEERS[precision]
                contenders[f"llama.cpp, {kind}"] = llama_cpp(model, folder, options.llama_cpp, kind)
            print_results(contenders, options.rounds)
