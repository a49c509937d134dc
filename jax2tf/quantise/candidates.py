"""The layers of a model that can be quantised, and the precisions that each may have."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass

import numpy as np

from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.quantise import rounding
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import (
    BITS,
    CALIBRATED,
    FINE,
    FULL,
    HALF,
    WEIGHTS_ONLY,
    Recipe,
    chosen_for,
)
from jax2tf.quantise.weights import Weight, is_large


@dataclass(eq=False)
class Layer:
    """What gets one precision: a weight with the nodes that read it, an op, or some state."""

    name: str
    nodes: Sequence[Node]
    # The precisions that it may have, from the first choice to the widest.
    choices: tuple[str, ...]
    weight: Weight | None = None
    # Why its first choice is not the recipe's precision.
    reason: str = ""
    is_set_by_recipe: bool = False
    # For state, and what a loop or a branch gives: the values that hold it.
    carried: Sequence[Value] = ()

    @property
    def size(self) -> int:
        return self.weight.array.size if self.weight else 0

    @property
    def source(self) -> str:
        return str(self.nodes[0].source) if self.nodes else "the signature"

    def prefer_not(self, precisions: Collection[str], reason: str) -> None:
        """Rule these out as a precaution, unless the recipe has set this layer's precision."""
        if not self.is_set_by_recipe:
            self.rule_out(precisions, reason)

    def rule_out(self, precisions: Collection[str], reason: str) -> None:
        """Take these from its choices. float32 always remains."""
        left = tuple(x for x in self.choices if x == FULL or x not in precisions) or (FULL,)
        if left[0] != self.choices[0]:
            self.reason = reason
        self.choices = left


Precisions = Mapping[Layer, str]


def find_layers(
    graphs: Iterable[Graph], weights: Sequence[Weight], recipe: Recipe, policy: Policy
) -> list[Layer]:
    """A layer for each weight, except those that are too small to be worth a mention."""
    every = {node for weight in weights for node in weight.layers}
    last = {node for graph in graphs for node in _last_layers(graph, every)}
    found = []
    for weight in weights:
        named = chosen_for(recipe, weight.names)
        asked = named or recipe.precision
        choices = (FULL,) if asked == FULL else (asked, *policy.fallbacks[asked], FULL)
        if recipe.integer_io and asked in CALIBRATED:
            if not weight.layers:  # It is quantised as the op that reads it is.
                continue
            choices = tuple(dict.fromkeys([asked, "int16", FINE]))
        nodes = weight.layers or [use.node for use in weight.uses]
        layer = Layer(weight.label, nodes, choices, weight, is_set_by_recipe=bool(named))
        impossible = _impossible_precisions(weight, policy)
        layer.rule_out(impossible, next(filter(None, map(impossible.get, choices)), ""))
        if named:
            layer.choices, layer.reason = layer.choices[:1], layer.reason or "the recipe says so"
        elif layer.choices[0] == "int8" and not recipe.integer_io and last.issuperset(nodes):
            layer.rule_out(["int8"], "it gives the output, which 256 values would blur")
        if layer.choices != (FULL,) or layer.reason:
            found.append(layer)
    return found


def _is_whole(array: np.ndarray) -> bool:
    return np.array_equal(array, np.rint(array))


def _impossible_precisions(weight: Weight, policy: Policy) -> dict[str, str]:
    """The precisions that a weight cannot have, each with a reason if that is worth telling."""
    array, found = weight.array, {}
    if array.ndim != 2 or not weight.has_rows:
        found["int4"] = "int4 is for dense layers and tables only"
    elif array.shape[1] % policy.block_size:
        found["int4"] = (
            f"int4 needs a multiple of {policy.block_size} inputs, and it has {array.shape[1]}"
        )
    if not weight.layers:
        found |= dict.fromkeys([*CALIBRATED, "dynamic"], "")
    if not weight.has_rows and all(use.node.op not in ("matmul", "conv3d") for use in weight.uses):
        found[WEIGHTS_ONLY] = "it is a constant and no layer's weight"
    if not policy.expands_weights and (weight.layers or not weight.has_rows):
        found[WEIGHTS_ONLY] = ""
    if not rounding.fits_float16(array):
        found |= dict.fromkeys([HALF, "int4"], "it holds numbers beyond float16's range")
    if not weight.layers and (HALF in found or (_is_whole(array[:1]) and _is_whole(array))):
        is_exact = HALF not in found and np.array_equal(array, array.astype(np.float16))
        barred = BITS.keys() - {HALF} if is_exact else BITS.keys()
        found |= dict.fromkeys(barred, "it is a mask, or a table of whole numbers")
    if not np.isfinite([array.min(), array.max()]).all():
        found |= dict.fromkeys(BITS, "it holds numbers that are not finite")
    if not is_large(array):
        found |= dict.fromkeys(BITS.keys() - set(CALIBRATED), "")
    return found


def _holders(graph: Graph, layers: Collection[Node]) -> set[Node]:
    """The graph's own nodes that are layers, or have one in a region."""
    return {n for n in graph.nodes if any(x in layers for x in Graph([], [n], []).walk())}


def hidden_layers(graph: Graph, layers: Collection[Node]) -> set[Node]:
    """The layers that read what another has computed, and not the model's inputs."""
    holders, after_a_layer, found = set(layers), set[Value](), set()
    holders |= _holders(graph, layers)
    for node in graph.walk():
        follows = not after_a_layer.isdisjoint(node.inputs)
        if follows or node in holders:
            after_a_layer.update(node.outputs)
        if follows and node in layers:
            found.add(node)
    return found


def _last_layers(graph: Graph, layers: Collection[Node]) -> set[Node]:
    """The dense layers that follow other layers, and that none follows."""
    holders, before_a_layer = _holders(graph, layers), set[Value]()
    for node in reversed(graph.nodes):
        if node in holders or not before_a_layer.isdisjoint(node.outputs):
            before_a_layer.update(node.operands())
    hidden = hidden_layers(graph, layers).intersection(graph.nodes)
    return {node for node in hidden if node.op == "matmul" and node.output not in before_a_layer}
