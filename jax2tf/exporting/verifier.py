from jax2tf.exporting.verify.result import Verification as Verifier
from jax2tf.exporting.verify.samples import labels

__all__ = ["Verifier", "labels"]
