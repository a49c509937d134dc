"""Complex values as pairs of real ones, for runtimes with no complex type.

What stays complex, such as an output, is refused when the graph is legalised.
"""

import functools

import jax
from jax.errors import InconclusiveDimensionOperation

from jax2tf import dtypes
from jax2tf.decompose import decompositions, with_params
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
_PART_BY_PART = {
    *MOVES,
    *("add", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum", "segment_sum"),
}


def split_complex(graph: Graph, target: Target) -> Graph:
    if dtypes.COMPLEX64 in target.dtypes or not _PAIRS.occurs_in(graph):
        return graph
    split = functools.partial(_split, target, [])
    return rewrite(graph, Rewrites(CANONICAL, _PAIRS.rewrites(split)))


def _split(target: Target, enclosing: list[str], b: Builder, node: Node) -> list[Value] | None:
    if not all(_PAIRS.is_split(z) for z in node.inputs if z.dtype == dtypes.COMPLEX64):
        return None
    if node.op in _PART_BY_PART:
        return _PAIRS.part_by_part(b, node)
    if node.op in enclosing and node.op not in ops.ELEMENTWISE:
        return None  # Its decomposition leads back to itself.
    enclosing.append(node.op)
    try:
        return _decomposed(b, node, target)
    finally:
        enclosing.pop()


def _decomposed(b: Builder, node: Node, target: Target) -> list[Value] | None:
    values = node.inputs + node.outputs
    wide = any(x.dtype.itemsize > 4 and x.dtype != dtypes.COMPLEX64 for x in values)
    for function in decompositions(node, target):
        if not set(node.params) <= keywords(function):
            return None
        try:
            with jax.enable_x64(wide):
                bound = with_params(function, node, target)
                jaxpr = trace_unless_declined(bound, node.inputs, node.outputs)
        except InconclusiveDimensionOperation:
            return None
        except NotImplementedError as refusal:
            params = {"obstacle": Obstacle(node.op, str(node.source), str(refusal))}
            return b.add("refused", [], types_of(node.outputs), params)
        if jaxpr is not None:
            results = zip(inline_jaxpr(b, jaxpr, node.inputs), node.outputs)
            fit = b.broadcast if node.op in ops.ELEMENTWISE else b.reshape
            return [fit(got, y.shape) for got, y in results]
    return None
