"""TF.js expands quantised weights as it loads them, and computes in float32."""

from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import HALF

POLICY = Policy(fallbacks={HALF: (), "uint8": (HALF,)})
