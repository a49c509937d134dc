"""Decompositions: ops in terms of other ops, written in JAX.

Each takes an op's operands, and its parameters by keyword. It may return NotImplemented to pass the
op to the next one, or raise NotImplementedError to refuse it with a reason.
"""

import functools
from collections.abc import Iterator

from jax2tf.decompose import (
    basic_kernels,
    bits,
    cached_attention,
    casts,
    collectives,
    complex,
    complex_pairs,
    convolution,
    domains,
    dot,
    elementwise,
    float_bits,
    fourier,
    gamma,
    generators,
    incomplete,
    indexing,
    integers,
    layers,
    random,
    reductions,
    rounding,
    scatter,
    shapes,
    sorting,
    special,
    transcendental,
    uint32_halves,
    windows,
)
from jax2tf.decompose.linalg import cholesky, eig, householder, jacobi, lu, schur, solves
from jax2tf.frontend.trees import Function, Tree
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table, keywords
from jax2tf.ir.target import Target

# Where two modules have the same primitive, the later one is asked first.
_MODULES = (
    *(bits, casts, float_bits, collectives, transcendental, complex, convolution, dot, elementwise),
    *(fourier, gamma, generators, incomplete, indexing, integers, layers, random, reductions),
    *(rounding, scatter, shapes, sorting, special, windows, uint32_halves, complex_pairs, domains),
    *(cholesky, eig, householder, jacobi, lu, schur, solves, cached_attention, basic_kernels),
)
BUILT_IN = Table(*(module.DECOMPOSITIONS for module in _MODULES))


def decompositions(node: Node, target: Target) -> Iterator[Function]:
    """The decompositions whose conditions a node meets, in the order to try: the user's first."""
    for table in (USERS_DECOMPOSITIONS, BUILT_IN):
        yield from table.matching(node, target)


def with_params(function: Function, node: Node, target: Target) -> functools.partial[Tree]:
    """Bind a decomposition to a node's parameters, which leaves a function of its operands.

    A decomposition may also name these keywords: `out_shape` and `out_dtype` of the first result,
    `may_be_nan` with a flag for each operand, and the target's `features`.
    """
    params, wanted = dict(node.params), keywords(function)
    if "out_shape" in wanted:
        params["out_shape"] = node.output.shape
    if "out_dtype" in wanted:
        params["out_dtype"] = node.output.dtype
    if "may_be_nan" in wanted:
        params.setdefault("may_be_nan", tuple(range_of(x).nan for x in node.inputs))
    if "features" in wanted:
        params.setdefault("features", target.features)
    return functools.partial(function, **params)
