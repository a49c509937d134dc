"""Quantising an emitted model."""

from jax2tf.backends.common.subgraph import EntryPoint
from jax2tf.quantise.result import QuantisedGraphs


def apply_precision(entry_point: EntryPoint, precision: QuantisedGraphs, opset: int) -> None:
    """Quantise the model's subgraphs in place, as `precision` says."""
