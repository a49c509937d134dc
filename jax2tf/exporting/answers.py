from jax2tf.exporting.verify.reference import Reference as Answers
from jax2tf.exporting.verify.reference import iteration_limit as turns_allowed

__all__ = ["Answers", "turns_allowed"]
