"""Former names, until the backends have moved."""

from jax2tf.quantise.result import QuantisedGraphs as Precision
from jax2tf.quantise.result import QuantisedLayer as Layer

__all__ = ["Layer", "Precision"]
