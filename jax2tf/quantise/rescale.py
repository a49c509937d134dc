"""Equalising channels before quantisation, as SmoothQuant does. Float results stay the same.

A channel far larger than the others takes the whole range. It is divided, and the weights that read
it are multiplied. Where only layers make and read a value, the division goes into their weights
too; elsewhere it is one more op, or joins the scale of a norm.
"""

from collections.abc import Hashable, Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy.cluster.hierarchy import DisjointSet

from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.quantise import layers
from jax2tf.quantise.calibrate import Statistics
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import CALIBRATED, FULL, HALF
from jax2tf.quantise.weights import Multiplications, Use, Weight

# The share of a channel's excess that is taken from it, as a power.
_STRENGTHS = (0.25, 0.5, 0.75, 1.0)
# For a dense layer, whose rare inputs the examples may not show, and would meet coarse weights.
_STRONGEST_IF_DENSE = 0.5
# What is left of the squared error has to be less than this.
_WORTH_IT, _WORTH_AN_OP = 0.9, 0.7
_FIXED = "fixed"


class _Side(NamedTuple):
    """The input or the output channels of a weight."""

    weight: Weight
    is_input: bool


def _passes_scales(node: Node) -> bool:
    """Whether scaling the channels of its operands scales those of its result alike."""
    if not node.inputs:
        return False
    x, *others = node.inputs
    if x.const is not None or x.shape[-1:] != node.output.shape[-1:] or x.ndim < 2:
        return False
    if node.op == "add":
        return others[0].const is None and others[0].shape == x.shape
    if node.op == "bias_add":
        return others[0].const is not None
    if node.op == "pad_edges":
        return others[0].const is not None and not others[0].const
    if node.op == "mean":
        return x.ndim - 1 not in node.params["axes"]
    return node.op in ("relu", "max_pool", "avg_pool", "reshape")


def _sharing_scales(graphs: Sequence[Graph], weights: Sequence[Weight]) -> Iterator[set[Hashable]]:
    """Sets of values and of layers' sides that can be rescaled only together."""
    sets = DisjointSet([_FIXED])

    def join(first: Hashable, *others: Hashable) -> None:
        for each in (first, *others):
            sets.add(each)
            sets.merge(first, each)

    weight_of = {node: weight for weight in weights for node in weight.layers}
    for weight in weights:
        if len(weight.layers) < len(weight.uses):
            join(_FIXED, _Side(weight, True), _Side(weight, False))
    for graph in graphs:
        for region in graph.regions():
            join(_FIXED, *region.inputs, *region.outputs)
        for node in graph.walk():
            if node in weight_of:
                join(node.inputs[0], _Side(weight_of[node], True))
                join(node.output, _Side(weight_of[node], False))
            elif len(node.outputs) == 1 and _passes_scales(node):
                join(node.output, node, *(x for x in node.inputs if x.const is None))
            else:
                join(_FIXED, *node.inputs, *node.outputs)
    return (members for members in sets.subsets() if _FIXED not in members)


def _with_inputs_scaled(array: np.ndarray, groups: int, factors: np.ndarray) -> np.ndarray:
    by_group = array.reshape(groups, -1, array.shape[-1])
    return np.reshape(by_group * factors.reshape(groups, 1, -1), array.shape)


def _best_factors(
    readers: Sequence[Weight],
    precisions: Mapping[Weight, str],
    seen: Statistics,
    policy: Policy,
    worth: float,
) -> np.ndarray | None:
    """By how much to divide each input channel of these layers; None if it gains too little."""
    samples = {w: rows for w in readers if (rows := seen.inputs(w)) is not None}
    if not samples or len(samples) < len(readers):
        return None
    sizes = []
    for weight, rows in samples.items():
        rows = rows if precisions[weight] in CALIBRATED else layers.clip_norms(rows)
        size = np.sqrt(np.abs(rows).max((0, 1)) * np.sqrt(np.square(rows).mean((0, 1))))
        sizes.append(size / (size.max() + 1e-30))
    size = np.max(sizes, 0)
    if not size.any():
        return None
    # A channel that the examples left small may not always be, so none is raised above the others.
    excess = np.maximum(size / np.quantile(size[size > 0], 0.25), 1)

    def loss(factors: np.ndarray) -> float:
        total = 0.0
        for weight, rows in samples.items():
            if (precision := precisions[weight]) in (FULL, HALF):
                continue
            array = weight.array[layers.sampled_channels(len(weight.array), weight.groups)]
            matrix = _with_inputs_scaled(array, weight.groups, factors).reshape(len(array), -1)
            inputs = rows / factors
            rounded = layers.quantise(matrix, precision, inputs, policy, fit=False).dequantise()
            total += layers.squared_error(matrix, rounded, precision, inputs, policy, weight.groups)
        return total

    best, least = None, (last := loss(np.ones_like(excess)))
    limit = worth * least
    is_fixed = any(w.array.ndim == 2 and precisions[w] in CALIBRATED for w in readers)
    strongest = _STRONGEST_IF_DENSE if is_fixed and worth == _WORTH_AN_OP else 1
    for factors in (excess**strength for strength in _STRENGTHS if strength <= strongest):
        if (last := loss(factors)) >= least:
            break
        best, least = factors, last
    return best if least < limit else None


def _constant(like: Value, array: np.ndarray) -> Value:
    return Value(array.shape, like.dtype, const=array.astype(like.dtype))


def rescale(
    graphs: Sequence[Graph],
    precisions: Mapping[Weight, str],
    seen: Statistics,
    policy: Policy,
    *,
    may_add_ops: bool,
) -> bool:
    """Equalise the channels that `seen` shows to be uneven, in place; return whether any were."""
    order = {weight: place for place, weight in enumerate(precisions)}
    alone, changed = dict.fromkeys(precisions if may_add_ops else ()), False
    for members in _sharing_scales(graphs, list(precisions)):
        sides = [side for side in members if isinstance(side, _Side)]
        sides.sort(key=lambda side: (order[side.weight], not side.is_input))
        readers = [side.weight for side in sides if side.is_input]
        for weight in readers:
            alone.pop(weight, None)
        if (factors := _best_factors(readers, precisions, seen, policy, _WORTH_IT)) is None:
            continue
        changed = True
        for weight, is_input in sides:
            if is_input:
                weight.replace(_with_inputs_scaled(weight.array, weight.groups, factors))
            else:
                weight.replace(weight.array / factors.reshape(-1, *[1] * (weight.array.ndim - 1)))
        for node in (x for x in members if isinstance(x, Node) and x.op == "bias_add"):
            node.inputs[1] = _constant(node.output, node.inputs[1].const / factors)
    found = {
        weight: factors
        for weight in alone
        if weight.array.ndim == 2
        and (factors := _best_factors([weight], precisions, seen, policy, _WORTH_AN_OP)) is not None
    }
    divide_inputs(graphs, found)
    return changed or bool(found)


def divide_inputs(graphs: Sequence[Graph], found: Mapping[Weight, np.ndarray]) -> None:
    """Move factors into weights: layer(x, w) -> layer(x / factors, w * factors)."""
    edits = Multiplications()
    for weight, factors in found.items():
        weight.replace(_with_inputs_scaled(weight.array, weight.groups, factors))
        for use in weight.uses:
            if not use.is_layer:  # A tied embedding.
                edits.after(use.node, 1 / factors)
            elif not _fold_into_norm(use.node.inputs[0], factors):
                edits.before(Use(use.node, 0), 1 / factors)
    for graph in graphs:
        edits.insert(graph.regions())
        prune(graph)


def _fold_into_norm(x: Value, factors: np.ndarray) -> bool:
    """Divide the scale of the norm that gives `x`, if there is one: y * s -> y * (s / factors)."""
    source = x
    while (view := source.made_by("reshape")) and source.uses == 1:
        source = view.inputs[0]
    if (norm := source.made_by("mul")) and source.uses == 1 and source.shape[-1:] == x.shape[-1:]:
        for place, scale in enumerate(norm.inputs):
            if scale.const is not None and scale.const.size == len(factors) == scale.shape[-1]:
                norm.inputs[place] = _constant(scale, scale.const / factors)
                return True
    return False
