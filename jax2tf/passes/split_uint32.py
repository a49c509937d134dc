"""Splitting uint32 values into 16-bit halves, so that `jax.random` is exact on WebGL too."""

from collections.abc import Hashable

import jax

from jax2tf import dtypes
from jax2tf.decompose.uint32_halves import ARITHMETIC, Word
from jax2tf.frontend import compat
from jax2tf.frontend.importer import inline_jaxpr, trace
from jax2tf.ir.builder import Builder, Rewrites, params_key, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target
from jax2tf.passes.legalise import legalise
from jax2tf.passes.merge_random import ON_KEYS
from jax2tf.passes.pairs import MOVES, Pairing
from jax2tf.passes.simplify import CLEANUP

_HALVES = Pairing(
    dtypes.UINT32,
    dtypes.INT32,
    "join_halves",
    ("upper_half", "lower_half"),
    lambda word: (word >> 16, word & 0xFFFF),
)
# Decomposed first, since their arithmetic is what has to be split.
_GENERATORS = ON_KEYS | frozenset(
    """random_seed random_gamma random_poisson threefry2x32 threefry4x32 philox2x32 philox4x32
    mulhi iota_2x32_shape rng_bit_generator""".split()  # noqa: SIM905
)


def split_uint32(graph: Graph, target: Target) -> Graph:
    """op(x: uint32) -> join_halves(op on upper_half(x) and lower_half(x), as int32)."""
    if not _HALVES.occurs_in(graph):
        return graph
    graph = legalise(graph, target, CLEANUP, only=_GENERATORS)
    return rewrite(graph, Rewrites(CLEANUP, _HALVES.rewrites(_WordSplitter())))


class _WordSplitter:
    def __init__(self) -> None:
        self._traces: dict[Hashable, compat.Jaxpr] = {}

    def __call__(self, b: Builder, node: Node) -> list[Value] | None:
        words = [x for x in node.inputs if x.dtype == dtypes.UINT32]
        if node.op in MOVES:
            return _HALVES.part_by_part(b, node) if any(map(_HALVES.is_split, words)) else None
        if node.op == "sort":
            keys = len(_HALVES.flat_types(node.inputs[: node.params["num_keys"]]))
            inputs, types = _HALVES.flat(b, node.inputs), _HALVES.flat_types(node.outputs)
            outputs = b.add("sort", inputs, types, {**node.params, "num_keys": keys})
            return _HALVES.joined(b, outputs, node.outputs)
        if node.op not in ARITHMETIC or words != node.inputs:
            return None
        halves = _HALVES.flat(b, words)
        results = inline_jaxpr(b, self._trace(node, halves), halves)
        return _HALVES.joined(b, results, node.outputs) if results else None

    def _trace(self, node: Node, halves: list[Value]) -> compat.Jaxpr:
        def compute(*arrays: jax.Array) -> object:
            return ARITHMETIC[node.op](*map(Word, arrays[::2], arrays[1::2]), **node.params)

        key = (node.op, params_key(node.params), *(half.shape for half in halves))
        if key not in self._traces:
            self._traces[key] = trace(compute, halves)
        return self._traces[key]
