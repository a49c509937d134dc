"""The rules that write each node as operators of ONNX's standard domain."""

from jax2tf.backends.onnx.rules import caches, control, elementwise, layers, reductions, shapes
from jax2tf.ir.table import Table

RULES = Table(
    control.RULES, elementwise.RULES, reductions.RULES, shapes.RULES, layers.RULES, caches.RULES
)
