"""The former place of `write_quantised`."""

from jax2tf.exporting.quantised import write_quantised

__all__ = ["write_quantised"]
