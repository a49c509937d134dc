"""Piecewise linear curves, by which integers compute any function of one value.

Elementwise ops on one array and scalars, such as all those of `log(x + 1e-6)`, are one function.
"""

import dataclasses
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from jax2tf import dtypes
from jax2tf.ir import ops
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.pattern import scalar
from jax2tf.quantise.calibrate import Histogram

# A segment costs a copy of the array. Its error may be this share of the result plus its spread.
_MOST_SEGMENTS, _TOLERANCE = 48, 3e-3
# A result may be this much larger than any in the examples; near a pole it is clipped.
_HEADROOM = 4
_STEPS = np.iinfo(np.int16).max


class Function(NamedTuple):
    argument: Value
    # In order. The last one gives the result.
    nodes: tuple[Node, ...]


class Curve(NamedTuple):
    """Straight lines between these points, and level beyond them."""

    argument: Value
    xs: np.ndarray
    ys: np.ndarray


def find_functions(region: Graph, has_kernel: Callable[[Node], bool]) -> dict[Node, Function]:
    """By its last node, each longest function in which some op lacks a kernel."""
    chains: dict[Value, Function] = {}
    for node in filter(_is_elementwise, region.nodes):
        parts = [chains.get(x, Function(x, ())) for x in node.inputs if scalar(x) is None]
        if len({part.argument for part in parts}) != 1:
            continue
        x = parts[0].argument
        # A layer takes its activation in, and then has no result of its own.
        is_fused = node.op in ("relu", "relu6") and x is node.inputs[0] and x.uses == 1
        if dtypes.is_float(x.dtype) and x.shape == node.output.shape and not is_fused:
            earlier = dict.fromkeys(each for part in parts for each in part.nodes)
            chains[node.output] = Function(x, (*earlier, node))
    found, needed = {}, set(region.outputs)
    for node in reversed(region.nodes):
        if node.effect or not needed.isdisjoint(node.outputs):
            chain = chains.get(node.output) if node.outputs else None
            # A select needs a comparison, which few NPUs have.
            is_needed = chain and any(x.op == "select" or not has_kernel(x) for x in chain.nodes)
            if chain and is_needed and dtypes.is_float(node.output.dtype):
                found[node] = chain
            needed.update([found[node].argument] if node in found else node.operands())
    return found


def _is_elementwise(node: Node) -> bool:
    """A cast between floats is left out, since it may be no operator at all."""
    if node.op in ("cast", "bitcast_convert_type"):
        return not all(dtypes.is_float(x.dtype) for x in (*node.inputs, node.output))
    return node.op in ops.ELEMENTWISE


def fit(
    function: Function,
    domain: tuple[float, float],
    results: Histogram,
    evaluate: Callable[[Graph, np.ndarray], np.ndarray],
) -> Curve:
    """Follow the function over each int16 step of its domain, adding points where it is worst."""
    step = max(-domain[0], domain[1], 1e-8) / _STEPS
    xs = step * np.arange(round(domain[0] / step), max(round(domain[1] / step), 1) + 1)
    limit = _HEADROOM * max(-results.low, results.high)
    ys = evaluate(_on_vectors(function, len(xs)), xs).astype(np.float64).clip(-limit, limit)
    ys = np.interp(xs, xs[~np.isnan(ys)], ys[~np.isnan(ys)])
    allowed = _TOLERANCE * (np.abs(ys) + results.deviation()) + limit / _STEPS + 1e-30
    knots = [0, len(xs) - 1]
    while len(knots) <= _MOST_SEGMENTS:
        excess = np.abs(np.interp(xs, xs[knots], ys[knots]) - ys) / allowed
        if excess.max() <= 1:
            break
        knots = sorted([*knots, int(excess.argmax())])
    return Curve(function.argument, xs[knots], ys[knots])


def _on_vectors(function: Function, length: int) -> Graph:
    """The function as a graph of its own, from a vector to a vector."""
    values = {function.argument: Value((length,), function.argument.dtype)}
    nodes = []
    for node in function.nodes:
        inputs = [
            values.get(x) or Value((), x.dtype, const=np.array(scalar(x), x.dtype))
            for x in node.inputs
        ]
        values[node.output] = result = Value((length,), node.output.dtype)
        nodes.append(dataclasses.replace(node, inputs=inputs, outputs=[result]))
    return Graph([values[function.argument]], nodes, [result])
