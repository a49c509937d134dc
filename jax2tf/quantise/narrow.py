"""Weights that are narrow in JAX, for a runtime that lacks their dtype."""

import dataclasses
from collections.abc import Collection, Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.errors import listing
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target
from jax2tf.passes.fold import NARROW
from jax2tf.passes.pipeline import lower
from jax2tf.quantise import float16, rounding
from jax2tf.quantise.precision import Layer, Precision
from jax2tf.quantise.recipe import HALF
from jax2tf.quantise.weights import Weight, find_weights, is_large


def lower_widened(graph: Graph, target: Target, *, halves: bool) -> Graph:
    """Lowered, with narrow weights as float32 constants. Half floats only if that is asked for."""
    kinds, widening = NARROW if halves else NARROW - dtypes.HALVES, Rewrites()

    @widening.on("convert_element_type", "cast")
    def widened(b: Builder, node: Node) -> Value | None:
        (x,) = node.inputs
        if x.const is None or x.dtype not in kinds or not dtypes.is_float(node.output.dtype):
            return None
        return b.constant(x.const.astype(np.float32).astype(node.output.dtype, copy=False), like=x)

    @widening.on("gather")
    def rows_of_floats(b: Builder, node: Node) -> Value | None:
        """A table of codes, which would otherwise be carried in 32 bits."""
        (table, indices), result = node.inputs, node.output
        if table.const is None or table.dtype not in kinds or not is_large(table.const):
            return None
        wide = b.constant(table.const.astype(np.float32), like=table)
        (rows,) = b.add("gather", [wide, indices], [(result.shape, wide.dtype)], node.params)
        return b.op("cast", rows, dtype=result.dtype)

    target = dataclasses.replace(target, rewrites=Rewrites(widening, target.rewrites))
    is_narrow = any(x.const is not None and x.dtype in kinds for x in graph.operands())
    return lower(rewrite(graph, widening) if is_narrow else graph, target, frozen=True)


def kept_narrow(
    graphs: Mapping[str, Graph], target: Target, code_bits: Collection[int], *, scales: bool = True
) -> Precision:
    """Stores them in as few bits as give the same numbers. Arithmetic stays in floats.

    Without `scales` no layer's input is made smaller, which float16 arithmetic would not bear.
    """
    decided = Precision(graphs)
    halves: list[tuple[Weight, float]] = []
    grown: dict[tuple[np.dtype, str], list[str]] = {}
    operands = (x for graph in graphs.values() for x in graph.operands())
    if not any(x.const is not None and x.first_form.dtype in NARROW for x in operands):
        return decided
    for weight in find_weights(graphs.values()):
        dtype = weight.uses[0].value.first_form.dtype
        if dtype not in NARROW or not is_large(weight.array):
            continue
        coded = None
        if dtypes.is_integer(dtype) and weight.has_rows and code_bits:
            coded = rounding.recovered(weight.matrix, dtype)
        if coded and coded.bits in code_bits:
            decided.layers |= {use.node: Layer(coded) for use in weight.uses}
            continue
        scale = float16.exact_scale(weight.array, float16.LARGEST_SCALE if scales else 1)
        if scale:
            halves.append((weight, scale))
        if not scale or dtype.itemsize < 2:
            grown.setdefault((dtype, HALF if scale else "float32"), []).append(weight.label)
    decided.constants |= dict.fromkeys(float16.scale_weights(graphs.values(), halves), HALF)
    for (dtype, stored), labels in grown.items():
        why = (
            "float16 cannot hold their range"
            if dtype in dtypes.HALVES
            else "they are not codes times a scale in a form that it holds"
        )
        decided.warnings.append(
            f"the file is larger than the weights: {target.name} has no {dtype} weights as "
            f"such, and {why}, so these are in {stored}: {listing(labels)}. quantize shrinks them"
        )
    return decided
