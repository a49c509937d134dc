"""The rules that write each node as LiteRT's builtin operators."""

from jax2tf.backends.tflite.rules import control, elementwise, layers, shapes
from jax2tf.ir.table import Table

RULES = Table(control.RULES, elementwise.RULES, layers.RULES, shapes.RULES)
