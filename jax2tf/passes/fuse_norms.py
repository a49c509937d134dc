"""Fusing layer norms and RMS norms into one op each, for a target that has the kernel."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.norms import match_norm
from jax2tf.ir.pattern import operand_orders

FUSE_LAYER_NORM, FUSE_RMS_NORM = Rewrites(), Rewrites()


@FUSE_LAYER_NORM.on("mul", "div")
def fuse_layer_norm(b: Builder, node: Node) -> Value | None:
    """(x - mean(x)) * rsqrt(variance(x) + epsilon) -> layer_norm(x, ones, zeros)."""
    return _fuse_norm(b, node, centred=True)


@FUSE_RMS_NORM.on("mul", "div")
def fuse_rms_norm(b: Builder, node: Node) -> Value | None:
    """x * rsqrt(mean(x * x) + epsilon) -> rms_norm(x, ones)."""
    return _fuse_norm(b, node, centred=False)


def _fuse_norm(b: Builder, node: Node, centred: bool) -> Value | None:
    """Half floats are left alone, since JAX rounds each step and a kernel does not."""
    shape, dtype = node.output.shape, node.output.dtype
    norm = match_norm(node, views=["reshape"]) if dtype in dtypes.FLOATS else None
    if not norm or norm.reduction.op != "mean" or norm.epsilon is None:
        return None
    if not norm.x.shape == norm.data.shape == norm.reduction.inputs[0].shape == shape:
        return None
    axes = sorted(norm.reduction.params["axes"])
    width = math.prod(shape[axes[0] :])
    if axes != list(range(axes[0], len(shape))) or not dims.is_static(width):
        return None
    rows = (*shape[: axes[0]], width)
    ones, zeros = b.constant(np.ones(width, dtype)), b.constant(np.zeros(width, dtype))
    if centred and norm.x is not norm.data:
        params = {"epsilon": norm.epsilon, "fast_variance": norm.fast_variance}
        (y,) = b.add("layer_norm", [b.reshape(norm.x, rows), ones, zeros], [(rows, dtype)], params)
    elif not centred and not norm.fast_variance:
        y = b.op("rms_norm", b.reshape(norm.data, rows), ones, shape=rows, epsilon=norm.epsilon)
    else:
        return None
    y = b.reshape(y, shape)
    return b.op("mul", y, norm.scale) if norm.scale else y


@FUSE_LAYER_NORM.on("mul", "add")
@FUSE_RMS_NORM.on("mul")
def fuse_norm_scale_and_bias(b: Builder, node: Node) -> list[Value] | None:
    """norm(x, ones) * s -> norm(x, s), and layer_norm(x, s, zeros) + b -> layer_norm(x, s, b)."""
    shape, position = node.output.shape, 1 if node.op == "mul" else 2
    for y, vector in operand_orders(node):
        norm = y.made_by("layer_norm", "rms_norm")
        if not norm or position >= len(norm.inputs) or y.uses > 1 or y.shape != shape:
            continue
        is_unset = (
            x.const is not None and (x.const == neutral).all()
            for x, neutral in zip(norm.inputs[position:], (1, 0)[position - 1 :])
        )
        if vector.shape == (*[1] * (len(shape) - 1), shape[-1]) and all(is_unset):
            inputs = list(norm.inputs)
            inputs[position] = b.reshape(vector, shape[-1:])
            return b.copy(norm, inputs)
    return None
