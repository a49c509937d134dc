"""Primitives in terms of other primitives, written in JAX."""

import functools
from collections.abc import Callable, Iterator

from jax2tf.decompose import (
    bits,
    casts,
    collectives,
    complex,
    convolution,
    domains,
    dot,
    elementwise,
    fourier,
    gamma,
    generators,
    incomplete,
    indexing,
    integers,
    layers,
    ordering,
    pairs,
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
from jax2tf.frontend.trees import Tree
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table, keywords
from jax2tf.ir.target import Target

# Where two modules have the same primitive, the later one is asked first.
_MODULES = (
    *(bits, casts, collectives, transcendental, complex, convolution, dot, elementwise, fourier),
    *(gamma, generators, incomplete, indexing, integers, layers, ordering, random, reductions),
    *(rounding, scatter, shapes, sorting, special, windows, uint32_halves, pairs, domains),
    *(cholesky, eig, householder, jacobi, lu, schur, solves),
)
BUILT_IN = Table(*(module.DECOMPOSITIONS for module in _MODULES))


def decompositions(node: Node, target: Target) -> Iterator[Callable[..., Tree]]:
    """Those that apply, the user's first. Each may still decline."""
    for table in (USERS_DECOMPOSITIONS, BUILT_IN):
        yield from table.matching(node, target)


def with_params(
    function: Callable[..., Tree], node: Node, target: Target
) -> functools.partial[Tree]:
    """A decomposition as a function of a node's operands alone. It may ask for three more facts."""
    params, wanted = dict(node.params), keywords(function)
    if "out_shape" in wanted:
        params["out_shape"] = node.output.shape
    if "out_dtype" in wanted:
        params["out_dtype"] = node.output.dtype
    if "features" in wanted:
        params.setdefault("features", target.features)
    return functools.partial(function, **params)
