"""Nodes as TensorFlow ops. Importing this package registers the rules."""

from jax2tf.rules import (  # noqa: F401
    control,
    elementwise,
    indexing,
    layers,
    linalg,
    onednn,  # After the rules that it overrides, or imports them itself.
    reductions,
    shapes,
    xla,
)
