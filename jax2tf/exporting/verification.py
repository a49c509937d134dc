from jax2tf.exporting.verify.compare import LARGEST_ORDINARY, blocks, difference, scale
from jax2tf.exporting.verify.compare import Difference as Error
from jax2tf.exporting.verify.compare import accept_nan as with_nan_accepted

__all__ = ["LARGEST_ORDINARY", "Error", "blocks", "difference", "scale", "with_nan_accepted"]
