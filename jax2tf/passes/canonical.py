"""Canonicalisation: one form for each operation, so that later passes have fewer cases."""

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir import ops
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites, types_of
from jax2tf.ir.graph import Node, Value

CANONICAL = Rewrites()

# They matter to JAX's transformations and placement, and leave the values as they are.
IDENTITIES = """
    copy stop_gradient device_put name optimization_barrier reshard layout_constraint relayout
    with_memory_space_constraint pvary preduced pbroadcast reduced_vary_cast reduced_vary_cast_p
    vary_unreduced_cast vary_unreduced_cast_p xla_metadata_value create_linear pin unpin
    multiple_of stage""".split()  # noqa: SIM905


def filled(b: Builder, like: Value, value: object = 0) -> Value:
    return b.broadcast(b.constant(value, like.dtype), like.shape)


@CANONICAL.on(*IDENTITIES)
def remove_identity(b: Builder, node: Node) -> list[Value]:
    """copy(x), stop_gradient(x) and the like -> x."""
    return node.inputs[: len(node.outputs)]


@CANONICAL.on("tie")
def remove_tie(b: Builder, node: Node) -> Value:
    """tie(x, y) -> y."""
    return node.inputs[1]


@CANONICAL.on("empty", "empty2", "zeros_like", "create_token", "after_all")
def fill_with_zeros(b: Builder, node: Node) -> Value:
    """empty(), a token and the like -> broadcast(0)."""
    return filled(b, node.output)


@CANONICAL.on("dce_sink", "inspect_sharding")
def remove_sink(b: Builder, node: Node) -> list[Value]:
    """dce_sink(x), inspect_sharding(x) -> nothing."""
    return []


@CANONICAL.on(ANY_OP)
def fold_empty_results(b: Builder, node: Node) -> list[Value] | None:
    """Any op whose results have no elements -> broadcast(0)."""
    if node.effect or not all(dims.is_empty(value.shape) for value in node.outputs):
        return None
    if node.op == "broadcast" and not node.inputs[0].shape:
        return None
    return [filled(b, value) for value in node.outputs]


@CANONICAL.on(*ops.REDUCTIONS, "dot_general", "conv_general_dilated", "reduce_window_sum")
def fold_empty_reduction(b: Builder, node: Node) -> Value | None:
    """reduce(an empty array) -> broadcast(the reduction's identity)."""
    if not any(dims.is_empty(value.shape) for value in node.inputs):
        return None
    return filled(b, node.output, ops.identity_of(node.op, node.output.dtype))


@CANONICAL.on("pad", "pad_edges")
def fold_empty_pad(b: Builder, node: Node) -> Value | None:
    """pad(an empty array, value) -> broadcast(value)."""
    x, value = node.inputs
    return b.broadcast(value, node.output.shape) if dims.is_empty(x.shape) else None


@CANONICAL.on("concatenate")
def remove_empty_parts(b: Builder, node: Node) -> list[Value] | None:
    """concatenate(x, an empty array, y) -> concatenate(x, y)."""
    parts = [value for value in node.inputs if not dims.is_empty(value.shape)]
    if len(parts) == 1:
        return parts
    return b.copy(node, parts) if len(parts) < len(node.inputs) else None


@CANONICAL.on("reshape", "squeeze")
def normalise_reshape(b: Builder, node: Node) -> Value | None:
    """JAX's reshape or squeeze -> reshape(transpose(x)), with no parameters."""
    x = node.inputs[0]
    if not node.params:
        return x if x.shape == node.output.shape else None
    if node.op == "reshape" and node.params["dimensions"] is not None:
        x = b.transpose(x, node.params["dimensions"])
    return b.reshape(x, node.output.shape)


@CANONICAL.on("broadcast_in_dim")
def normalise_broadcast(b: Builder, node: Node) -> Value:
    """broadcast_in_dim(x) -> broadcast(reshape(x)), which keeps the rank."""
    x, shape = node.inputs[0], node.output.shape
    axes = list(node.params["broadcast_dimensions"])
    x = b.transpose(x, np.argsort(axes))
    sizes = dict(zip(sorted(axes), x.shape))
    aligned = tuple(sizes.get(axis, 1) for axis in range(len(shape)))
    return b.broadcast(b.reshape(x, aligned) if x.shape or aligned == shape else x, shape)


@CANONICAL.on("slice")
def normalise_slice(b: Builder, node: Node) -> Value | None:
    """slice(x, strides=None) -> slice(x, strides=ones), and a slice of all of x -> x."""
    x, params = node.inputs[0], node.params
    if x.shape == node.output.shape:
        return x
    if params["strides"] is None:
        return b.op("slice", x, shape=node.output.shape, **{**params, "strides": (1,) * x.ndim})
    return None


@CANONICAL.on(*ops.REDUCTIONS)
def remove_unit_reduction(b: Builder, node: Node) -> Value | None:
    """reduce(x) over axes of size 1 -> reshape(x)."""
    x = node.inputs[0]
    if all(x.shape[axis] == 1 for axis in node.params["axes"]):
        return b.reshape(x, node.output.shape)
    return None


@CANONICAL.on("convert_element_type", "bitcast_convert_type", "cast")
def remove_noop_convert(b: Builder, node: Node) -> Value | None:
    """convert(x) to its own dtype -> x."""
    return node.inputs[0] if node.inputs[0].dtype == node.output.dtype else None


@CANONICAL.on("add_any")
def normalise_add(b: Builder, node: Node) -> Value:
    """add_any(x, y) -> add(x, y)."""
    return b.op("add", *node.inputs)


@CANONICAL.on("mul")
def normalise_mul(b: Builder, node: Node) -> Value | None:
    """mul(x, y, out_dtype) -> mul(convert(x), convert(y))."""
    if set(node.params) != {"out_dtype"}:
        return None
    return b.op("mul", *(b.convert(x, node.output.dtype) for x in node.inputs))


def _is_case(b: Builder, which: Value, case: int) -> Value:
    if which.dtype == dtypes.BOOL:
        return which if case else b.op("not", which)
    return b.op("eq", which, b.constant(case, which.dtype))


@CANONICAL.on("select_n")
def lower_select_n(b: Builder, node: Node) -> Value:
    """select_n(i, a, b, c) -> select(i == 2, c, select(i == 1, b, a))."""
    which, result, *others = node.inputs
    for case, value in enumerate(others, start=1):
        result = b.op("select", _is_case(b, which, case), value, result)
    return b.broadcast(result, node.output.shape)


@CANONICAL.on("cond")
def lower_cond(b: Builder, node: Node) -> list[Value]:
    """cond(i, a, b, c, d) -> if(i >= 2, if(i >= 3, d, c), if(i >= 1, b, a))."""
    index = node.inputs[0]
    results = types_of(node.outputs)

    def choose(b: Builder, low: int, high: int) -> list[Value]:
        if high - low == 1:
            return b.inline(node.regions[low], [])
        middle = (low + high) // 2
        cast = index.made_by("convert_element_type")
        if cast and cast.inputs[0].dtype == dtypes.BOOL and middle == 1:
            upper = cast.inputs[0]
        else:
            upper = b.op("ge", index, b.constant(middle, index.dtype))
        if upper.const is not None:
            return choose(b, middle, high) if upper.const else choose(b, low, middle)
        branches = [
            b.region([], lambda inner, _: choose(inner, middle, high)),
            b.region([], lambda inner, _: choose(inner, low, middle)),
        ]
        return b.add("if", [upper], results, {}, branches)

    return choose(b, 0, len(node.regions))
