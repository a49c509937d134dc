"""The worker that runs models on TFLite Micro's interpreter, and measures their arenas."""

import bisect
import os
import resource
from pathlib import Path

import numpy as np
from tflite_micro import runtime

from jax2tf.backends.common import protocol

# Pages that are not touched cost nothing.
_LARGEST_ARENA, _ALIGNMENT = 2**29, 16


def load(path: str) -> protocol.LoadedModel:
    data = Path(path).read_bytes()
    model = runtime.convert_bytearray_to_object(data)
    (signature,) = model.signatureDefs
    interpreter = runtime.Interpreter.from_bytes(data, arena_size=_LARGEST_ARENA)

    def run(inputs: protocol.Arrays, action: str) -> protocol.Arrays:
        if action == "measure":
            return {"arena": np.array(_smallest_arena(data))}
        if action == "reset":
            interpreter.reset()
            return {}
        for index, port in enumerate(signature.inputs or ()):
            interpreter.set_input(inputs[port.name.decode()], index)
        if status := interpreter.invoke():
            raise RuntimeError(f"Invoke() gave the status {status}")
        ports = enumerate(signature.outputs or ())
        return {port.name.decode(): np.asarray(interpreter.get_output(i)) for i, port in ports}

    return run


def _smallest_arena(data: bytes) -> int:
    """By bisection, since planning the arena can take more of it than the plan does."""
    enough = 2**12
    while enough < _LARGEST_ARENA and not _allocates(data, enough):
        enough *= 4
    sizes = range(0, enough + 1, _ALIGNMENT)
    return sizes[bisect.bisect_left(sizes, True, key=lambda size: _allocates(data, size))]


def _allocates(data: bytes, arena_size: int) -> bool:
    """Tried in a process of its own, since Micro crashes on some arenas that are too small."""
    if child := os.fork():
        return os.waitpid(child, 0)[1] == 0
    try:
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        runtime.Interpreter.from_bytes(data, arena_size=arena_size)
        os._exit(0)
    finally:
        os._exit(1)


if __name__ == "__main__":
    protocol.serve(load)
