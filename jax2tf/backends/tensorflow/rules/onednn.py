"""Rules that avoid the patterns that oneDNN gets wrong. Any graph may come to run under it."""

import numpy as np
import tensorflow as tf

from jax2tf import dtypes
from jax2tf.backends.tensorflow.compat import being_compiled
from jax2tf.backends.tensorflow.context import RuleContext, Tensor
from jax2tf.backends.tensorflow.rules.elementwise import erf
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add

# What TensorFlow's optimiser may turn into one multiplication by a constant.
_SCALING = ("add", "sub", "mul", "div", "neg", "reshape", "broadcast", "cast", "bias_add")
_MOST_SOURCES = 32


def _sources(value: Value) -> set[Value]:
    """The value, and the nearest ones that it may be a multiple of."""
    found = [value]
    for each in found:
        if (node := each.made_by(*_SCALING)) and len(found) < _MOST_SOURCES:
            found += [x for x in node.inputs if x not in found]
    return {x for x in found if x.const is None}


def _is_leaky_slope(product: Value, x: Value) -> bool:
    node = product.made_by("mul")
    slopes = [scalar(y) for y in node.inputs if y is not x] if node and x in node.inputs else []
    return any(slope is not None and 0 < slope <= 1 for slope in slopes)


def _passes_for_leaky_relu(node: Node, target: Target) -> bool:
    x, y = node.inputs
    if not dtypes.is_float(x.dtype):
        return False
    return not (
        _is_leaky_slope(x, y) or _is_leaky_slope(y, x) or _sources(x).isdisjoint(_sources(y))
    )


@rule("maximum", when=_passes_for_leaky_relu)
def mirrored_maximum(ctx: RuleContext, x: Tensor, y: Tensor) -> Tensor:
    """max(x, y) as -min(-x, -y): oneDNN takes `max(x, a * x)` for a leaky ReLU even if a > 1."""
    return tf.negative(tf.minimum(tf.negative(x), tf.negative(y)))


@rule("softmax", when=lambda node, _: range_of(node.output).nan and not being_compiled())
def renormalised_softmax(ctx: RuleContext, x: Tensor) -> Tensor:
    """Softmax over its own sum, which spreads a NaN over its row; the kernel leaves zeros."""
    weights = tf.raw_ops.Softmax(logits=x)
    return weights / tf.reduce_sum(weights, -1, keepdims=True)


def _may_be_fused_with_infinity(node: Node, target: Target) -> bool:
    is_bounded = range_of(node.inputs[0]).is_bounded
    return not (node.params["approximate"] or is_bounded or being_compiled())


@rule("gelu", when=_may_be_fused_with_infinity)
def unfused_gelu(ctx: RuleContext, x: Tensor, *, approximate: bool) -> Tensor:
    """GELU from erf, since the kernel gives NaN for infinity once it is fused into a matmul."""
    return x * (0.5 + 0.5 * erf(ctx, x * np.sqrt(0.5)))
