"""Fusing softmax, GELU, means, average pooling and activations, each found by its structure."""

import math

from jax2tf import dims, dtypes
from jax2tf.decompose.windows import fits_pooling_kernel, is_same_padding
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import Pattern, look_through, match, match_any, scalar
from jax2tf.ir.ranges import moderate, range_of
from jax2tf.passes.axes import before_transposes, non_unit_axes

FUSE_LAYERS = Rewrites()
# Only where there is no NaN: runtimes fuse these into the preceding kernel, and lose it there.
FUSE_ACTIVATIONS = Rewrites()

_HALF_X = ("mul", 0.5, "x")
_CUBIC = ("add", "x", ("mul", 0.044715, ("integer_pow", "x", {"y": 3})))
_TANH_TERM = ("add", 1.0, ("tanh", ("mul", math.sqrt(2 / math.pi), _CUBIC)))
# By whether it is the approximate form.
_GELUS: dict[bool, list[Pattern]] = {
    False: [("mul", _HALF_X, ("erfc", ("mul", ("neg", "x"), math.sqrt(0.5))))],
    True: [("mul", "x", ("mul", 0.5, _TANH_TERM)), ("mul", _HALF_X, _TANH_TERM)],
}


def _is_float(node: Node) -> bool:
    return dtypes.is_float(node.output.dtype)


def _has_wide_range(node: Node) -> bool:
    """False for float16 and float8, where JAX's sum overflows and a kernel's mean would not."""
    return moderate(node.output.dtype) > 0


def _transposed_like(b: Builder, source: Value, view: Value) -> Value:
    """Apply to `source` the transposes and unit reshapes that `view` was made with."""
    squeezed = b.reshape(source, [n for n in source.shape if n != 1])
    order = map(non_unit_axes(source).index, before_transposes(view)[1].values())
    return b.reshape(b.transpose(squeezed, order), view.shape)


def _reduced_axis(statistic: Value, op: str, full: Value) -> int | None:
    """The axis, if `statistic` is `full` reduced along one axis with that axis kept as size 1."""
    base, base_axes = before_transposes(statistic)
    if not (node := base.made_by(op)) or len(node.params["axes"]) != 1:
        return None
    (reduced,), (source, operand_axes) = node.params["axes"], before_transposes(node.inputs[0])
    own_source, own_axes = before_transposes(full)
    if source is not own_source or reduced not in operand_axes:
        return None
    from_source = {origin: axis for axis, origin in own_axes.items()}
    in_full = {axis: from_source[origin] for axis, origin in operand_axes.items()}
    is_aligned = all(in_full[i + (i >= reduced)] == axis for axis, i in base_axes.items())
    return in_full[reduced] if is_aligned else None


@FUSE_LAYERS.on("div")
def fuse_softmax(b: Builder, node: Node) -> Value | None:
    """exp(x - max(x)) / sum(exp(x - max(x))) -> softmax(x), along the last axis."""
    numerator, total = node.inputs
    exponential, order = before_transposes(numerator)
    found = match(("exp", ("sub", "x", "largest")), exponential)
    if not found or not _is_float(node) or numerator.shape != node.output.shape:
        return None
    x = found["x"]
    axis = _reduced_axis(found["largest"], "reduce_max", x)
    summed = _reduced_axis(total, "reduce_sum", numerator)
    if axis is None or summed is None or x.shape != exponential.shape:
        return None
    if order[summed] != axis or axis != non_unit_axes(x)[-1]:
        return None
    result = b.op("softmax", b.reshape(x, [n for n in x.shape if n != 1]))
    return _transposed_like(b, b.reshape(result, x.shape), numerator)


@FUSE_LAYERS.on("mul")
def fuse_gelu(b: Builder, node: Node) -> Value | None:
    """0.5 * x * erfc(-x * sqrt(0.5)), or its approximation by tanh -> gelu(x)."""
    for approximate, patterns in _GELUS.items():
        if _is_float(node) and (found := match_any(patterns, node.output)):
            return b.broadcast(b.op("gelu", found["x"], approximate=approximate), node.output.shape)
    return None


@FUSE_LAYERS.on("div")
def fuse_mean(b: Builder, node: Node) -> Value | None:
    """reduce_sum(x) / n -> mean(x)."""
    total, count = node.inputs
    reduction = look_through(total, "reshape").made_by("reduce_sum")
    if not reduction or not _has_wide_range(node) or total.shape != node.output.shape:
        return None
    x, axes = reduction.inputs[0], reduction.params["axes"]
    if scalar(count) != dims.static_size(tuple(x.shape[axis] for axis in axes)):
        return None
    return b.reshape(b.reduce("mean", x, axes), total.shape)


@FUSE_LAYERS.on("div")
def fuse_average_pool(b: Builder, node: Node) -> Value | None:
    """reduce_window_sum(x) / n -> average_window(x).

    Divided by reduce_window_sum(ones), which leaves out the padding -> average_inside_window(x).
    """
    total, count = node.inputs
    pool = before_transposes(total)[0].made_by("reduce_window_sum")
    if not pool or not fits_pooling_kernel(pool) or not _has_wide_range(node):
        return None
    if total.shape != node.output.shape:
        return None
    x, params = pool.inputs[0], pool.params
    if scalar(count) == math.prod(params["window_dimensions"]):
        average = b.op("average_window", x, shape=pool.output.shape, **params)
        return average if pool.output is total else _transposed_like(b, average, total)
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


@FUSE_LAYERS.on("mul")
def apply_scale_last(b: Builder, node: Node) -> Value | None:
    """x * (rsqrt(rows) * columns) -> (x * rsqrt(rows)) * columns.

    That spares an outer product as large as `x`, and the scale can join a bias after it.
    """
    found = match(("mul", "x", ("mul", ("rsqrt", "rows"), "columns")), node.output)
    if not found or not _has_wide_range(node) or found["x"].shape != node.output.shape:
        return None
    x, rows, columns = found["x"], found["rows"], found["columns"]
    # With one row the scale is as large as `x`, and the two could change places for ever.
    if columns.shape == x.shape:
        return None
    if non_unit_axes(columns) != [x.ndim - 1] or rows.shape != (*x.shape[:-1], 1):
        return None
    return b.op("mul", b.op("mul", x, b.op("rsqrt", rows)), columns)


@FUSE_ACTIVATIONS.on("max")
def fuse_relu(b: Builder, node: Node) -> Value | None:
    """max(x, 0) -> relu(x), where `x` holds no NaN."""
    found = match(("max", "x", 0.0), node.output) if _is_float(node) else None
    if not found or found["x"].shape != node.output.shape or range_of(found["x"]).nan:
        return None
    return b.op("relu", found["x"])


@FUSE_ACTIVATIONS.on("min")
def fuse_relu6(b: Builder, node: Node) -> Value | None:
    """min(relu(x), 6) -> relu6(x)."""
    found = match(("min", ("relu", "x"), 6.0), node.output)
    return b.op("relu6", found["x"]) if found and found["x"].shape == node.output.shape else None


@FUSE_ACTIVATIONS.on("mul")
def fuse_relu6_in_hard_swish(b: Builder, node: Node) -> Value | None:
    """x * (min(max(x + 3, 0), 6) / 6) -> x * (relu6(x + 3) / 6). The factor `x` keeps any NaN."""
    gate = ("div", ("min", ("max", "shifted", 0.0), 6.0), 6.0)
    found = match(("mul", "x", gate), node.output) if _is_float(node) else None
    if not found or not match(("add", "x", 3.0), found["shifted"], found):
        return None
    six = b.constant(6, node.output.dtype)
    return b.op("mul", found["x"], b.op("div", b.op("relu6", found["shifted"]), six))
