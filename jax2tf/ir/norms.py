"""Recognising a layer, group, RMS or L2 norm, for range analysis and for fusion."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import Pattern, look_through, match_any, operand_orders, scalar, unbroadcast

# By the op that applies it: the spellings of the root of the variance.
_ROOTS: dict[str, list[Pattern]] = {
    "div": [("sqrt", "variance"), ("pow", "variance", 0.5)],
    "mul": [
        ("rsqrt", "variance"),
        ("pow", "variance", -0.5),
        ("div", 1.0, ("sqrt", "variance")),
        ("integer_pow", ("sqrt", "variance"), {"y": -1}),
    ],
}
_SQUARES: list[Pattern] = [
    ("square", "x"),
    ("mul", "x", "x"),
    ("integer_pow", "x", {"y": 2}),
    ("pow", "x", 2.0),
]


class Norm(NamedTuple):
    """`data / sqrt(variance + epsilon) * scale`, where `data` is `x` or `x - mean(x)`."""

    x: Value
    data: Value
    scale: Value | None
    # The mean or the sum of the squares.
    reduction: Node
    # None where the variance is clamped to a positive number.
    epsilon: float | None
    # Whether the variance is written as `mean(x * x) - mean(x) ** 2`.
    fast_variance: bool


def match_norm(node: Node, views: Sequence[str]) -> Norm | None:
    """The norm that a `mul` or a `div` completes. The ops in `views` may lie between its steps."""
    for data, root, scale in _factors(node, views):
        if not (found := match_any(_ROOTS.get(node.op, ()), look_through(root, *views))):
            continue
        variance, epsilon = _without_epsilon(found["variance"], views)
        difference = variance.made_by("sub")
        moment = look_through(difference.inputs[0], *views) if difference else variance
        reduction = moment.made_by("mean", "reduce_sum")
        if not reduction or _is_misplaced(root, reduction, node):
            continue
        x, mean = _uncentred(data, reduction, views)
        if difference and (not mean or _square_root(difference.inputs[1], views) is not mean):
            continue
        squared = look_through(x if difference else data, *views)
        if _square_root(reduction.inputs[0], views) is squared:
            return Norm(x, data, scale, reduction, epsilon, fast_variance=bool(difference))
    return None


def _factors(node: Node, views: Sequence[str]) -> Iterator[tuple[Value, Value, Value | None]]:
    """Each way to read a node as data, a root, and a scale that was multiplied into either."""
    for data, root in operand_orders(node):
        yield data, root, None
        if node.op == "mul" and (scaled := look_through(root, *views).made_by("mul")):
            yield from ((data, own, scale) for own, scale in operand_orders(scaled))
        if scaled := data.made_by("mul"):
            yield from ((own, root, scale) for own, scale in operand_orders(scaled))


def _without_epsilon(variance: Value, views: Sequence[str]) -> tuple[Value, float | None]:
    """The value before non-negative constants were added or clamped to, and what was added."""
    epsilon, is_clamped = 0.0, False
    while step := (variance := look_through(variance, *views)).made_by("add", "max", "relu"):
        amounts = {x: n for x in step.inputs if (n := scalar(x)) is not None and n >= 0}
        if len(rest := [x for x in step.inputs if x not in amounts]) != 1:
            break
        (variance,) = rest
        if step.op == "add":
            epsilon += sum(amounts.values())
        else:
            is_clamped |= any(amounts.values())
    return variance, None if is_clamped else epsilon


def _uncentred(data: Value, reduction: Node, views: Sequence[str]) -> tuple[Value, Value | None]:
    """`x` and its mean if `data` is `x - mean(x)` over the reduction's axes; else `data`, None."""
    if centring := look_through(data, *views).made_by("sub"):
        x, centre = centring.inputs
        mean = look_through(centre, *views).made_by("mean")
        if (
            mean
            and look_through(mean.inputs[0], *views) is look_through(x, *views)
            and (mean.inputs[0].shape, mean.params) == (reduction.inputs[0].shape, reduction.params)
            and not _is_misplaced(centre, mean, centring)
        ):
            return x, mean.output
    return data, None


def _square_root(square: Value, views: Sequence[str]) -> Value | None:
    """The value that `square` is the square of."""
    found = match_any(_SQUARES, look_through(square, *views))
    return look_through(found["x"], *views) if found else None


def _is_misplaced(statistic: Value, reduction: Node, user: Node) -> bool:
    """Whether a row's statistic meets other rows, as it does in `x / x.sum(1)` for a square `x`."""
    shape, axes = reduction.inputs[0].shape, reduction.params["axes"]
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(shape))
    return user.output.shape == shape and unbroadcast(statistic).shape not in (kept, ())
