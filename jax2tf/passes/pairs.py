"""Complex values as pairs of real ones, for runtimes with no complex type.

Each result is joined again by a `complex` node, which dies once all its users have been split. One
that stays, as an output or in a loop, is refused when the graph is legalised.
"""

import functools
import inspect
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

import jax2tf.decompose.pairs  # noqa: F401 (registers the decompositions)
from jax2tf import dims, dtypes
from jax2tf.errors import Obstacle
from jax2tf.frontend.importer import inline_jaxpr, trace
from jax2tf.ir import ops
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.passes.canonical import CANONICAL
from jax2tf.registry import DECOMPOSITIONS
from jax2tf.targets import Target

_PARTS = ("real", "imag")
# They do the same to both parts, and never mix them.
_PART_BY_PART = frozenset(
    """add sub neg reduce_sum cumsum reduce_window_sum select reshape transpose broadcast rev
    concatenate split stack unstack tile slice pad take gather dynamic_slice
    dynamic_update_slice""".split()  # noqa: SIM905
)


def split_complex(graph: Graph, target: Target) -> Graph:
    values = (value for node in graph.walk() for value in node.inputs + node.outputs)
    if dtypes.COMPLEX64 in target.dtypes or not any(map(_is_complex, values)):
        return graph
    rewrites = Rewrites(CANONICAL)
    rewrites.on(ANY_OP)(functools.partial(_split, target))
    return rewrite(graph, rewrites)


def _is_complex(value: Value) -> bool:
    return value.dtype == dtypes.COMPLEX64


def _part(b: Builder, z: Value, part: str) -> Value:
    if z.const is not None:
        return b.constant(getattr(z.const, part))
    joined = z.made_by("complex")
    assert joined is not None
    return b.broadcast(joined.inputs[_PARTS.index(part)], z.shape)


def _split(target: Target, b: Builder, node: Node) -> list[Value] | None:
    operands = list(filter(_is_complex, node.inputs))
    if node.op in ("complex", "refused") or not (operands or any(map(_is_complex, node.outputs))):
        return None
    if not all(z.const is not None or z.made_by("complex") for z in operands):
        return None
    if all(dims.is_empty(y.shape) for y in node.outputs):
        return None
    if node.op in _PARTS:
        return [_part(b, operands[0], node.op)]
    if node.op in _PART_BY_PART:
        halves = [_on_part(b, node, part) for part in _PARTS]
        return [b.op("complex", *pair, dtype=dtypes.COMPLEX64) for pair in zip(*halves)]
    if node.op in ops.ELEMENTWISE | {"fft", "dot_general"}:
        return _decomposed(b, node, target)
    return None


def _on_part(b: Builder, node: Node, part: str) -> list[Value]:
    inputs = [_part(b, x, part) if _is_complex(x) else x for x in node.inputs]
    params = dict(node.params)
    if params.get("fill_value") is not None:
        params["fill_value"] = float(getattr(np.complex64(params["fill_value"]), part))
    return b.add(node.op, inputs, [(y.shape, dtypes.FLOAT32) for y in node.outputs], params)


def _decomposed(b: Builder, node: Node, target: Target) -> list[Value] | None:
    for handler in DECOMPOSITIONS.get(node.op, ()):
        if not handler.applies(node, target):
            continue
        keywords = inspect.signature(handler.function).parameters
        if not set(node.params) <= set(keywords) or "out_shape" in keywords:
            return None
        try:
            jaxpr = trace(functools.partial(_whole, handler.function, node.params), node.inputs)
        except _Declined:
            continue
        except NotImplementedError as refusal:
            params = {"obstacle": Obstacle(node.op, str(node.source), str(refusal))}
            return b.add("refused", [], [(y.shape, y.dtype) for y in node.outputs], params)
        results = inline_jaxpr(b, jaxpr, node.inputs)
        return [b.broadcast(got, y.shape) for got, y in zip(results, node.outputs)]
    return None


class _Declined(Exception):
    pass


def _whole(function: Callable[..., Any], params: Mapping[str, Any], *arrays: Any) -> Any:
    if (results := function(*arrays, **params)) is NotImplemented:
        raise _Declined
    return results
