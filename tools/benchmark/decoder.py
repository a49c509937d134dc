"""Time SmolLM2-135M on LiteRT beside `jax.jit` and llama.cpp: a decoded token, and a prefill.

    python -m tools.benchmark decoder --llama-cpp BIN
    python -m tools.benchmark decoder --context 4096 --precision dynamic

`--llama-cpp` names the folder of its programs, and needs the `gguf` package. Weights are rounded
without calibration and without a budget, which change the numbers and hardly the work.
"""

import functools
import json
import os
import statistics
import subprocess
from pathlib import Path

import generate
import numpy as np
from smollm2_model import pretrained

import jax2tf

from .tables import print_header, print_row
from .timing import milliseconds

PROMPT, THREADS = 128, os.cpu_count()
PEERS = {"float32": "F32", "dynamic": "Q8_0", "int4": "Q4_0"}
GGUF_NAMES = {
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    "o_proj": "attn_output",
    **{f"{name}_proj": f"attn_{name}" for name in "qkv"},
    **{f"{name}_proj": f"ffn_{name}" for name in ("gate", "up", "down")},
}


def median_ms(run, count):
    """The median time of `run(1)` to `run(count)`, after `run(0)` to warm up."""
    return statistics.median([milliseconds(run, number) for number in range(count + 1)][1:])


def time_decoder(size, call):
    (whole,) = generate.chunks(range(PROMPT))
    token = median_ms(lambda n: call("decode", generate.step(n, PROMPT + n)), 60)
    return size, token, median_ms(lambda _: call("prefill", whole), 3)


def bandwidth():
    """The bytes a millisecond at which a matrix far larger than any cache multiplies a vector."""
    matrix, vector = np.ones((2**17, 2**11), np.float32), np.ones(2**11, np.float32)
    return matrix.nbytes / median_ms(lambda _: matrix @ vector, 7)


def write_gguf(model, path):
    """Writes a file fit only for timing: it has no vocabulary, and its keys are out of order."""
    import gguf

    config, file = model.config, gguf.GGUFWriter(path, "llama")
    file.add_vocab_size(config.vocab_size)
    file.add_tokenizer_model("no_vocab")
    file.add_context_length(8192)
    file.add_block_count(config.num_hidden_layers)
    file.add_embedding_length(config.hidden_size)
    file.add_feed_forward_length(config.intermediate_size)
    file.add_head_count(config.num_attention_heads)
    file.add_head_count_kv(config.num_key_value_heads)
    file.add_layer_norm_rms_eps(config.rms_norm_eps)
    arrays = {"token_embd": model.embed_tokens.embedding, "output_norm": model.norm.scale}
    for number, layer in enumerate(model.layers):
        for own, name in GGUF_NAMES.items():
            part = getattr(layer, own)
            arrays[f"blk.{number}.{name}"] = part.scale if "norm" in own else part.kernel[...].T
    for name, array in arrays.items():
        file.add_tensor(f"{name}.weight", np.ascontiguousarray(array[...]))
    file.write_header_to_file()
    file.write_kv_data_to_file()
    file.write_tensors_to_file()
    file.close()


def time_llama_cpp(programs, folder, kind):
    def run(name, *arguments):
        command = [programs / name, *map(str, arguments)]
        return subprocess.run(command, check=True, capture_output=True, text=True).stdout

    if kind != "F32":
        run("llama-quantize", folder / "F32.gguf", folder / f"{kind}.gguf", kind)
    sizes = ["-p", PROMPT, "-n", PROMPT, "-r", 2, "-t", THREADS]
    prefill, decode = json.loads(
        run("llama-bench", "-m", folder / f"{kind}.gguf", *sizes, "-o", "json")
    )
    return decode["model_size"], 1e3 / decode["avg_ts"], PROMPT * 1e3 / prefill["avg_ts"]


def contenders(model, options, folder):
    """Yields labels, each with a function that gives the size, a token's time and a prefill's."""
    for precision in options.precision:
        recipe = None if precision == "float32" else jax2tf.Recipe(precision, budget=10)
        path = folder / f"{precision}.tflite"
        size = generate.export(model, path, options.context, quantize=recipe).size_bytes
        if precision == "float32":
            call = generate.in_jax(model, options.context)
            yield "`jax.jit`", functools.partial(time_decoder, size, call)
        call = generate.in_export(path, THREADS)
        yield f"LiteRT, {precision}", functools.partial(time_decoder, size, call)
        if options.llama_cpp:
            where = options.llama_cpp, folder, PEERS[precision]
            yield f"llama.cpp, {PEERS[precision]}", functools.partial(time_llama_cpp, *where)


def add_arguments(parser):
    parser.add_argument("--llama-cpp", type=Path, help="the folder of its programs")
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--precision", nargs="+", choices=PEERS, default=list(PEERS))
    parser.add_argument("--rounds", type=int, default=3)


def run(options, folder):
    generate.CHUNK, model = PROMPT, pretrained()
    if options.llama_cpp:
        write_gguf(model, folder / "F32.gguf")
    timers = dict(contenders(model, options, folder))
    # In rounds, since a shared machine's speed drifts.
    rounds = [(bandwidth(), [time() for time in timers.values()]) for _ in range(options.rounds)]
    rate = max(rate for rate, _ in rounds)
    print(f"Memory reads at {rate / 1e6:.0f} GB/s")
    print_header("MB", "token, ms", "share of bandwidth", "prefill, ms")
    medians = np.median([figures for _, figures in rounds], axis=0)
    for label, (size, token, prefill) in zip(timers, medians):
        share = size / token / rate
        print_row(label, f"{size / 1e6:.0f}", f"{token:.1f}", f"{share:.0%}", f"{prefill:.0f}")
