"""Running the graph of a .litertlm file on LiteRT, since the engine gives no logits."""

from pathlib import Path

from jax2tf.backends.common.language import Card, Runner
from jax2tf.backends.litertlm import container
from jax2tf.backends.tflite import runner


def load(path: Path, card: Card, scratch: Path, threads: int) -> Runner:
    return runner.load(container.copy_graph(path, scratch / "graph.tflite"), card, scratch, threads)
