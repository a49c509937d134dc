"""Nodes as TensorFlow ops. Importing this package registers the rules."""

from jax2tf.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    linalg,
    onednn,  # It has to load after the rules that it overrides.
    reductions,
    shapes,
    xla,
)
