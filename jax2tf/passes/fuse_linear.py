"""Fusing per-channel scales and shifts into the layer before them, or into one kernel each."""

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.ops import LINEAR_OPS
from jax2tf.ir.pattern import operand_orders
from jax2tf.passes.fold import is_own_constant

FUSE_LINEAR = Rewrites()
# Beyond these a folded scale could overflow or flush a weight that the original order did not.
_MILDEST_SCALE, _STRONGEST_SCALE = 1e-12, 1e12
# Moving a shift past another step can cost a unit in its last place: up to this size, 2^-13.
# A larger one, such as a Unix time that the data is measured from, stays where it is.
_LARGEST_MOVED_SHIFT = 2.0**10


def _may_move(shift: np.ndarray, factor: np.ndarray | float = 1.0) -> bool:
    """Whether a shift is small enough to reorder, given the factor that then scales it."""
    return bool(np.all(np.abs(shift) * np.maximum(np.abs(factor), 1) <= _LARGEST_MOVED_SHIFT))


def _per_channel(b: Builder, node: Node) -> tuple[Value, Value] | None:
    """The full-size operand of a binary node, and the other as a vector over the last axis."""
    shape = node.output.shape
    if len(shape) < 2 or node.output.dtype not in dtypes.FLOATS | dtypes.HALVES:
        return None
    for x, other in operand_orders(node):
        if x.shape != shape:
            continue
        is_vector = other.shape == (1,) * (len(shape) - 1) + shape[-1:]
        if is_vector and (other.shape != shape or x.made_by(*LINEAR_OPS, "bias_add")):
            return x, b.reshape(other, shape[-1:])
        if other.const is not None and not other.shape and dims.is_static(shape[-1]):
            return x, b.constant(np.full(shape[-1:], other.const))
    return None


def _only_use_of(value: Value, *ops: str) -> Node | None:
    """The node that made `value`, if its op is one of these and nothing else uses it."""
    return value.made_by(*ops) if value.uses <= 1 else None


def _bias_add(b: Builder, x: Value, bias: Value) -> Value:
    return b.op("bias_add", x, bias, shape=x.shape)


@FUSE_LINEAR.on("add", "sub")
def fuse_bias(b: Builder, node: Node) -> Value | None:
    """x + vector -> bias_add(x, vector), and bias_add(layer, a) + b -> bias_add(layer, a + b)."""
    if not (found := _per_channel(b, node)):
        return None
    x, amount = found
    earlier = _only_use_of(x, "bias_add")
    # Only behind a layer, whose own rounding is of the same order.
    if earlier and amount.const is not None and earlier.inputs[0].made_by(*LINEAR_OPS):
        layer, bias = earlier.inputs
        if bias.const is not None and x.dtype in dtypes.FLOATS and _may_move(bias.const):
            return _bias_add(b, layer, b.op(node.op, bias, amount))
    if any(not operand.shape for operand in node.inputs) and not _only_use_of(x, *LINEAR_OPS):
        return None
    if node.op == "add" and (fused := _fuse_batch_norm(b, x, amount)):
        return fused
    if node.op == "sub" and amount.const is None:
        return None
    return _bias_add(b, x, b.op("neg", amount) if node.op == "sub" else amount)


def _fuse_batch_norm(b: Builder, scaled: Value, offset: Value) -> Value | None:
    """(x - mean) * scale + offset -> batch_norm(x, scale, offset, mean)."""
    scaling = _only_use_of(scaled, "mul")
    if scaled.dtype != dtypes.FLOAT32 or scaled.ndim != 4 or not dims.is_static(scaled.shape[-1]):
        return None
    if not scaling or not (found := _per_channel(b, scaling)):
        return None
    x, scale = found
    mean = b.constant(np.zeros(scale.shape, scale.dtype))
    if bias := _only_use_of(x, "bias_add"):
        x, mean = bias.inputs[0], b.op("neg", bias.inputs[1])
    elif (centring := _only_use_of(x, "sub")) and (found := _per_channel(b, centring)):
        x, mean = found
    # With constants, TensorFlow computes `x * scale + (offset - mean * scale)`.
    shift, factor = mean.const, scale.const
    if shift is not None and factor is not None and not _may_move(shift, factor):
        return None
    return b.op("batch_norm", x, scale, offset, mean, shape=x.shape)


@FUSE_LINEAR.on("mul", "div")
def fuse_scale_into_weights(b: Builder, node: Node) -> Value | None:
    """bias_add(layer(x, w), b) * s -> bias_add(layer(x, w * s), b * s), for constants w and s."""
    if node.output.dtype not in dtypes.FLOATS:  # In half floats, it would round differently.
        return None
    if not (found := _per_channel(b, node)) or found[1].const is None:
        return None
    x, factor = found[0], found[1].const
    with np.errstate(all="ignore"):
        factor = 1 / factor if node.op == "div" else factor
    size = np.abs(factor)
    if not np.all((factor == 0) | ((size > _MILDEST_SCALE) & (size < _STRONGEST_SCALE))):
        return None
    bias = _only_use_of(x, "bias_add")
    layer = _only_use_of(bias.inputs[0] if bias else x, *LINEAR_OPS)
    if not layer or (weights := layer.inputs[1]).const is None or not is_own_constant(weights):
        return None
    if bias and (amount := bias.inputs[1].const) is not None and not _may_move(amount, factor):
        return None
    if layer.op == "depthwise_conv2d":
        aligned = factor.reshape(weights.shape[2:])
    elif layer.op == "conv2d_transpose" or layer.params.get("transpose_b"):
        aligned = factor[:, None]
    else:
        aligned = factor
    scaled = b.constant(weights.const * aligned, like=weights)
    (result,) = b.copy(layer, [layer.inputs[0], scaled])
    return _bias_add(b, result, b.op("mul", bias.inputs[1], b.constant(factor))) if bias else result
