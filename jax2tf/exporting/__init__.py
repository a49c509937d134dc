"""`export`: trace, lower, write, reload and compare with JAX. `api.py` has the steps in order."""

from jax2tf.exporting.api import check, export
from jax2tf.exporting.report import Report
from jax2tf.frontend.entry import Signature

__all__ = ["Report", "Signature", "check", "export"]
