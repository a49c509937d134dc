"""Splitting complex values into pairs of real ones, for runtimes with no complex type.

What stays complex, such as an output, is refused when the graph is legalised.
"""

from jax2tf import dtypes
from jax2tf.decompose import decompositions, with_params
from jax2tf.errors import Obstacle
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites, rewrite, types_of
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.table import keywords
from jax2tf.ir.target import Target
from jax2tf.passes.canonical import CANONICAL
from jax2tf.passes.legalise import DecompositionInliner
from jax2tf.passes.pairs import MOVES, Pairing

_PAIRS = Pairing(
    dtypes.COMPLEX64, dtypes.FLOAT32, "complex", ("real", "imag"), lambda z: (z.real, z.imag)
)
_PART_BY_PART = {
    *MOVES,
    *("add", "sub", "neg", "reduce_sum", "cumsum", "reduce_window_sum", "segment_sum"),
}


def split_complex(graph: Graph, target: Target) -> Graph:
    """op(z) -> complex(its decomposition on real(z) and imag(z))."""
    if dtypes.COMPLEX64 in target.dtypes or not _PAIRS.occurs_in(graph):
        return graph
    inliner, enclosing = DecompositionInliner(), list[str]()

    def split(b: Builder, node: Node) -> list[Value] | None:
        if not all(_PAIRS.is_split(z) for z in node.inputs if z.dtype == dtypes.COMPLEX64):
            return None
        if node.op in _PART_BY_PART:
            return _PAIRS.part_by_part(b, node)
        if node.op in enclosing and node.op not in ops.ELEMENTWISE:
            return None  # Its decomposition leads back to itself.
        enclosing.append(node.op)
        try:
            for function in decompositions(node, target):
                if not set(node.params) <= keywords(function):
                    break
                if results := inliner.inline(b, node, with_params(function, node, target)):
                    return results
        except NotImplementedError as refusal:
            params = {"obstacle": Obstacle(node.op, str(node.source), str(refusal))}
            return b.add("refused", [], types_of(node.outputs), params)
        finally:
            enclosing.pop()
        return None

    return rewrite(graph, Rewrites(CANONICAL, _PAIRS.rewrites(split)))
