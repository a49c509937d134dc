"""Running a language model on ONNX Runtime, which updates the cache in place where it can."""

import functools
import json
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
    # Each session would pack a copy of the weights. Float kernels do about as well on the mapped
    # file, which all sessions share; quantised ones do not.
    if b"DequantizeLinear" not in origin.model_path(path, "decode").read_bytes():
        options.add_session_config_entry("session.disable_prepacking", "1")
    options.intra_op_num_threads = threads
    logits = np.zeros((1, 1, card.vocab_size), np.float32)
    # By the name of an input, or of an output that may not share that input's buffer.
    arrays: dict[str, np.ndarray] = {}

    @functools.cache
    def bound(signature: str) -> tuple[ort.InferenceSession, ort.IOBinding, list[str]]:
        """The session, its binding, and the inputs whose next values it writes elsewhere."""
        file = origin.model_path(path, signature)
        session = ort.InferenceSession(file, options, providers=["CPUExecutionProvider"])
        in_place = json.loads(
            session.get_modelmeta().custom_metadata_map.get(origin.IN_PLACE, "{}")
        )
        binding, shared = session.io_binding(), ort.OrtValue.ortvalue_from_numpy
        if signature == "decode":
            binding.bind_ortvalue_output("logits", shared(logits))
        for each in (x for x in session.get_inputs() if x.name in card.cache):
            dtype, output = each.type.removeprefix("tensor(")[:-1], card.cache[each.name]
            target = each.name if each.name in in_place else output
            for name in {each.name, target} - arrays.keys():
                arrays[name] = np.zeros(each.shape, {"float": "float32"}.get(dtype, dtype))
            binding.bind_ortvalue_input(each.name, shared(arrays[each.name]))
            binding.bind_ortvalue_output(output, shared(arrays[target]))
        return session, binding, [name for name in card.cache if name not in in_place]

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        session, binding, copied = bound(signature)
        binding.bind_cpu_input("tokens", tokens)
        binding.bind_cpu_input("input_pos", positions)
        session.run_with_iobinding(binding)
        for name in copied:
            arrays[name][...] = arrays[card.cache[name]]
        return logits.flatten() if signature == "decode" else None

    bound("decode")
    return run
