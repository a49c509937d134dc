"""Moved to `fold.py`."""

from jax2tf.passes.fold import PRECOMPUTE

__all__ = ["PRECOMPUTE"]
