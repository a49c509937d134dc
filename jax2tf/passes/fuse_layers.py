"""Finding, by their structure, the layers that runtimes have a fast kernel for."""

import math

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.decompose.windows import fits_pooling_kernel, is_same_padding
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import match, scalar
from jax2tf.ir.ranges import moderate, range_of

RECOVER = Rewrites()
# Only where there is no NaN: runtimes fuse these into the preceding kernel, and lose it there.
ACTIVATIONS = Rewrites()

_EXACT_GELU = ("mul", ("mul", 0.5, "x"), ("erfc", ("mul", ("neg", "x"), np.sqrt(0.5))))
_TANH_TERM = (
    "add",
    1.0,
    ("tanh", ("mul", np.sqrt(2 / np.pi), ("add", "x", ("mul", 0.044715, "cube")))),
)
_TANH_GELUS = (("mul", "x", ("mul", 0.5, _TANH_TERM)), ("mul", ("mul", 0.5, "x"), _TANH_TERM))


def _is_float(node: Node) -> bool:
    return dtypes.is_float(node.output.dtype)


def _has_room(node: Node) -> bool:
    """In float16 and float8, JAX's sum overflows where a kernel's mean would not."""
    return moderate(node.output.dtype) > 0


def _long_axes(value: Value) -> list[int]:
    return [axis for axis, dim in enumerate(value.shape) if dim != 1]


def _behind_views(value: Value) -> tuple[Value, list[int]]:
    """Look through transposes and added or dropped unit axes; the list maps the long axes back."""
    axes = _long_axes(value)
    while node := value.made_by("transpose", "reshape"):
        source = node.inputs[0]
        if node.op == "transpose":
            axes = [node.params["permutation"][axis] for axis in axes]
        elif [n for n in value.shape if n != 1] == [n for n in source.shape if n != 1]:
            back = dict(zip(_long_axes(value), _long_axes(source)))
            axes = [back[axis] for axis in axes]
        else:
            break
        value = source
    return value, axes


def _seen_as(b: Builder, source: Value, view: Value) -> Value:
    """`source`, of the shape that lies behind `view`, through the same views."""
    squeezed = b.reshape(source, [n for n in source.shape if n != 1])
    order = map(_long_axes(source).index, _behind_views(view)[1])
    return b.reshape(b.transpose(squeezed, order), view.shape)


def _reduced_axis(statistic: Value, op: str, full: Value) -> int | None:
    """The axis, if `statistic` is `full` reduced along one axis with that axis kept as size 1."""
    base, base_axes = _behind_views(statistic)
    if not (node := base.made_by(op)) or len(node.params["axes"]) != 1:
        return None
    (reduced,), operand = node.params["axes"], node.inputs[0]
    (source, operand_axes), (own_source, own_axes) = _behind_views(operand), _behind_views(full)
    if source is not own_source or reduced not in _long_axes(operand):
        return None
    # For each long axis of the operand, the axis of `full` that it is.
    place = {
        axis: _long_axes(full)[own_axes.index(origin)]
        for axis, origin in zip(_long_axes(operand), operand_axes)
    }
    lands_on = [place[axis + (axis >= reduced)] for axis in base_axes]
    return place[reduced] if lands_on == _long_axes(statistic) else None


@RECOVER.on("div")
def softmax(b: Builder, node: Node) -> Value | None:
    numerator, total = node.inputs
    exponential, order = _behind_views(numerator)
    found = match(("exp", ("sub", "x", "largest")), exponential)
    if not found or not _is_float(node) or numerator.shape != node.output.shape:
        return None
    x = found["x"]
    axis = _reduced_axis(found["largest"], "reduce_max", x)
    summed = _reduced_axis(total, "reduce_sum", numerator)
    if axis is None or summed is None or x.shape != exponential.shape:
        return None
    if order[_long_axes(numerator).index(summed)] != axis or axis != _long_axes(x)[-1]:
        return None
    result = b.op("softmax", b.reshape(x, [n for n in x.shape if n != 1]))
    return _seen_as(b, b.reshape(result, x.shape), numerator)


@RECOVER.on("mul")
def gelu(b: Builder, node: Node) -> Value | None:
    if not _is_float(node):
        return None
    if found := match(_EXACT_GELU, node.output):
        return b.broadcast(b.op("gelu", found["x"], approximate=False), node.output.shape)
    for pattern in _TANH_GELUS:
        found = match(pattern, node.output)
        power = found["cube"].made_by("integer_pow") if found else None
        if found and power and power.params["y"] == 3 and power.inputs[0] is found["x"]:
            return b.broadcast(b.op("gelu", found["x"], approximate=True), node.output.shape)
    return None


@RECOVER.on("div")
def mean(b: Builder, node: Node) -> Value | None:
    total, count = node.inputs
    view = total.made_by("reshape")
    reduction = (view.inputs[0] if view else total).made_by("reduce_sum")
    if not reduction or not _has_room(node) or total.shape != node.output.shape:
        return None
    x, axes = reduction.inputs[0], reduction.params["axes"]
    if scalar(count) != dims.static_size(tuple(x.shape[axis] for axis in axes)):
        return None
    return b.reshape(b.op("mean", x, shape=reduction.output.shape, axes=axes), total.shape)


@RECOVER.on("div")
def average_pool(b: Builder, node: Node) -> Value | None:
    total, count = node.inputs
    pool = _behind_views(total)[0].made_by("reduce_window_sum")
    if not pool or not fits_pooling_kernel(pool) or total.shape != node.output.shape:
        return None
    if not _has_room(node):
        return None
    x, params = pool.inputs[0], pool.params
    if scalar(count) == math.prod(params["window_dimensions"]):
        average = b.op("average_window", x, shape=pool.output.shape, **params)
        return average if pool.output is total else _seen_as(b, average, total)
    # Divided by how many elements of each window lie inside the array.
    counter = count.made_by("reduce_window_sum")
    layout = params["window_dimensions"], params["window_strides"], params["padding"]
    if pool.output is not total or not counter:
        return None
    if counter.params != params or scalar(counter.inputs[0]) != 1:
        return None
    extents = zip(x.shape, counter.inputs[0].shape, params["window_dimensions"])
    if all(a == c or size == 1 for a, c, size in extents) and is_same_padding(x.shape, *layout):
        return b.op("average_inside_window", x, shape=total.shape, **params)
    return None


@RECOVER.on("mul")
def layer_norm(b: Builder, node: Node) -> Value | None:
    """`(x - mean) * (rsqrt(variance) * scale)`, whose second factor is as large as `x`."""
    found = match(("mul", "centred", ("mul", ("rsqrt", "variance"), "scale")), node.output)
    if not found or not _has_room(node) or found["centred"].shape != node.output.shape:
        return None
    centred, variance, scale = found["centred"], found["variance"], found["scale"]
    # With one row the scale is as large as `x`, and the two could change places for ever.
    if scale.shape == centred.shape:
        return None
    if _long_axes(scale) != [centred.ndim - 1] or variance.shape != (*centred.shape[:-1], 1):
        return None
    # Last, the scale joins the bias in one pass over the data.
    return b.op("mul", b.op("mul", centred, b.op("rsqrt", variance)), scale)


@ACTIVATIONS.on("max")
def relu(b: Builder, node: Node) -> Value | None:
    found = match(("max", "x", 0.0), node.output) if _is_float(node) else None
    if not found or found["x"].shape != node.output.shape or range_of(found["x"]).nan:
        return None
    return b.op("relu", found["x"])


@ACTIVATIONS.on("min")
def relu6(b: Builder, node: Node) -> Value | None:
    found = match(("min", ("relu", "x"), 6.0), node.output)
    return b.op("relu6", found["x"]) if found and found["x"].shape == node.output.shape else None


@ACTIVATIONS.on("mul")
def hard_swish(b: Builder, node: Node) -> Value | None:
    """The factor `x` keeps the NaN that the ReLU6 may drop."""
    gate = ("div", ("min", ("max", "shifted", 0.0), 6.0), 6.0)
    found = match(("mul", "x", gate), node.output) if _is_float(node) else None
    if not found or not match(("add", "x", 3.0), found["shifted"], found):
        return None
    six = b.constant(6, node.output.dtype)
    return b.op("mul", found["x"], b.op("div", b.op("relu6", found["shifted"]), six))
