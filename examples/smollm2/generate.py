"""Export SmolLM2 with `prefill` and `decode` over one cache, and ask the export a question."""

import argparse
import itertools
from pathlib import Path

import jax
import numpy as np
from flax import nnx
from smollm2_model import download, pretrained
from tokenizers import Tokenizer

import jax2tf

CHUNK, END_OF_TURN = 32, 2
SYSTEM = "<|im_start|>system\nYou are a helpful assistant.<|im_end|>\n"
QUESTIONS = [
    "Write a short story about a lighthouse keeper.",
    "How do vaccines work?",
    "Write a Python function that tests whether a number is prime.",
    "What should I see on a weekend in Rome?",
    "Draft a polite email that moves a meeting to Thursday.",
    "What is 12 times 14, and how do you work it out?",
    "Give me a simple recipe for pancakes.",
    "Why did the Roman Empire fall?",
]


def prompt_for(tokenizer, question):
    turn = f"<|im_start|>user\n{question}<|im_end|>\n<|im_start|>assistant\n"
    return tokenizer.encode(SYSTEM + turn).ids


def chunks(tokens):
    """Yields the inputs of the `prefill` calls that read these tokens."""
    for start in range(0, len(tokens), CHUNK):
        part = np.int32(tokens[start : start + CHUNK])
        padded = np.pad(part, (0, CHUNK - len(part)))
        yield {"tokens": padded, "start": np.int32(start), "length": np.int32(len(part))}


def step(token, position):
    return {"token": np.int32([token]), "position": np.int32(position)}


def greedy(call, prompt):
    """Yields tokens for ever. `call(signature, inputs)` gives logits, and keeps the cache."""
    logits = [call("prefill", inputs) for inputs in chunks(prompt)][-1]
    for position in itertools.count(len(prompt)):
        yield (token := int(np.argmax(logits)))
        logits = call("decode", step(token, position))


def in_jax(model, context):
    (structure, weights), cache = nnx.split(model), model.empty_cache(context)

    def run(name, weights, cache, inputs):
        return getattr(nnx.merge(structure, weights), name)(cache, **inputs)

    jitted = jax.jit(run, static_argnums=0, donate_argnums=2)

    def call(name, inputs):
        nonlocal cache
        outputs, cache = jitted(name, weights, cache, inputs)
        return np.asarray(outputs["logits"])

    return call


def in_export(path, threads=None):
    if path.suffix == ".tflite":
        from ai_edge_litert.interpreter import Interpreter

        interpreter = Interpreter(str(path), num_threads=threads)
        signatures = {
            name: interpreter.get_signature_runner(name) for name in ("prefill", "decode")
        }
    else:
        import tensorflow as tf

        signatures = (loaded := tf.saved_model.load(path)).signatures
        signatures = {
            name: lambda name=name, **xs: loaded.signatures[name](**xs) for name in signatures
        }
    return lambda name, inputs: np.asarray(
        signatures[name](**{key: np.asarray(x) for key, x in inputs.items()})["logits"]
    )


def calibration(model, tokenizer, context, count=None):
    """Examples for `prefill` and `decode`, from the model's own answers to some questions."""
    call, length = in_jax(model, context), 4 * CHUNK
    texts = []
    for prompt in (prompt_for(tokenizer, question) for question in QUESTIONS[:count]):
        texts.append(prompt + list(itertools.islice(greedy(call, prompt), length - len(prompt))))
    # The steps go on from what the last chunk has left in the cache.
    steps = [step(texts[-1][position], position) for position in range(length - CHUNK, length)]
    return [inputs for text in texts for inputs in chunks(text)], steps


def export(model, path, context=256, examples=((), ()), **options):
    return jax2tf.export(
        None,
        None,
        path,
        signatures={
            "prefill": jax2tf.Signature(
                model.prefill,
                {"tokens": f"int32[{CHUNK}]", "start": "int32[]", "length": "int32[]"},
                examples=examples[0],
            ),
            "decode": jax2tf.Signature(
                model.decode, {"token": "int32[1]", "position": "int32[]"}, examples=examples[1]
            ),
        },
        state=model.empty_cache(context),
        to="tflite" if path.suffix == ".tflite" else "savedmodel",
        overwrite=True,
        **options,
    )


def main(argv=None):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("question", nargs="?", default="Why is the sky blue?")
    parser.add_argument("--tokens", type=int, default=64)
    parser.add_argument("--context", type=int, default=256)
    parser.add_argument("--quantize", choices=["float16", "dynamic", "int4"])
    parser.add_argument(
        "-o",
        "--output",
        type=Path,
        default=Path("out/smollm2.tflite"),
        help="a SavedModel, unless it ends in .tflite",
    )
    options = parser.parse_args(argv)

    model, tokenizer = pretrained(), Tokenizer.from_file(str(download() / "tokenizer.json"))
    prompt, context = prompt_for(tokenizer, options.question), options.context
    if len(prompt) + max(options.tokens, CHUNK) > context:
        parser.error(f"the question and the answer need a --context above {context}")
    examples = (
        calibration(model, tokenizer, context) if options.quantize else (list(chunks(prompt)), ())
    )
    print(
        export(model, options.output, context, examples, quantize=options.quantize, progress=print)
    )
    want = list(itertools.islice(greedy(in_jax(model, context), prompt), options.tokens))
    del model
    got = list(itertools.islice(greedy(in_export(options.output), prompt), options.tokens))
    print(f"\n{tokenizer.decode(got)}\n")
    print(f"{np.cumprod(np.equal(got, want)).sum()} of {len(want)} tokens are JAX's")


if __name__ == "__main__":
    main()
