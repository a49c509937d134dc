"""The worker that runs models on LiteRT's interpreter, with its default delegate."""

import functools
import os

from ai_edge_litert.interpreter import Interpreter

from jax2tf.backends.common import protocol


def load(path: str) -> protocol.LoadedModel:
    runner = functools.cache(Interpreter(path, num_threads=os.cpu_count()).get_signature_runner)
    return lambda inputs, signature: runner(signature)(**inputs)


if __name__ == "__main__":
    protocol.serve(load)
