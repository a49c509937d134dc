"""Running a language model on LiteRT, with one buffer as each cache's input and output."""

import functools
import math
from pathlib import Path

import numpy as np
from ai_edge_litert.compiled_model import CompiledModel
from ai_edge_litert.options import CpuOptions, Options
from ai_edge_litert.tensor_buffer import TensorBuffer

from jax2tf.backends.common.language import Card, Runner

_Buffers = dict[str, TensorBuffer]


def load(path: Path, card: Card, scratch: Path, threads: int) -> Runner:
    # Without this file, XNNPACK packs a copy of the weights for each signature.
    cpu = CpuOptions(num_threads=threads, xnnpack_weight_cache_path=str(scratch / "packed"))
    model = CompiledModel.from_file(str(path), options=Options(cpu_options=cpu))
    details, cache = model.get_input_tensor_details("decode"), {}
    for name in card.cache:
        cache[name] = model.create_input_buffer_by_name("decode", name)
        cache[name].write(np.zeros(math.prod(details[name]["shape"]), details[name]["dtype"]))

    @functools.cache
    def buffers(signature: str) -> tuple[_Buffers, _Buffers]:
        new = functools.partial(model.create_input_buffer_by_name, signature)
        outputs = {output: cache[name] for name, output in card.cache.items()}
        if signature == "decode":
            outputs["logits"] = model.create_output_buffer_by_name(signature, "logits")
        return cache | {name: new(name) for name in ("tokens", "input_pos")}, outputs

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        inputs, outputs = buffers(signature)
        inputs["tokens"].write(tokens)
        inputs["input_pos"].write(positions)
        model.run_by_name(signature, inputs, outputs)
        return outputs["logits"].read(card.vocab_size, np.float32) if "logits" in outputs else None

    return run
