"""Lowering for hardware without floats, where no value is NaN or infinite."""

import dataclasses
import functools
import math

import numpy as np

from jax2tf import dtypes
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Range, Value
from jax2tf.ir.pattern import scalar
from jax2tf.ir.target import Feature, Target

BEFORE_LOWERING, INTEGER_FORMS = Rewrites(), Rewrites()
_FINITE = Range(-(2.0**32), 2.0**32)
# They have no integer kernels, and their decompositions need none but those that exist.
_DECOMPOSED = ("cumsum", "reduce_prod")
# Evenly spread over an eighth of a turn.
_DIRECTIONS = np.radians([7.5, 22.5, 37.5])


def prepare(graph: Graph, target: Target) -> tuple[Graph, Target]:
    """The imported graph and the target with which lowering gives ops that integers can compute."""
    graph = rewrite(graph, BEFORE_LOWERING)
    for y in (y for node in graph.walk() for y in node.outputs if dtypes.is_float(y.dtype)):
        y.range = _FINITE.within(y.range)
    decomposed = {op: target.kernels[op] - dtypes.FLOATS for op in _DECOMPOSED if target.has(op)}
    return graph, dataclasses.replace(
        target,
        kernels={**target.kernels, **decomposed},
        features=target.features | {Feature.EXTREMES_KEEP_NAN, Feature.AVERAGES_KEEP_NAN},
        moderate_caches=False,  # Attention over a cache has no integer kernel.
        rewrites=Rewrites(INTEGER_FORMS, target.rewrites),
    )


def _times(b: Builder, x: Value, factor: float) -> Value:
    return b.op("mul", x, b.constant(factor, x.dtype))


@BEFORE_LOWERING.on("abs")
def magnitude_by_projections(b: Builder, node: Node) -> Value | None:
    """abs(z) -> the longest of z's projections on three directions, which is within 0.5%.

    Squares would halve the range of magnitudes that 16 bits can hold.
    """
    if (z := node.inputs[0]).dtype not in dtypes.COMPLEX:
        return None
    parts = [b.op("abs", b.op(part, z, dtype=node.output.dtype)) for part in ("real", "imag")]
    long, short = b.op("max", *parts), b.op("min", *parts)
    gain = 2 / (1 + math.cos(_DIRECTIONS[0]))
    projections = (
        b.op("add", _times(b, long, gain * math.cos(x)), _times(b, short, gain * math.sin(x)))
        for x in _DIRECTIONS
    )
    return functools.reduce(functools.partial(b.op, "max"), projections)


@INTEGER_FORMS.on("gelu")
def gelu_by_logistic(b: Builder, node: Node) -> Value:
    """gelu(x) -> x * logistic(x * (a + b * x^2)): the tanh form, within 5e-4 of the other."""
    (x,), slope = node.inputs, math.sqrt(8 / math.pi)
    factor = b.op("add", _times(b, b.op("square", x), 0.044715 * slope), b.constant(slope, x.dtype))
    return b.op("mul", x, b.op("logistic", b.op("mul", x, factor)))


@INTEGER_FORMS.on("div")
def divide_by_reciprocal(b: Builder, node: Node) -> Value | None:
    """x / y -> x * (1 / y), since a function of one value needs no kernel of its own."""
    x, y = node.inputs
    if not dtypes.is_float(x.dtype) or y.const is not None or scalar(x) is not None:
        return None
    return b.op("mul", x, b.op("div", b.constant(1, y.dtype), y))


@INTEGER_FORMS.on("select")
def drop_nan_filler(b: Builder, node: Node) -> Value | None:
    """select(inside, x, NaN) -> x, as after a lookup, whose indices are clamped."""
    kept = [x for x in node.inputs[1:] if not math.isnan(scalar(x) or 0)]
    return b.broadcast(kept[0], node.output.shape) if len(kept) == 1 else None
