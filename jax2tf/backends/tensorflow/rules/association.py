"""Keeping the order of float arithmetic, which TensorFlow's optimisers would change.

Grappler turns `(x - y) + 0.5` into `x + (0.5 - y)`, and XLA merges the constants of
`(x - 1.7e9) + 0.5`. Either loses the half where `x` is a Unix time.
"""

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.backends.tensorflow.rules import COMMON
from jax2tf.ir import ops
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
_ADDITIVE, _MULTIPLICATIVE = ("add", "sub", "bias_add"), ("mul", "div")


def _has_constant(node: Node) -> bool:
    return any(x.const is not None for x in node.inputs)


def _may_be_regrouped(x: Value, node: Node) -> bool:
    inner = x.made_by(*(_ADDITIVE if node.op in _ADDITIVE else _MULTIPLICATIVE))
    if not inner or not dtypes.is_inexact(x.dtype):
        return False
    # A residual connection is fused with the layer before it, and keeps its order there.
    is_layer = inner.op == "bias_add" and inner.inputs[0].made_by(*ops.LINEAR_OPS)
    return not is_layer or _has_constant(node)


def _continues_a_chain(node: Node, target: Target) -> bool:
    return any(_may_be_regrouped(x, node) for x in node.inputs)


def without_regrouping(ctx: RuleContext, *operands: Tensor) -> Tensor:
    """The usual rule, with a barrier after each operand that an optimiser could regroup."""
    node, kept = ctx.node, list(operands)
    for index, (x, tensor) in enumerate(zip(node.inputs, operands)):
        if not x.node or not _may_be_regrouped(x, node):
            continue
        if not (ctx.target.compiled or compat.being_compiled()):
            compat.keep_from_grappler(tensor)
        elif _has_constant(node) and _has_constant(x.node):
            # An identity that XLA cannot see through, and still fuses.
            kept[index] = tf.where(tf.equal(tensor, tensor), tensor, np.array(np.nan, x.dtype))
    return next(COMMON.matching(node, ctx.target))(ctx, *kept)


for _op in (*_ADDITIVE, *_MULTIPLICATIVE):
    RULES.add(_op, when=_continues_a_chain)(without_regrouping)
