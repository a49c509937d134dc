"""Recognising the step of a layer, group or RMS norm that divides by the root mean square."""

import math

from jax2tf.dims import Dim
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import match, scalar

_VIEWS = ("reshape", "broadcast", "convert_element_type", "cast")


def match_norm(node: Node) -> tuple[Dim, Value | None] | None:
    """For `x * rsqrt(mean(x * x) + epsilon)` and its spellings: how many elements the mean is over,
    and the scale if that has been multiplied into the root."""
    for x, factor in [node.inputs, node.inputs[::-1]][: 1 + (node.op == "mul")]:
        factor, root = _source(factor), "rsqrt" if node.op == "mul" else "sqrt"
        product = factor.made_by("mul") if node.op == "mul" else None
        for part, scale in [product.inputs, product.inputs[::-1]] if product else [(factor, None)]:
            step = _source(part).made_by(root)
            if step and (count := _count(step.inputs[0], _source(x))) is not None:
                return count, scale
    return None


def _source(value: Value) -> Value:
    while view := value.made_by(*_VIEWS):
        value = view.inputs[0]
    return value


def _count(variance: Value, x: Value) -> Dim | None:
    """How many squares of `x` it is the mean or the sum of."""
    while step := (variance := _source(variance)).made_by("add", "max", "relu"):
        live = [y for y in step.inputs if not (scalar(y) is not None and scalar(y) >= 0)]
        if len(live) != 1:
            return None
        variance = live[0]
    # The variance as `mean(y * y) - mean(y) ** 2`, where `x` is `y - mean(y)`.
    if (difference := variance.made_by("sub")) and (centring := x.made_by("sub")):
        x, variance = _source(centring.inputs[0]), _source(difference.inputs[0])
        centre = _source(centring.inputs[1]).made_by("mean")
        if not centre or _source(centre.inputs[0]) is not x:
            return None
    if not (reduction := variance.made_by("mean", "reduce_sum")):
        return None
    squares = _source(reduction.inputs[0])
    power = squares.made_by("integer_pow")
    if power and power.params["y"] == 2:
        base = power.inputs[0]
    elif found := match(("square", "y"), squares) or match(("mul", "y", "y"), squares):
        base = found["y"]
    else:
        return None
    sizes = (reduction.inputs[0].shape[axis] for axis in reduction.params["axes"])
    return math.prod(sizes) if _source(base) is x else None
