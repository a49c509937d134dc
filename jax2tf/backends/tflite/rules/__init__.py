"""The rules that write each node as LiteRT's builtin operators."""

from jax2tf.backends.tflite.rules import caches, control, elementwise, layers, shapes
from jax2tf.ir.table import Table

RULES = Table(caches.RULES, control.RULES, elementwise.RULES, layers.RULES, shapes.RULES)
