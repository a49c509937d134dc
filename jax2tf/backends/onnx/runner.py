"""Running a language model on ONNX Runtime, with one buffer as each cache's input and output."""

import functools
import os
from pathlib import Path

import numpy as np

from jax2tf.backends.common.language import Card, Runner
from jax2tf.backends.onnx import origin


def load(path: Path, card: Card, scratch: Path, threads: int) -> Runner:
    # By default it would report on the user's model to Microsoft. It reads this on import.
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime as ort

    options = ort.SessionOptions()
    options.intra_op_num_threads = threads
    cache: dict[str, ort.OrtValue] = {}

    @functools.cache
    def bound(signature: str) -> tuple[ort.InferenceSession, ort.IOBinding]:
        file = origin.model_path(path, signature)
        session = ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        binding = session.io_binding()
        if signature == "decode":
            binding.bind_output("logits")
        for each in (x for x in session.get_inputs() if x.name in card.cache):
            if each.name not in cache:
                dtype = each.type.removeprefix("tensor(").removesuffix(")")
                zeros = np.zeros(each.shape, {"float": "float32"}.get(dtype, dtype))
                cache[each.name] = ort.OrtValue.ortvalue_from_numpy(zeros)
            binding.bind_ortvalue_input(each.name, cache[each.name])
            binding.bind_ortvalue_output(card.cache[each.name], cache[each.name])
        return session, binding

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        session, binding = bound(signature)
        binding.bind_cpu_input("tokens", tokens)
        binding.bind_cpu_input("input_pos", positions)
        session.run_with_iobinding(binding)
        return binding.get_outputs()[0].numpy().flatten() if signature == "decode" else None

    bound("decode")
    return run
