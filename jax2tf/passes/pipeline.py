"""The order of the passes."""

from collections.abc import Callable

import numpy as np

from jax2tf.errors import Jax2TfError
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value, prune
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.complex_pairs import split_complex
from jax2tf.passes.fold import FOLD, worth_folding
from jax2tf.passes.hoist import FENCE_LATER, LAST_STEP, hoisting
from jax2tf.passes.layout import LAYOUT, WEIGHTS_LAST
from jax2tf.passes.legalise import legalise
from jax2tf.passes.linear import LINEAR
from jax2tf.passes.loops import drop_dead_state
from jax2tf.passes.merge import merge_products
from jax2tf.passes.onednn import FOR_ONEDNN
from jax2tf.passes.recover import ACTIVATIONS, RECOVER
from jax2tf.passes.simplify import SIMPLIFY
from jax2tf.passes.wasm import FOR_WASM
from jax2tf.passes.words import split_words
from jax2tf.targets import Target

# Gives the results of a graph that has no inputs.
Evaluate = Callable[[Graph], list[np.ndarray]]
CLEANUP = Rewrites(CANONICAL, FOLD, SIMPLIFY)
# Lowered first, so that the passes over kernels see the transposes and reshapes around them.
_LAYERS = frozenset(
    """dot_general conv_general_dilated convolution reduce_window_max average_window
    average_inside_window pad""".split()  # noqa: SIM905
)
_TUNINGS = {None: Rewrites(), "onednn": FOR_ONEDNN, "wasm": FOR_WASM}
_NOT_CONSTANT = {"dim_as_value", "sharding_constraint", "call_tf", "broadcast"}


def _precompute(evaluate: Evaluate) -> Rewrites:
    """Folds any op on constants, where `FOLD` has only those that NumPy can do."""
    rewrites = Rewrites()

    @rewrites.on(ANY_OP)
    def run(b: Builder, node: Node) -> list[Value] | None:
        if node.op in _NOT_CONSTANT or not node.inputs or not worth_folding(node):
            return None
        try:
            return [b.constant(array) for array in evaluate(Graph([], [node], node.outputs))]
        except Jax2TfError:  # It depends on a free dimension, or will be refused with the rest.
            return None

    return rewrites


def _without_dead_state(graph: Graph) -> Graph:
    drop_dead_state(graph)
    return prune(graph)


def lower(
    graph: Graph, target: Target, *, optimise: bool = True, evaluate: Evaluate | None = None
) -> Graph:
    """From an imported graph to one in which every node has a rule for `target`."""
    graph = split_complex(graph, target)
    if not optimise:
        return legalise(graph, target, CANONICAL)
    graph = _without_dead_state(rewrite(graph, CLEANUP))
    recover = Rewrites(CLEANUP, RECOVER, WEIGHTS_LAST, LAST_STEP, hoisting(target))
    if target.assume_finite:
        recover = Rewrites(recover, ACTIVATIONS)
    if evaluate:
        recover = Rewrites(recover, _precompute(evaluate))
    graph = _without_dead_state(rewrite(graph, recover))
    graph = legalise(graph, target, Rewrites(CLEANUP, LAYOUT), only=_LAYERS)
    graph = rewrite(graph, Rewrites(CLEANUP, LINEAR, FENCE_LATER))
    merge_products(graph, target)
    last = Rewrites(CLEANUP, _TUNINGS[target.tuned_for])
    return legalise(split_words(graph, target, CLEANUP), target, last)
