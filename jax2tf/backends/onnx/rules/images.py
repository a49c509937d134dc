"""Rules for convolutions, pooling, batch norm and resizing. ONNX's images are channels-first."""

import functools
from collections.abc import Sequence

import numpy as np
from jax import lax

from jax2tf import dims
from jax2tf.backends.common.subgraph import Attribute, Tensor, constant
from jax2tf.backends.onnx.channels_first import transpose_value
from jax2tf.backends.onnx.emitter import OnnxEmitter
from jax2tf.backends.onnx.layer_kernels import fits_auto_pad, is_image, is_transposed
from jax2tf.decompose.windows import Padding
from jax2tf.dims import Dim
from jax2tf.ir.graph import Graph, Node
from jax2tf.ir.pattern import scalar
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Target

RULES = Table()
rule = RULES.add

# Not 0, which some runtimes take for unset. `(1 - epsilon) + epsilon` is exactly 1.
_EPSILON = 2.0**-16


def _layer(
    ctx: OnnxEmitter, opcode: str, x: Tensor, *others: Tensor, **attributes: Attribute
) -> Tensor:
    """Add the operator that gives the node's result, between transposes."""
    rank, (batch, *space, channels) = len(x.shape), ctx.result.shape
    x = transpose_value(ctx, x, (0, rank - 1, *range(1, rank - 1)))
    y = ctx.step(opcode, x, *others, shape=(batch, channels, *space), dtype=x.dtype, **attributes)
    y.value = ctx.result
    return ctx.transpose(y, (0, *range(2, rank), 1))


def _weights(ctx: OnnxEmitter, weights: Tensor) -> Tensor:
    """[*window, a, b] -> [b, a, *window]."""
    rank = len(weights.shape)
    return transpose_value(ctx, weights, (rank - 1, rank - 2, *range(rank - 2)))


def _pads(edges: Padding) -> tuple[int, ...]:
    return tuple(int(edge) for side in zip(*edges) for edge in side)


def _with_padding(
    ctx: OnnxEmitter,
    x: Tensor,
    extents: Sequence[Dim],
    strides: Sequence[int],
    padding: str | Padding,
    fill: float,
) -> tuple[Tensor, dict[str, Attribute]]:
    """A layer's operand and the attributes that pad it, for windows of these extents.

    With "VALID", they take the place of a `pad_edges` with `fill` before the layer.
    """
    if padding == "SAME":
        edges = lax.padtype_to_pads(x.shape[1:-1], extents, strides, "SAME")
    elif isinstance(padding, str):
        return _without_pad(ctx, x, extents, fill)
    else:
        edges = list(padding)
    if dims.is_static(*(edge for pair in edges for edge in pair)):
        return x, {"pads": _pads(edges)}
    if padding == "SAME" and fits_auto_pad(ctx.node):
        return x, {"auto_pad": "SAME_UPPER"}
    edges = [(0, 0), *edges, (0, 0)]
    shape = tuple(low + size + high for size, (low, high) in zip(x.shape, edges))
    operands = x, constant(fill, x.dtype)
    return ctx.apply("pad_edges", *operands, shape=shape, dtype=x.dtype, padding=edges), {}


def _without_pad(
    ctx: OnnxEmitter, x: Tensor, extents: Sequence[Dim], fill: float
) -> tuple[Tensor, dict[str, Attribute]]:
    pad = ctx.node.inputs[0].made_by("pad_edges")
    if not pad or scalar(pad.inputs[1]) != fill:
        return x, {}
    batch, *edges, channels = pad.params["padding"]
    # Pooling refuses padding that would hold a whole window.
    fits = all(
        dims.is_static(edge) and dims.at_least(extent - 1, edge)
        for pair, extent in zip(edges, extents)
        for edge in pair
    )
    if not fits or (*batch, *channels) != (0, 0, 0, 0) or dims.may_be_empty(pad.inputs[0].shape):
        return x, {}
    (unpadded,) = ctx.run(Graph([], [], pad.inputs[:1]))
    return unpadded, {"pads": _pads(edges)}


def _kernel_shape(weights: Tensor) -> dict[str, Attribute]:
    """The attribute that names the window's size. It is optional, but many readers expect it."""
    sizes = weights.shape[:-2]
    return {"kernel_shape": tuple(map(int, sizes))} if dims.is_static(*sizes) else {}


@rule("conv2d")
@rule("conv3d")
def conv(
    ctx: OnnxEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str | Padding,
) -> Tensor:
    extents = [(size - 1) * gap + 1 for size, gap in zip(weights.shape, dilations)]
    x, attributes = _with_padding(ctx, x, extents, strides, padding, fill=0)
    attributes |= {"strides": tuple(strides), "dilations": tuple(dilations)}
    attributes |= {"group": x.shape[-1] // weights.shape[-2], **_kernel_shape(weights)}
    return _layer(ctx, "Conv", x, _weights(ctx, weights), **attributes)


@rule("depthwise_conv2d")
def depthwise_conv(
    ctx: OnnxEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    padding: str,
) -> Tensor:
    weights = ctx.reshape(weights, (*weights.shape[:2], 1, ctx.result.shape[-1]))
    return conv(ctx, x, weights, strides=strides, dilations=dilations, padding=padding)


@rule("conv2d_transpose")
def conv_transpose(
    ctx: OnnxEmitter, x: Tensor, weights: Tensor, *, strides: Sequence[int], padding: str
) -> Tensor:
    excess = [size - step if padding == "SAME" else 0 for size, step in zip(weights.shape, strides)]
    attributes = _kernel_shape(weights) | {"strides": tuple(strides)}
    attributes["pads"] = _pads([(n // 2, n - n // 2) for n in excess])
    return _layer(ctx, "ConvTranspose", x, _weights(ctx, weights), **attributes)


@rule("convolution")
def any_convolution(
    ctx: OnnxEmitter,
    x: Tensor,
    weights: Tensor,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    spacing: Sequence[int],
    padding: Padding,
) -> Tensor:
    """The convolutions that the other ops do not cover, as `layer_kernels` limits them."""
    if not is_transposed(ctx.node):
        return conv(ctx, x, weights, strides=strides, dilations=dilations, padding=padding)
    assert weights.data is not None
    *sizes, per_group, _ = weights.shape
    groups = x.shape[-1] // per_group
    # ConvTranspose has its window flipped, and its groups along the input channels.
    flipped = np.flip(weights.data, tuple(range(len(sizes))))
    by_group = flipped.reshape(*sizes, per_group, groups, -1)
    data = by_group.swapaxes(-1, -3).reshape(*sizes, -1, x.shape[-1])
    reaches = [(size - 1) * gap for size, gap in zip(sizes, dilations)]
    cropped = [(reach - low, reach - high) for reach, (low, high) in zip(reaches, padding)]
    return _layer(
        ctx,
        "ConvTranspose",
        x,
        _weights(ctx, Tensor(data.shape, weights.dtype, data, weights.value)),
        strides=tuple(spacing),
        dilations=tuple(dilations),
        group=groups,
        pads=_pads([(low, max(high, 0)) for low, high in cropped]),
        output_padding=tuple(max(-high, 0) for _, high in cropped),
        **_kernel_shape(weights),
    )


@rule("max_pool")
def max_pool(
    ctx: OnnxEmitter, x: Tensor, *, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> Tensor:
    x, edges = _with_padding(ctx, x, sizes, strides, padding, fill=-np.inf)
    return _layer(ctx, "MaxPool", x, kernel_shape=tuple(sizes), strides=tuple(strides), **edges)


@rule("avg_pool")
def average_pool(
    ctx: OnnxEmitter, x: Tensor, *, sizes: Sequence[int], strides: Sequence[int], padding: str
) -> Tensor:
    x, edges = _with_padding(ctx, x, sizes, strides, padding, fill=0)
    if padding == "VALID" and edges:
        edges["count_include_pad"] = 1
    return _layer(ctx, "AveragePool", x, kernel_shape=tuple(sizes), strides=tuple(strides), **edges)


@rule("batch_norm")
def batch_norm(ctx: OnnxEmitter, x: Tensor, scale: Tensor, offset: Tensor, mean: Tensor) -> Tensor:
    """The scale already holds the variance and its epsilon, so the ones given here add up to 1."""
    variance = constant(np.full(scale.shape, 1 - _EPSILON), scale.dtype)
    return _layer(ctx, "BatchNormalization", x, scale, offset, mean, variance, epsilon=_EPSILON)


@rule("resample")
def resample(ctx: OnnxEmitter, x: Tensor, matrix: Tensor, *, axis: int) -> Tensor:
    """MatMul reaches the last two axes, which are a channels-first image's height and width."""
    rank = len(x.shape)
    if axis == rank - 2:
        return ctx.op("MatMul", ctx.transpose(matrix, (1, 0)), x)
    order = [*range(axis), *range(axis + 1, rank), axis]
    shape = tuple(ctx.result.shape[each] for each in order)
    y = ctx.step("MatMul", ctx.transpose(x, order), matrix, shape=shape)
    return ctx.transpose(y, np.argsort(order).tolist())


def _pools_whole_images(node: Node, target: Target) -> bool:
    """Whether it reduces all spatial axes of an image, which is channels-first by now."""
    (x,) = node.inputs
    if x.dtype != np.float32 or x.ndim < 4 or dims.may_be_empty(x.shape) or not is_image(x):
        return False
    # GlobalMaxPool loses NaN and minus infinity.
    is_exact = node.op == "mean" or range_of(x).is_finite
    return is_exact and sorted(node.params["axes"]) == list(range(2, x.ndim))


def global_pool(opcode: str, ctx: OnnxEmitter, x: Tensor, *, axes: Sequence[int]) -> Tensor:
    y = ctx.step(opcode, x, shape=(*x.shape[:2], *[1] * len(axes)))
    y.value = ctx.result
    return ctx.reshape(y, ctx.result.shape)


rule("mean", when=_pools_whole_images)(functools.partial(global_pool, "GlobalAveragePool"))
rule("largest", when=_pools_whole_images)(functools.partial(global_pool, "GlobalMaxPool"))
