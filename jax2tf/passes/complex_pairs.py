"""Complex values as pairs of real ones, for runtimes with no complex type.

What stays complex, such as an output, is refused when the graph is legalised.
"""

import functools

from jax2tf import dtypes
from jax2tf.decompose import decompositions
from jax2tf.errors import Obstacle
from jax2tf.frontend.importer import inline_jaxpr, trace_unless_declined
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, rewrite, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import keywords
from jax2tf.ir.target import Target
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.pairs import MOVES, Pairing

_PAIRS = Pairing(
    dtypes.COMPLEX64, dtypes.FLOAT32, "complex", ("real", "imag"), lambda z: (z.real, z.imag)
)
_PART_BY_PART = {*MOVES, "add", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum"}


def split_complex(graph: Graph, target: Target) -> Graph:
    if dtypes.COMPLEX64 in target.dtypes or not _PAIRS.occurs_in(graph):
        return graph
    return rewrite(graph, Rewrites(CANONICAL, _PAIRS.rewrites(functools.partial(_split, target))))


def _split(target: Target, b: Builder, node: Node) -> list[Value] | None:
    if not all(_PAIRS.is_split(z) for z in node.inputs if z.dtype == dtypes.COMPLEX64):
        return None
    if node.op in _PART_BY_PART:
        return _PAIRS.part_by_part(b, node)
    if node.op in ops.ELEMENTWISE | {"fft", "dot_general"}:
        return _decomposed(b, node, target)
    return None


def _decomposed(b: Builder, node: Node, target: Target) -> list[Value] | None:
    for function in decompositions(node, target):
        if not set(node.params) <= keywords(function) or "out_shape" in keywords(function):
            return None
        try:
            bound = functools.partial(function, **node.params)
            jaxpr = trace_unless_declined(bound, node.inputs, node.outputs)
        except NotImplementedError as refusal:
            params = {"obstacle": Obstacle(node.op, str(node.source), str(refusal))}
            return b.add("refused", [], types_of(node.outputs), params)
        if jaxpr is not None:
            results = inline_jaxpr(b, jaxpr, node.inputs)
            return [b.broadcast(got, y.shape) for got, y in zip(results, node.outputs)]
    return None
