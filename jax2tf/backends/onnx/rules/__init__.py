"""The rules that write each node as operators of ONNX's standard domain."""

from jax2tf.backends.onnx.rules import caches, control, elementwise, layers, reductions, shapes
from jax2tf.ir.table import Table

RULES = Table(*(x.RULES for x in (control, elementwise, reductions, shapes, layers, caches)))
