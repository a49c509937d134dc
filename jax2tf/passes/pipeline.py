"""The order of the passes."""

import functools
from collections.abc import Callable, Iterator

from jax2tf.ir import verifier
from jax2tf.ir.builder import Rewrites, rewrite
from jax2tf.ir.graph import Graph, prune
from jax2tf.ir.target import Target
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.chunks import CHUNKS
from jax2tf.passes.complex_pairs import split_complex
from jax2tf.passes.effects import dropping_effects
from jax2tf.passes.fold import FOLD
from jax2tf.passes.fuse_layers import ACTIVATIONS, RECOVER
from jax2tf.passes.fuse_linear import LINEAR
from jax2tf.passes.guard import guard_inputs
from jax2tf.passes.hoist import FENCE_LATER, LAST_STEP, hoisting
from jax2tf.passes.layout import LAYOUT, WEIGHTS_LAST
from jax2tf.passes.legalise import is_legal, legalise
from jax2tf.passes.long_sums import split_long_sums
from jax2tf.passes.loops import drop_dead_state
from jax2tf.passes.merge_matmuls import merge_matmuls
from jax2tf.passes.merge_random import join_draws
from jax2tf.passes.precompute import PRECOMPUTE
from jax2tf.passes.simplify import SIMPLIFY
from jax2tf.passes.split_uint32 import split_uint32
from jax2tf.passes.vectorise import ALL_STEPS

Pass = tuple[str, Callable[[Graph], Graph]]
CLEANUP = Rewrites(CANONICAL, FOLD, SIMPLIFY)
# Lowered first, so that the passes over kernels see the transposes and reshapes around them.
_LAYERS = frozenset(
    """dot_general conv_general_dilated convolution reduce_window_max average_window
    average_inside_window pad""".split()  # noqa: SIM905
)


def lower(graph: Graph, target: Target, *, optimise: bool = True, frozen: bool = False) -> Graph:
    """From an imported graph to one that `target` can run.

    `frozen` says that its weights are constants, so that JAX should compute all that it can now.
    """
    verifier.checked(graph, "import")
    for name, run in _passes(target, optimise, frozen):
        graph = verifier.checked(run(graph), name)
    return checked_as_legal(graph, "lowering", target)


def checked_as_legal(graph: Graph, after: str, target: Target) -> Graph:
    return verifier.checked(graph, after, functools.partial(is_legal, target=target))


def _passes(target: Target, optimise: bool, frozen: bool) -> Iterator[Pass]:
    yield "splitting complex numbers", lambda graph: split_complex(graph, target)
    # In each step that can meet one, since a library's own primitive may hide a check.
    effects = dropping_effects(target)
    if not optimise:
        yield "legalising", lambda graph: legalise(graph, target, Rewrites(effects, CANONICAL))
        return
    recover = [CLEANUP, RECOVER, WEIGHTS_LAST, LAST_STEP, hoisting(target)]
    recover += [PRECOMPUTE] * frozen
    layout, last = Rewrites(CLEANUP, LAYOUT), Rewrites(effects, CLEANUP, target.rewrites)
    yield (
        "simplifying",
        lambda graph: _without_dead_state(rewrite(graph, Rewrites(effects, CLEANUP))),
    )
    yield "recovering layers", lambda graph: _without_dead_state(rewrite(graph, Rewrites(*recover)))
    if not target.compiled:
        yield "splitting long sums", lambda graph: split_long_sums(graph, CLEANUP, frozen)
    if frozen:
        yield "guarding inputs", lambda graph: guard_inputs(graph, target)
    yield "recovering activations", lambda graph: rewrite(graph, Rewrites(CLEANUP, ACTIVATIONS))
    if not target.compiled:
        yield "vectorising", lambda graph: _on_scans(graph, Rewrites(CLEANUP, ALL_STEPS))
    yield "lowering layers", lambda graph: legalise(graph, target, layout, only=_LAYERS)
    yield "folding scales", lambda graph: rewrite(graph, Rewrites(CLEANUP, LINEAR, FENCE_LATER))
    yield "merging products", lambda graph: merge_matmuls(graph, target)
    if target.slow_loops and frozen:
        yield "joining steps", lambda graph: _on_scans(graph, CHUNKS)
    if not target.compiled:
        yield "joining draws", lambda graph: _without_dead_state(join_draws(graph, target, CLEANUP))
    yield "splitting words", lambda graph: split_uint32(graph, target, CLEANUP)
    yield "legalising", lambda graph: legalise(graph, target, last)


def _on_scans(graph: Graph, rewrites: Rewrites) -> Graph:
    if not any(node.op == "scan" for node in graph.walk()):
        return graph
    return _without_dead_state(rewrite(graph, rewrites))


def _without_dead_state(graph: Graph) -> Graph:
    drop_dead_state(graph)
    return prune(graph)
