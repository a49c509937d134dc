"""Storing JAX's low-precision weights without loss, where a runtime lacks their dtype."""

import dataclasses
from collections.abc import Mapping

import numpy as np

from jax2tf import dtypes
from jax2tf.errors import listing
from jax2tf.ir.builder import Builder, Rewrites, rewrite
from jax2tf.ir.graph import Graph, Node, Value
from jax2tf.ir.target import Target
from jax2tf.passes.fold import NARROW, fold_widening
from jax2tf.passes.pipeline import lower
from jax2tf.quantise import float16, rounding
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import HALF
from jax2tf.quantise.result import QuantisedGraphs, QuantisedLayer
from jax2tf.quantise.weights import Weight, find_weights, is_large

# Stands for every weight that the function closes over, since those have no names.
_UNNAMED = ""


def lower_with_float_weights(
    graph: Graph, target: Target, policy: Policy, *, quantising: bool
) -> Graph:
    """Lower a graph, with its low-precision weights as float32 if they will be stored narrow again.

    Other integer weights stay integers, which the graph casts and scales as it runs.
    """
    if quantising:
        return _lower_widened(graph, target, NARROW)
    if not policy.integer_weight_bits:
        return _lower_widened(graph, target, dtypes.FLOAT8)
    kinds = NARROW - dtypes.HALVES
    lowered = _lower_widened(graph, target, kinds)
    if not any(_is_from_integers(x) for x in lowered.operands() if dtypes.is_float(x.dtype)):
        return lowered
    packed = {
        name
        for weight in find_weights([lowered])
        if _is_from_integers(weight.uses[0].value) and is_large(weight.array)
        if not _recover(weight, policy)
        for name in weight.names or [_UNNAMED]
    }
    return _lower_widened(graph, target, kinds, frozenset(packed)) if packed else lowered


def _is_from_integers(x: Value) -> bool:
    dtype = x.first_form.dtype
    return x.const is not None and dtype in NARROW and dtypes.is_integer(dtype)


def _recover(weight: Weight, policy: Policy) -> rounding.QuantisedMatrix | None:
    """The weight as the integers and scales that it was made of, if the file can hold those."""
    x = weight.uses[0].value
    if not (_is_from_integers(x) and weight.has_rows and policy.integer_weight_bits):
        return None
    found = rounding.recover(weight.matrix, x.first_form.dtype)
    return found if found and found.bits in policy.integer_weight_bits else None


def _lower_widened(
    graph: Graph, target: Target, kinds: frozenset[np.dtype], packed: frozenset[str] = frozenset()
) -> Graph:
    """Lower with the weights of these dtypes as float32, except integers with a `packed` name."""
    widening = Rewrites()

    def is_wanted(x: Value) -> bool:
        is_packed = dtypes.is_integer(x.dtype) and packed & {*(x.first_form.names or [_UNNAMED])}
        return x.dtype in kinds and not is_packed

    @widening.on("convert_element_type", "cast")
    def fold_cast_to_float(b: Builder, node: Node) -> Value | None:
        """cast(constant) -> a float constant."""
        return fold_widening(b, node, is_wanted) if dtypes.is_float(node.output.dtype) else None

    @widening.on("gather")
    def gather_from_floats(b: Builder, node: Node) -> Value | None:
        """gather(table, i) -> cast(gather(float table, i)), or int32 would carry the table."""
        (table, indices), result = node.inputs, node.output
        if table.const is None or not is_wanted(table) or not is_large(table.const):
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
        if recovered := _recover(weight, policy):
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
