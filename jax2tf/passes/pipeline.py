"""The passes that lower an imported graph to one that a target can run, in order."""

from collections.abc import Callable, Collection
from functools import partial
from typing import NamedTuple

from jax2tf.errors import UnsupportedError
from jax2tf.ir import verifier
from jax2tf.ir.builder import Rewrites, rewrite
from jax2tf.ir.graph import Graph
from jax2tf.ir.target import Target
from jax2tf.passes import fuse_activations
from jax2tf.passes.cache_updates import update_in_place
from jax2tf.passes.cached_attention import FUSE_CACHED_ATTENTION
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.complex_pairs import split_complex
from jax2tf.passes.effects import dropping_effects
from jax2tf.passes.fold import PRECOMPUTE, fold_obstacles
from jax2tf.passes.fuse_attention import FUSE_ATTENTION
from jax2tf.passes.fuse_layers import FUSE_ACTIVATIONS, FUSE_LAYERS
from jax2tf.passes.fuse_linear import FUSE_LINEAR
from jax2tf.passes.fuse_norms import FUSE_LAYER_NORM, FUSE_RMS_NORM
from jax2tf.passes.fuse_recurrent import fusing_cells
from jax2tf.passes.fuse_resize import FUSE_RESIZE
from jax2tf.passes.guard import guard_inputs
from jax2tf.passes.hoist import LAST_STEP, SINK_FENCES, hoisting
from jax2tf.passes.layout import LAYOUT, WEIGHTS_LAST
from jax2tf.passes.legalise import is_legal, legalise
from jax2tf.passes.long_sums import split_long_sums
from jax2tf.passes.loops import drop_dead_state
from jax2tf.passes.merge_matmuls import merge_matmuls
from jax2tf.passes.merge_random import merge_random_draws
from jax2tf.passes.simplify import CLEANUP
from jax2tf.passes.split_uint32 import split_uint32
from jax2tf.passes.unroll import unroll_scans
from jax2tf.passes.vectorise import VECTORISE_SCANS

# These are fused only for a target that lists them. Any other keeps the model's own spelling, which
# is the decomposition that rounds as JAX does.
_COMPOSITES = {
    "layer_norm": FUSE_LAYER_NORM,
    "rms_norm": FUSE_RMS_NORM,
    "attention": FUSE_ATTENTION,
    "resample": FUSE_RESIZE,
    "clip": fuse_activations.FUSE_CLIP,
    "elu": fuse_activations.FUSE_ELU,
    "hard_sigmoid": fuse_activations.FUSE_HARD_SIGMOID,
    "leaky_relu": fuse_activations.FUSE_LEAKY_RELU,
    "log_softmax": fuse_activations.FUSE_LOG_SOFTMAX,
    "softplus": fuse_activations.FUSE_SOFTPLUS,
}
# Legalised first, so that the passes after them see the transposes and reshapes around each kernel.
_LAYERS = frozenset(
    """dot_general conv_general_dilated convolution reduce_window_max average_window
    average_inside_window pad attention""".split()  # noqa: SIM905
)


class Pass(NamedTuple):
    name: str
    run: Callable[[Graph], Graph]
    when: bool = True


def lower(graph: Graph, target: Target, *, optimise: bool = True, frozen: bool = False) -> Graph:
    """Turn an imported graph into one that `target` can run.

    `frozen` says that its weights are constants, so that JAX should compute all that it can now.
    """
    lowered = verifier.checked(graph, "import")
    try:
        for step in _all_passes(target, frozen) if optimise else _required_passes(target):
            if step.when:
                lowered = verifier.checked(step.run(lowered), step.name)
    except UnsupportedError as error:
        # What the target cannot run may depend only on weights, which were too large to fold.
        if not frozen or (folded := fold_obstacles(graph, error.obstacles)) is None:
            raise
        return lower(folded, target, optimise=optimise, frozen=frozen)
    return checked_as_legal(lowered, "lowering", target)


def checked_as_legal(graph: Graph, after: str, target: Target) -> Graph:
    return verifier.checked(graph, after, partial(is_legal, target=target))


def _required_passes(target: Target) -> list[Pass]:
    cleanup = Rewrites(dropping_effects(target), CANONICAL)
    return [
        Pass("split_complex", partial(split_complex, target=target)),
        Pass("legalise", partial(legalise, target=target, cleanup=cleanup)),
    ]


def _all_passes(target: Target, frozen: bool) -> list[Pass]:
    interpreted = not target.compiled
    # In the first pass and in the last, since a library's own primitive may hide a check.
    effects = dropping_effects(target)
    layers = Rewrites(FUSE_LAYERS, WEIGHTS_LAST, LAST_STEP, hoisting(target))
    layers = Rewrites(layers, PRECOMPUTE) if frozen else layers
    composites = [fusion for op, fusion in _COMPOSITES.items() if target.has(op)]
    has_caches = target.has("cached_attention") and target.moderate_caches
    caches = _applying(FUSE_CACHED_ATTENTION, needs=["softmax"])
    cells = fusing_cells(target)
    layout, last = Rewrites(CLEANUP, LAYOUT), Rewrites(effects, CLEANUP, target.rewrites)
    return [
        Pass("split_complex", partial(split_complex, target=target)),
        Pass("update_in_place", partial(update_in_place, target=target), when=has_caches),
        Pass("simplify", _applying(effects)),
        Pass("fuse_layers", _applying(layers)),
        Pass("split_long_sums", partial(split_long_sums, in_matmuls=frozen), when=interpreted),
        Pass("guard_inputs", partial(guard_inputs, target=target), when=frozen),
        Pass("fuse_activations", _applying(FUSE_ACTIVATIONS, needs=["max", "min"])),
        Pass("vectorise_scans", _applying(VECTORISE_SCANS, needs=["scan"]), when=interpreted),
        Pass("fuse_cached_attention", caches, when=has_caches),
        Pass("fuse_composites", _applying(*composites), when=bool(composites)),
        Pass("legalise_layers", partial(legalise, target=target, cleanup=layout, only=_LAYERS)),
        Pass("fuse_linear", _applying(FUSE_LINEAR, SINK_FENCES)),
        Pass("fuse_recurrent", _applying(cells, needs=["scan"]), when=bool(cells["scan"])),
        Pass("merge_matmuls", partial(merge_matmuls, target=target)),
        Pass("unroll_scans", unroll_scans, when=target.slow_loops and frozen),
        Pass("merge_random_draws", partial(merge_random_draws, target=target), when=interpreted),
        Pass("split_uint32", partial(split_uint32, target=target), when=target.integers_in_floats),
        Pass("legalise", partial(legalise, target=target, cleanup=last)),
    ]


def _applying(*rewrites: Rewrites, needs: Collection[str] = ()) -> Callable[[Graph], Graph]:
    """A pass of these rewrites and the clean-up ones. It skips a graph with none of `needs`."""

    def run(graph: Graph) -> Graph:
        if needs and not graph.holds(*needs):
            return graph
        return drop_dead_state(rewrite(graph, Rewrites(CLEANUP, *rewrites)))

    return run
