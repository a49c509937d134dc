"""The registry as users see it: with the built-in entries in place, so that theirs come first."""

import jax2tf.decompose
import jax2tf.rules  # noqa: F401
from jax2tf.registry import decomposition, rule

__all__ = ["decomposition", "rule"]
