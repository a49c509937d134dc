"""Storing JAX's low-precision weights without loss, where a runtime lacks their dtype."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.errors import listing
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target
from jax2tf.passes.fold import NARROW
from jax2tf.passes.pipeline import lower
from jax2tf.quantise import float16, rounding
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import HALF
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.weights import Weight, find_weights, is_large


def lower_with_float_weights(graph: Graph, target: Target, *, halves: bool) -> Graph:
    """Lower a graph, with its low-precision weights as float32; 16-bit ones only with `halves`."""
    kinds, widening = NARROW if halves else NARROW - dtypes.HALVES, Rewrites()

    @widening.on("convert_element_type", "cast")
    def fold_cast_to_float(b: Builder, node: Node) -> Value | None:
        """cast(constant) -> a float constant."""
        (x,) = node.inputs
        if x.const is None or x.dtype not in kinds or not dtypes.is_float(node.output.dtype):
            return None
        return b.constant(x.const.astype(np.float32).astype(node.output.dtype, copy=False), like=x)

    @widening.on("gather")
    def gather_from_floats(b: Builder, node: Node) -> Value | None:
        """gather(table, i) -> cast(gather(float table, i)), or int32 would carry the table."""
        (table, indices), result = node.inputs, node.output
        if table.const is None or table.dtype not in kinds or not is_large(table.const):
            return None
        wide = b.constant(table.const.astype(np.float32), like=table)
        (rows,) = b.add("gather", [wide, indices], [(result.shape, wide.dtype)], node.params)
        return b.op("cast", rows, dtype=result.dtype)

    target = dataclasses.replace(target, rewrites=Rewrites(widening, target.rewrites))
    is_narrow = any(x.const is not None and x.dtype in kinds for x in graph.operands())
    return lower(rewrite(graph, widening) if is_narrow else graph, target, frozen=True)


def store(
    graphs: Mapping[str, Graph], runtime: str, policy: Policy, *, may_scale: bool
) -> QuantisedGraphs:
    """Store low-precision weights in as few bits as hold them exactly. Arithmetic stays in floats.

    Without `may_scale` no layer's input is made smaller, which float16 arithmetic would not bear.
    """
    result = QuantisedGraphs(graphs)
    halves: list[tuple[Weight, float]] = []
    grown: dict[tuple[np.dtype, str], list[str]] = {}
    operands = (x for graph in graphs.values() for x in graph.operands())
    if not any(x.const is not None and x.first_form.dtype in NARROW for x in operands):
        return result
    for weight in find_weights(graphs.values()):
        dtype = weight.uses[0].value.first_form.dtype
        if dtype not in NARROW or not is_large(weight.array):
            continue
        recovered = None
        if dtypes.is_integer(dtype) and weight.has_rows and policy.integer_weight_bits:
            recovered = rounding.recover(weight.matrix, dtype)
        if recovered and recovered.bits in policy.integer_weight_bits:
            result.layers |= {use.node: QuantisedLayer(recovered) for use in weight.uses}
            continue
        scale = float16.exact_scale(weight.array, float16.LARGEST_SCALE if may_scale else 1)
        if scale:
            halves.append((weight, scale))
        if not scale or dtype.itemsize < 2:
            grown.setdefault((dtype, HALF if scale else "float32"), []).append(weight.label)
    result.constants |= dict.fromkeys(float16.scale_weights(graphs.values(), halves), HALF)
    for (dtype, stored), labels in grown.items():
        why = (
            "float16 cannot hold their range"
            if dtype in dtypes.HALVES
            else "they are not integers times a scale in a form that it holds"
        )
        result.warnings.append(
            f"the file is larger than the weights: {runtime} has no {dtype} weights as "
            f"such, and {why}, so these are in {stored}: {listing(labels)}. quantize shrinks them"
        )
    return result
