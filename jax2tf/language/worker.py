"""The worker that runs a language model. Its arguments are a scratch folder and the threads."""

import sys
import tempfile
from pathlib import Path

from jax2tf.backends.common import protocol
from jax2tf.language.generation import load_runner


def load(path: str) -> protocol.LoadedModel:
    # A folder for each load: a crash may have left half of a file in the last one.
    run = load_runner(Path(path), Path(tempfile.mkdtemp(dir=sys.argv[1])), int(sys.argv[2]))

    def answer(inputs: protocol.Arrays, signature: str) -> protocol.Arrays:
        logits = run(signature, inputs["tokens"], inputs["input_pos"])
        return {} if logits is None else {"logits": logits}

    return answer


if __name__ == "__main__":
    protocol.serve(load)
