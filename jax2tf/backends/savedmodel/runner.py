"""Running a language model on TensorFlow."""

from pathlib import Path

import numpy as np
import tensorflow as tf

from jax2tf.backends.common.language import Card, Runner


def load(path: Path, card: Card, scratch: Path, threads: int) -> Runner:
    model = tf.saved_model.load(str(path))
    specs = model.signatures["decode"].structured_input_signature[1]
    cache = {name: tf.zeros(specs[name].shape, specs[name].dtype) for name in card.cache}

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        inputs = {"tokens": tf.constant(tokens), "input_pos": tf.constant(positions)}
        outputs = model.signatures[signature](**inputs, **cache)
        cache.update({name: outputs[output] for name, output in card.cache.items()})
        return outputs["logits"].numpy().ravel() if "logits" in outputs else None

    return run
