"""`export`: trace, lower, write, reload and compare with JAX."""

from jax2tf.exporting.api import check, export
from jax2tf.exporting.entry import Signature
from jax2tf.exporting.report import Report
from jax2tf.exporting.unverified import convert_and_save_model

__all__ = ["Report", "Signature", "check", "convert_and_save_model", "export"]
