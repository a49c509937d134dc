"""The order of the passes."""

from jax2tf.ir.builder import Rewrites, rewrite
from jax2tf.ir.graph import Graph, prune
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.fold import FOLD
from jax2tf.passes.legalise import legalise
from jax2tf.passes.loops import drop_dead_state
from jax2tf.passes.simplify import SIMPLIFY
from jax2tf.targets import Target

CLEANUP = Rewrites(CANONICAL, FOLD, SIMPLIFY)


def lower(graph: Graph, target: Target, *, optimise: bool = True, evaluate: object = None) -> Graph:
    """From an imported graph to one in which every node has a rule for `target`."""
    if not optimise:
        return legalise(graph, target, CANONICAL)
    graph = rewrite(graph, CLEANUP)
    drop_dead_state(graph)
    return legalise(prune(graph), target, CLEANUP)
