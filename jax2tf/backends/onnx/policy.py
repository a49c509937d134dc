"""The quantised kernels of ONNX Runtime."""

from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import HALF

POLICY = Policy(fallbacks={HALF: ()})
