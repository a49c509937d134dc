"""Making layers safe to quantise from their weights alone, where no real input has shown them.

Raw features can differ in scale by many orders of magnitude, and have large offsets. The weights
tell: tiny ones read large features, and a large bias cancels an offset.
"""

from collections.abc import Collection, Iterable, Sequence

import numpy as np

from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node
from jax2tf.quantise.candidates import Layer
from jax2tf.quantise.recipe import BITS, FULL
from jax2tf.quantise.rescale import divide_inputs
from jax2tf.quantise.weights import Weight

# By bits: how much larger than another a channel may be, if the two share a scale.
_LARGEST_RATIO = {4: 16, 8: 16, 16: 1024}
_LARGEST_FACTOR = 2.0**40
# By bits: the root mean square of a bias whose rounding error would break the default budget,
# if what is left once it has cancelled an offset is of the order of 1.
_LARGEST_BIAS = {4: 3, 8: 4, 16: 40}


def _magnitudes(array: np.ndarray, axis: int) -> np.ndarray:
    """The largest magnitude at each index of an axis."""
    others = tuple(other for other in range(array.ndim) if other != axis)
    return np.asarray(np.maximum(array.max(others), -array.min(others)), np.float32)


def _ratio(magnitudes: np.ndarray) -> float:
    return float(magnitudes.max()) / float(magnitudes.min(initial=np.inf, where=magnitudes > 0))


def equalise_inputs(
    graphs: Sequence[Graph],
    layers: Iterable[Layer],
    hidden: set[Node],
    *,
    only_extreme: bool = False,
) -> None:
    """Give all input channels of a layer weights of one size: x @ w -> (x / s) @ (w * s).

    Each feature is then rounded in proportion to what it adds to the result, whatever its unit.
    Convolutions among the `hidden` layers are left alone, since the extra op costs them much.
    """
    found: dict[Weight, np.ndarray] = {}
    for layer in layers:
        if not (weight := layer.weight) or not weight.layers or layer.choices[0] == FULL:
            continue
        is_conv = weight.array.ndim > 2
        if is_conv and (hidden.issuperset(layer.nodes) or len(weight.layers) < len(weight.uses)):
            continue
        by_group = weight.array.reshape(weight.groups, -1, weight.array.shape[-1])
        sizes = np.concatenate([_magnitudes(group, 1) for group in by_group])
        if _ratio(sizes) > _LARGEST_RATIO[16 if only_extreme else BITS[layer.choices[0]]]:
            usual = np.median(sizes[sizes > 0])
            factors = usual / np.where(sizes > 0, sizes, usual)
            found[weight] = factors.clip(1 / _LARGEST_FACTOR, _LARGEST_FACTOR)
    divide_inputs(graphs, found)


def rule_out_offsets(graphs: Sequence[Graph], layers: Iterable[Layer], hidden: set[Node]) -> None:
    """Keep a first layer precise if its bias is so large that it may cancel its inputs' offset."""
    adds = (node for graph in graphs for node in graph.walk() if node.op in ("bias_add", "add"))
    biases = {node.inputs[0].node: node.inputs[1].const for node in adds}
    for layer in layers:
        for node in set(layer.nodes) - hidden:
            if node.op in ops.LINEAR_OPS and (bias := biases.get(node)) is not None:
                size = np.sqrt(np.mean(np.square(bias, dtype=np.float64)))
                coarse = [x for x in BITS if size > _LARGEST_BIAS.get(BITS[x], np.inf)]
                layer.prefer_not(
                    coarse, "its large bias may cancel an offset that no example shows"
                )


def rule_out_sparse(layers: Iterable[Layer], hidden: set[Node], dynamic: Collection[str]) -> None:
    """Keep a first layer's input in floats if its outputs read different features.

    A feature in large units would take the whole range from those that other outputs depend on.
    """
    for layer in layers:
        if (weight := layer.weight) and not hidden.issuperset(weight.layers):
            some = np.abs(weight.matrix[:: -(-len(weight.array) // 256)])
            if np.mean(some < 1e-3 * some.max(1, keepdims=True)) > 0.25:
                layer.prefer_not(dynamic, "it is sparse, and no example shows its inputs' scales")


def rule_out_uneven_stacks(layers: Iterable[Layer]) -> None:
    """Keep a stack of weights precise if its parts differ too much in size to share scales."""
    for layer in layers:
        if (weight := layer.weight) and not weight.layers and weight.array.ndim > 2:
            axes = range(weight.array.ndim - weight.has_rows)
            ratio = max(_ratio(_magnitudes(weight.array, axis)) for axis in axes)
            coarse = [x for x in layer.choices if ratio > 4 * _LARGEST_RATIO.get(BITS[x], np.inf)]
            layer.prefer_not(coarse, "its parts differ too much in size to share their scales")
