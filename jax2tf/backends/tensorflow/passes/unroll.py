"""Moved to `jax2tf.passes.unroll`."""

from jax2tf.passes.unroll import unroll_short_loops

__all__ = ["unroll_short_loops"]
