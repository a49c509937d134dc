"""Fusing scaled dot-product attention into one op, for a target that has the kernel.

Libraries order its axes in many ways, so each axis of the softmax's result is followed back to the
queries and the keys. That tells the batch and head axes from the positions.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import operand_orders, scalar
from jax2tf.passes.axes import before_transposes, dot_axes, non_unit_axes

FUSE_ATTENTION = Rewrites()


class _Labelled(NamedTuple):
    """A value, and by each non-unit axis of the attention weights (its label) the value's axis."""

    value: Value
    axes: dict[int, int]

    def source(self, operand: Value) -> _Labelled:
        """What lies before the transposes of an operand of the node that made this value."""
        source, back = before_transposes(operand)
        return _Labelled(source, {label: back[i] for label, i in self.axes.items() if i in back})

    def made_by(self, *ops: str) -> Node | None:
        """As `Value.made_by`, unless the value has other uses, which fusing would not spare."""
        return self.value.made_by(*ops) if self.value.uses <= 1 else None


class _Scores(NamedTuple):
    """`where(mask, dot * scale + bias, masked_value)`."""

    dot: _Labelled
    scale: float = 1.0
    bias: _Labelled | None = None
    mask: _Labelled | None = None
    masked_value: float = -math.inf


def _match_scaled(x: _Labelled) -> _Scores | None:
    if x.made_by("dot_general"):
        return _Scores(x)
    if node := x.made_by("mul", "div"):
        for operand, factor in operand_orders(node):
            dot, number = x.source(operand), scalar(factor)
            if dot.made_by("dot_general") and number and 0 < number < math.inf:
                return _Scores(dot, number if node.op == "mul" else 1 / number)
    return None


def _match_biased(b: Builder, x: _Labelled) -> _Scores | None:
    if not (node := x.made_by("add", "sub")):
        return _match_scaled(x)
    for operand, bias in operand_orders(node):
        if scores := _match_scaled(x.source(operand)):
            bias = b.op("neg", bias) if node.op == "sub" else bias
            return scores._replace(bias=x._replace(value=bias))
    return None


def _match_masked(b: Builder, x: _Labelled) -> _Scores | None:
    if not (node := x.made_by("select")):
        return _match_biased(b, x)
    which, yes, no = node.inputs
    for kept, filler in ((yes, no), (no, yes)):
        if (number := scalar(filler)) is not None and (scores := _match_biased(b, x.source(kept))):
            mask = which if kept is yes else b.op("not", which)
            return scores._replace(mask=x._replace(value=mask), masked_value=number)
    return None


def _merge_axes(b: Builder, x: Value, groups: Sequence[Sequence[int]]) -> Value:
    """`x` with one axis for each group of its axes. Those in no group have size 1."""
    kept = non_unit_axes(x)
    order = [kept.index(axis) for group in groups for axis in group if axis in kept]
    turned = b.transpose(b.reshape(x, [x.shape[axis] for axis in kept]), order)
    return b.reshape(turned, [math.prod(x.shape[axis] for axis in group) for group in groups])


def _like_scores(b: Builder, x: _Labelled, groups: Sequence[Sequence[int]], full: Value) -> Value:
    """A bias or a mask as [batch, heads, queries, keys]; an axis on which it is uniform stays 1."""
    if not x.value.shape:
        return x.value
    shape = list(x.value.shape)
    for group in groups:
        if any(shape[x.axes[label]] != 1 for label in group):
            for label in group:
                shape[x.axes[label]] = full.shape[label]
    axes = [[x.axes[label] for label in group] for group in groups]
    return _merge_axes(b, b.broadcast(x.value, shape), axes)


@FUSE_ATTENTION.on("dot_general")
def fuse_attention(b: Builder, node: Node) -> Value | None:
    """dot(softmax(select(mask, dot(q, k) * s + bias, c)), v) -> attention(q, k, v, bias, mask)."""
    summed = node.params["dimension_numbers"][0]
    for side, weights in enumerate(node.inputs):
        source = _Labelled(*before_transposes(weights))
        softmax = source.made_by("softmax")
        if not softmax or weights.uses > 1:
            continue
        if [source.axes.get(axis) for axis in summed[side]] != [source.value.ndim - 1]:
            continue
        scores = _match_masked(b, source.source(softmax.inputs[0]))
        # An axis is missing where a bias or a mask has broadcast the dot.
        if scores and len(scores.dot.axes) == len(source.axes):
            return _attention(b, node, side, scores)
    return None


def _attention(b: Builder, node: Node, side: int, scores: _Scores) -> Value | None:
    """The op in place of `node`, a dot whose operand `side` holds the attention weights."""
    weights, v, dot = node.inputs[side], node.inputs[1 - side], scores.dot.value.node
    assert dot is not None
    # In half floats JAX rounds each step, and a kernel does not. A constant is a layer's weight.
    dtype, operands = node.output.dtype, [*dot.inputs, v]
    if dtype not in dtypes.FLOATS or any(x.dtype != dtype or x.const is not None for x in operands):
        return None
    summed, result_axes = node.params["dimension_numbers"][0], dot_axes(node)
    (key,), (v_key,) = summed[side], summed[1 - side]
    in_dot = {label: dot_axes(dot)[axis] for label, axis in scores.dot.axes.items()}
    in_v = {axes[side]: axes[1 - side] for axes in result_axes if len(axes) == 2}
    k_side = min(in_dot[key])
    shared = [label for label, axes in in_dot.items() if len(axes) == 2]
    own = [label for label, axes in in_dot.items() if k_side not in axes]
    if set(in_dot) - {*shared, *own} != {key} or set(shared) != set(in_dot) & set(in_v):
        return None

    # Any division of the axes gives the same numbers; this one finds the usual heads and queries.
    has_heads = bool(shared) and dims.is_static(weights.shape[shared[-1]])
    batch, heads = (shared[:-1], shared[-1:]) if has_heads else (shared, [])
    own.sort(key=lambda label: dims.static_size((weights.shape[label],)))
    groups = [batch, heads + own[:-1], own[-1:], [key]]
    features = [axes[1 - side] for axes in result_axes if side not in axes]

    def dot_operand(position: int, labels: list[list[int]]) -> Value:
        axes = [[in_dot[label][position] for label in group] for group in labels]
        depth = dot.params["dimension_numbers"][0][position]
        return _merge_axes(b, dot.inputs[position], [*axes, depth])

    q, k = dot_operand(1 - k_side, groups[:3]), dot_operand(k_side, [batch, heads, [key]])
    v = _merge_axes(b, v, [[in_v[i] for i in batch], [in_v[i] for i in heads], [v_key], features])
    bias, mask = (
        _like_scores(b, x, groups, weights) if x else b.constant(absent)
        for x, absent in ((scores.bias, np.zeros((), dtype)), (scores.mask, np.True_))
    )
    params = {"scale": scores.scale, "masked_value": scores.masked_value}
    (y,) = b.add("attention", [q, k, v, bias, mask], [((*q.shape[:3], v.shape[3]), dtype)], params)

    # The axis of the node's result that each of `y`'s unmerged axes becomes.
    order = [i for label in shared + own for i, x in enumerate(result_axes) if x.get(side) == label]
    order += [i for i, axes in enumerate(result_axes) if side not in axes]
    y = b.reshape(y, [node.output.shape[axis] for axis in order])
    return b.reshape(b.transpose(y, np.argsort(order)), node.output.shape)
