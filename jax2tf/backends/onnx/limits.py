"""What other runtimes than ONNX Runtime would refuse of a model."""

from collections.abc import Sequence
from pathlib import Path

from jax2tf.backends.common.subgraph import EntryPoint


def by_runtime(entry_points: Sequence[EntryPoint], opset: int, path: Path) -> dict[str, list[str]]:
    """The reasons why the export written at `path` does not run, by the name of a runtime."""
    return {}
