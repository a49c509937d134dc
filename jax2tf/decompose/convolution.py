"""Convolutions, as the channels-last kernels that runtimes have."""

import functools
import math
from collections.abc import Sequence

import numpy as np
from jax import Array, lax
from jax.core import max_dim

from jax2tf import dims, dtypes
from jax2tf.decompose.common import (
    Features,
    block_offsets,
    outer_sum,
    reshape,
    row_major_steps,
    slice_axis,
    slice_block,
    take,
)
from jax2tf.decompose.dot import operand_dtype
from jax2tf.decompose.shapes import pad_and_dilate
from jax2tf.decompose.windows import Padding, is_same_padding
from jax2tf.dims import Dim, Shape
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import Feature, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


@decomposition("conv_general_dilated")
def to_channels_last(
    lhs: Array,
    rhs: Array,
    *,
    window_strides: Sequence[int],
    padding: Padding,
    lhs_dilation: Sequence[int],
    rhs_dilation: Sequence[int],
    dimension_numbers: lax.ConvDimensionNumbers,
    feature_group_count: int,
    batch_group_count: int,
    precision: lax.PrecisionLike,
    preferred_element_type: np.dtype | None,
    out_shape: Shape,
    out_dtype: np.dtype,
) -> Array:
    """Transpose any convolution into a channels-last one, with one of rank 1 as an image."""
    lhs_axes, rhs_axes, out_axes = dimension_numbers
    dtype = operand_dtype(lhs, rhs, out_dtype)
    x = lax.transpose(lhs.astype(dtype), (lhs_axes[0], *lhs_axes[2:], lhs_axes[1]))
    weights = lax.transpose(rhs.astype(dtype), (*rhs_axes[2:], rhs_axes[1], rhs_axes[0]))
    if batch_group_count > 1:  # The same as feature groups, once the groups lie along channels.
        batch, *space, channels = x.shape
        batch //= batch_group_count
        x = reshape(x, batch_group_count, batch * math.prod(space), channels)
        x = reshape(lax.transpose(x, (1, 0, 2)), batch, *space, batch_group_count * channels)
    order = (out_axes[0], *out_axes[2:], out_axes[1])
    shape = [out_shape[axis] for axis in order]
    settings = [window_strides, rhs_dilation, lhs_dilation, padding]
    if x.ndim == 3:
        x, weights = x[:, None], weights[None]
        # Depthwise kernels want equal strides, and over one row any stride will do.
        fillers = (window_strides[0] if rhs_dilation[0] == 1 else 1, 1, 1, (0, 0))
        settings = [(filler, *setting) for filler, setting in zip(fillers, settings)]
    named = dict(zip(("strides", "dilations", "spacing", "padding"), map(tuple, settings)))
    spread = [shape[0], *[1] * (x.ndim - len(shape)), *shape[1:]]
    result = reshape(kernel("convolution", x, weights, shape=spread, dtype=dtype, **named), *shape)
    return lax.transpose(result, np.argsort(order).tolist()).astype(out_dtype)


def _pad_spatial(x: Array, padding: Padding, spacing: Sequence[int]) -> Array:
    return pad_and_dilate(x, 0, [(0, 0), *padding, (0, 0)], [1, *spacing, 1])


@decomposition("convolution")
def convolution(
    x: Array,
    weights: Array,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    spacing: Sequence[int],
    padding: Padding,
    out_shape: Shape,
    features: Features,
) -> Array:
    """Choose a kernel for a channels-last convolution, and pad, split or slice to suit it.

    `spacing` dilates the input, and `dilations` the weights.
    """
    rank, channels = x.ndim - 2, weights.shape[-2]
    groups, ones = x.shape[-1] // channels, (1,) * rank
    again = functools.partial(convolution, features=features, spacing=spacing, padding=padding)
    dilated, strided = max(dilations, default=1) > 1, max(strides, default=1) > 1
    has_kernel = dtypes.is_float(x.dtype) and rank in (2, 3) and dims.is_static(groups, channels)
    if not has_kernel or (rank == 3 and (dilated or groups > 1)):
        return _im2col(_pad_spatial(x, padding, spacing), weights, strides, dilations, out_shape)
    depthwise = channels == 1 and groups > 1
    if groups > 1 and not depthwise and Feature.GROUPED_CONVOLUTION not in features:
        each = weights.shape[-1] // groups
        parts = [
            again(
                slice_axis(x, 3, group * channels, channels),
                slice_axis(weights, 3, group * each, each),
                strides=strides,
                dilations=dilations,
                out_shape=(*out_shape[:-1], each),
            )
            for group in range(groups)
        ]
        return lax.concatenate(parts, 3)
    has_rare_strides = (strided and dilated) or (depthwise and strides[0] != strides[1])
    if has_rare_strides and Feature.ANY_STRIDES not in features:
        overlap = [(k - 1) * d for k, d in zip(weights.shape, dilations)]
        lengths = _pad_spatial(x, padding, spacing).shape[1:-1]
        dense = (x.shape[0], *(max_dim(n - r, 0) for n, r in zip(lengths, overlap)), out_shape[-1])
        result = again(x, weights, strides=ones, dilations=dilations, out_shape=dense)
        return slice_block(result, [0] * x.ndim, out_shape, (1, *strides, 1))
    if max(spacing) > 1 and rank == 2 and groups == 1 and not strided and not dilated:
        return _transposed_convolution(x, weights, spacing, padding, out_shape)

    sizes = [(k - 1) * d + 1 for k, d in zip(weights.shape, dilations)]
    edges = [edge for pair in padding for edge in pair]
    mode: str | Sequence[tuple[Dim, Dim]] = "VALID"
    if max(spacing) == 1 and all(edge == 0 for edge in edges):
        pass
    elif max(spacing) == 1 and is_same_padding(x.shape[1:-1], sizes, strides, padding):
        mode = "SAME"
    elif (
        max(spacing) == 1
        and Feature.EXPLICIT_PADDING in features
        and rank == 2
        and groups == 1
        and dims.is_static(*edges, *sizes)
        and 0 <= min(edges) <= max(edges) < min(sizes)
    ):
        mode = tuple(padding)
    else:
        x = _pad_spatial(x, padding, spacing)
    if depthwise:
        weights = reshape(weights, *weights.shape[:2], groups, weights.shape[-1] // groups)
    name = "depthwise_conv2d" if depthwise else f"conv{rank}d"
    return kernel(
        name,
        x,
        weights,
        shape=out_shape,
        strides=tuple(strides),
        dilations=tuple(dilations),
        padding=mode,
    )


def _lacks_kernel(node: Node, target: Target) -> bool:
    if node.output.ndim == 5 and not target.has("conv3d"):
        return True
    return node.output.dtype == np.float64 and not target.supports("conv2d", node.output.dtype)


@decomposition("convolution", when=_lacks_kernel)
def convolution_as_matmul(
    x: Array,
    weights: Array,
    *,
    strides: Sequence[int],
    dilations: Sequence[int],
    spacing: Sequence[int],
    padding: Padding,
    out_shape: Shape,
) -> Array:
    return _im2col(_pad_spatial(x, padding, spacing), weights, strides, dilations, out_shape)


def _transposed_convolution(
    x: Array, weights: Array, spacing: Sequence[int], padding: Padding, out_shape: Shape
) -> Array:
    """Convolve a dilated input with `conv2d_transpose`, which skips the inserted zeros."""
    sizes = weights.shape[:2]
    flipped = lax.transpose(lax.rev(weights, (0, 1)), (0, 1, 3, 2))
    excess = [(low - k + 1, high - k + 1) for (low, high), k in zip(padding, sizes)]
    run = functools.partial(kernel, "conv2d_transpose", x, flipped, strides=tuple(spacing))
    if all(
        dims.is_static(k) and k >= s and low == -((k - s) // 2) and low + high == s - k
        for (low, high), k, s in zip(excess, sizes, spacing)
    ):
        return run(shape=out_shape, padding="SAME")
    full = [max_dim((n - 1) * s + 1, 0) + k - 1 for n, s, k in zip(x.shape[1:3], spacing, sizes)]
    return _pad_spatial(
        run(shape=(x.shape[0], *full, out_shape[-1]), padding="VALID"), excess, (1, 1)
    )


def _im2col(
    x: Array, weights: Array, strides: Sequence[int], dilations: Sequence[int], out_shape: Shape
) -> Array:
    """Convolve at any rank and dtype: gather every window, then one matmul for each group."""
    batch, *space, channels = x.shape
    *sizes, per_group, features = weights.shape
    groups, steps = channels // per_group, row_major_steps(space)
    corners = block_offsets(out_shape[1:-1], [step * s for step, s in zip(steps, strides)])
    offsets = block_offsets(sizes, [step * d for step, d in zip(steps, dilations)])
    patches = take(reshape(x, batch, math.prod(space), channels), outer_sum(corners, offsets), 1)
    patches = reshape(patches, batch * corners.shape[0], *offsets.shape, groups, per_group)
    weights = reshape(weights, *offsets.shape, per_group, groups, features // groups)
    result = lax.dot_general(patches, weights, (((1, 3), (0, 1)), ((2,), (2,))))
    return reshape(lax.transpose(result, (1, 0, 2)), *out_shape)
