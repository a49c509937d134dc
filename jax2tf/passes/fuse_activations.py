"""Fusing the activations that only some runtimes have, each for a target that lists its op.

Half floats are left alone, since JAX rounds each step and a kernel does not.
"""

import math

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import Bindings, Pattern, look_through, match, scalar

FUSE_LEAKY_RELU, FUSE_CLIP, FUSE_HARD_SIGMOID = Rewrites(), Rewrites(), Rewrites()
FUSE_ELU, FUSE_SOFTPLUS, FUSE_LOG_SOFTMAX = Rewrites(), Rewrites(), Rewrites()
_SMALLEST_TYPICAL_BIAS = 2.0**-7


def _match(node: Node, *patterns: Pattern) -> Bindings:
    """The bindings of the first pattern that fits with a float32 `x` of the result's shape."""
    for pattern in patterns if node.output.dtype == dtypes.FLOAT32 else ():
        if (found := match(pattern, node.output)) and found["x"].shape == node.output.shape:
            return found
    return {}


@FUSE_LEAKY_RELU.on("select")
def fuse_leaky_relu(b: Builder, node: Node) -> Value | None:
    """select(x >= 0, x, slope * x) -> leaky_relu(x)."""
    tests = ("ge", "x", 0.0), ("gt", "x", 0.0)
    found = _match(node, *(("select", test, "x", ("mul", "slope", "x")) for test in tests))
    if not found or not (slope := scalar(found["slope"])) or not math.isfinite(slope):
        return None
    return b.op("leaky_relu", found["x"], slope=slope)


@FUSE_ELU.on("select")
def fuse_elu(b: Builder, node: Node) -> Value | None:
    """select(x > 0, x, expm1(select(x > 0, 0, x))) -> elu(x), where `x` has a bias added.

    Kernels compute `exp(x) - 1`, which is off by 2^-24. Only a bias keeps that small beside `x`.
    """
    is_positive = ("gt", "x", 0.0)
    found = _match(node, ("select", is_positive, "x", ("expm1", ("select", is_positive, 0.0, "x"))))
    total = look_through(found["x"], "reshape", "transpose").made_by("add") if found else None
    biases = [x.const for x in total.inputs if x.const is not None] if total else []
    if not biases or np.abs(biases[0]).mean() < _SMALLEST_TYPICAL_BIAS:
        return None
    return b.op("elu", found["x"])


@FUSE_CLIP.on("min")
def fuse_clip(b: Builder, node: Node) -> Value | None:
    """min(max(x, low), high) -> clip(x), or relu6(x), for constant bounds."""
    spellings = ("max", "x", "low"), ("max", "low", "x"), ("relu", "x")
    if not (found := _match(node, *(("min", floor, "high") for floor in spellings))):
        return None
    low, high = scalar(found["low"]) if "low" in found else 0.0, scalar(found["high"])
    if low is None or high is None or not -math.inf < low < high < math.inf:
        return None
    if (low, high) == (0, 6):
        return b.op("relu6", found["x"])
    return b.op("clip", found["x"], low=low, high=high)


@FUSE_HARD_SIGMOID.on("div")
def fuse_hard_sigmoid(b: Builder, node: Node) -> Value | None:
    """relu6(x + 3) / 6 -> hard_sigmoid(x)."""
    found = _match(node, ("div", ("relu6", ("add", "x", 3.0)), 6.0))
    return b.op("hard_sigmoid", found["x"]) if found else None


@FUSE_SOFTPLUS.on("select")
def fuse_softplus(b: Builder, node: Node) -> Value | None:
    """select(isnan(x), x, max(x, 0) + log1p(exp(-abs(x)))) -> softplus(x)."""
    tail = ("log1p", ("exp", ("neg", ("abs", "x"))))
    sums = (("add", head, tail) for head in (("max", "x", 0.0), ("relu", "x")))
    found = _match(node, *(("select", ("ne", "x", "x"), "x", total) for total in sums))
    return b.op("softplus", found["x"]) if found else None


@FUSE_LOG_SOFTMAX.on("sub")
def fuse_log_softmax(b: Builder, node: Node) -> Value | None:
    """(x - max(x)) - log(sum(exp(x - max(x)))) -> log_softmax(x), along the last axis."""
    if not (found := _match(node, ("sub", ("sub", "x", "largest"), ("log", "total")))):
        return None
    x, largest, total = found["x"], found["largest"], found["total"]
    last, found["shifted"] = {"axes": (x.ndim - 1,)}, node.inputs[0]
    is_softmax = (
        largest.shape == total.shape == (*x.shape[:-1], 1)
        and match(("reshape", ("reduce_max", "x", last)), largest, found)
        and match(("reshape", ("reduce_sum", ("exp", "shifted"), last)), total, found)
    )
    return b.op("log_softmax", x) if is_softmax else None
