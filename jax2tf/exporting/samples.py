from jax2tf.exporting.verify.cases import Cases as Script
from jax2tf.exporting.verify.samples import calls_up_to as leading_to

__all__ = ["Script", "leading_to"]
