"""Reductions over sliding windows, and their derivatives."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.decompose.common import (
    Binary,
    Features,
    arange,
    block_offsets,
    dim_value,
    flatten,
    iota_along,
    like,
    outer_sum,
    pad_edges,
    replace_axis,
    reshape,
    row_major_steps,
    scale_index,
    slice_axis,
    slice_block,
    take,
    where,
)
from jax2tf.decompose.reductions import reduce_leading_axis
from jax2tf.decompose.shapes import pad_and_dilate
from jax2tf.dims import Dim, Shape
from jax2tf.frontend import compat
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Condition, Feature, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

Padding = Sequence[tuple[Dim, Dim]]
_MOST_SLICES = 16


class Window(NamedTuple):
    """A sliding window's parameters, and the result's shape. `spacing` dilates the operand."""

    sizes: Sequence[Dim]
    strides: Sequence[int]
    padding: Padding
    spacing: Sequence[int]
    dilation: Sequence[int]
    out_shape: Shape
    features: Features = frozenset()

    def padded(self, x: Array, value: ArrayLike) -> Array:
        return pad_and_dilate(x, value, self.padding, self.spacing)

    def patches(self, x: Array, value: ArrayLike) -> Array:
        """The elements of every window, with shape [place in the window, *out_shape]."""
        x, count = self.padded(x, value), math.prod(self.sizes)
        if dims.is_static(count) and count <= _MOST_SLICES:
            taps = (range(0, n * d, d) for n, d in zip(self.sizes, self.dilation))
            corners = itertools.product(*taps)
            return jnp.stack([slice_block(x, at, self.out_shape, self.strides) for at in corners])
        steps = row_major_steps(x.shape)
        offsets = block_offsets(self.sizes, [step * d for step, d in zip(steps, self.dilation)])
        starts = block_offsets(self.out_shape, [step * s for step, s in zip(steps, self.strides)])
        return reshape(take(flatten(x), outer_sum(offsets, starts)), count, *self.out_shape)

    def axes(self) -> list[int]:
        """The axes along which the window reduces, strides, pads or dilates."""
        plain = zip(self.sizes, self.strides, map(tuple, self.padding), self.spacing)
        return [axis for axis, settings in enumerate(plain) if settings != (1, 1, (0, 0), 1)]


def is_same_padding(
    shape: Shape, sizes: Sequence[Dim], strides: Sequence[int], padding: Padding
) -> bool:
    same = lax.padtype_to_pads(shape, sizes, strides, "SAME")
    return list(map(tuple, padding)) == list(map(tuple, same))


Pooling = Callable[[Array, Window], Array]


def _windowed(name: str, when: Condition | None = None) -> Callable[[Pooling], Pooling]:
    """Register `function(x, window)` for a primitive with the usual window parameters."""

    def register(function: Pooling) -> Pooling:
        @decomposition(name, when=when)
        def adapter(
            x: Array,
            *,
            window_dimensions: Sequence[Dim],
            window_strides: Sequence[int],
            padding: Padding,
            base_dilation: Sequence[int],
            window_dilation: Sequence[int],
            out_shape: Shape,
            features: Features,
        ) -> Array:
            layout = window_dimensions, window_strides, padding, base_dilation, window_dilation
            return function(x, Window(*layout, out_shape, features))

        return function

    return register


def _reduce_axis_by_axis(
    combine: Binary,
    reduce: Callable[[Array, Sequence[int]], Array],
    x: Array,
    w: Window,
    identity: ArrayLike,
) -> Array:
    """Reduce a separable window along one axis after another."""
    x = w.padded(x, identity)
    for axis in w.axes():
        count, length = w.sizes[axis], w.out_shape[axis]
        stride, gap = w.strides[axis], w.dilation[axis]
        if count == x.shape[axis] and count != 1:
            x = lax.expand_dims(reduce(x, (axis,)), (axis,))
        elif dims.is_static(count) and count <= _MOST_SLICES:
            x = functools.reduce(
                combine, [slice_axis(x, axis, i * gap, length, stride) for i in range(count)]
            )
        else:
            gathered = take(x, block_offsets((length, count), (stride, gap)), axis)
            x = reduce(reshape(gathered, *replace_axis(x.shape, axis, length, count)), (axis + 1,))
    return x


@_windowed("reduce_window_sum")
def window_sum(x: Array, w: Window) -> Array:
    return _reduce_axis_by_axis(lax.add, lax.reduce_sum, x, w, 0)


@_windowed("reduce_window_max")
def window_max(x: Array, w: Window) -> Array:
    return _reduce_axis_by_axis(
        lax.max, lax.reduce_max, x, w, dtypes.extreme(x.dtype, highest=False)
    )


@_windowed("reduce_window_min")
def window_min(x: Array, w: Window) -> Array:
    return _reduce_axis_by_axis(
        lax.min, lax.reduce_min, x, w, dtypes.extreme(x.dtype, highest=True)
    )


def fits_pooling_kernel(node: Node) -> bool:
    params = node.params
    edges = [edge for pair in params["padding"] for edge in pair]
    return (
        dtypes.is_float(node.inputs[0].dtype)
        and dims.is_static(*params["window_dimensions"])
        and max((*params["base_dilation"], *params["window_dilation"]), default=2) == 1
        and not dims.is_empty(node.inputs[0].shape)
        and not any(dims.is_static(edge) and edge < 0 for edge in edges)
    )


def _pool(name: str, x: Array, w: Window, value: float, skip_padding: bool) -> Array:
    """Pool two neighbouring axes at a time, seen as the height and width of an image."""
    axes, rank = w.axes(), x.ndim
    # Such a target holds images channels-first, so merging channels with an axis would cost it.
    at_once = Feature.POOLING_IN_3D in w.features and rank in (4, 5) and 0 not in axes
    # Channels first: the kernels are slow with one channel.
    if (rank == 4 and axes == [2, 3]) or (at_once and 1 not in axes and rank - 1 in axes):
        order = (0, *range(2, rank), 1)
        moved = (tuple(setting[i] for i in order) for setting in w[:-1])
        last = Window._make((*moved, w.features))
        pooled = _pool(name, lax.transpose(x, order), last, value, skip_padding)
        return lax.transpose(pooled, np.argsort(order).tolist())
    same = skip_padding and is_same_padding(x.shape, w.sizes, w.strides, w.padding)
    x = x if same else pad_edges(x, value, w.padding)
    run = functools.partial(kernel, name, padding="SAME" if same else "VALID")
    if at_once and rank - 1 not in axes:
        return run(x, shape=w.out_shape, sizes=tuple(w.sizes[1:-1]), strides=tuple(w.strides[1:-1]))
    while axes:
        first = axes[0]
        pair = slice(first, first + 1 + (first + 1 in axes))
        axes = [axis for axis in axes if axis >= pair.stop]
        before, after = x.shape[: pair.start], x.shape[pair.stop :]
        plane, out, sizes, strides = (
            (*setting[pair], 1)[:2] for setting in (x.shape, w.out_shape, w.sizes, w.strides)
        )
        image = reshape(x, math.prod(before), *plane, math.prod(after))
        shape = (image.shape[0], *out, image.shape[3])
        pooled = run(image, shape=shape, sizes=sizes, strides=strides)
        x = reshape(pooled, *before, *w.out_shape[pair], *after)
    return x


def _pools_finite_values(node: Node, target: Target) -> bool:
    return fits_pooling_kernel(node) and range_of(node.output).is_finite


@_windowed("reduce_window_max", lambda n, target: fits_pooling_kernel(n) and not target.compiled)
def exact_max_pool(x: Array, w: Window) -> Array:
    """Max pooling, and a second one that restores the NaN and minus infinity that it loses."""
    kind = where(lax.ne(x, x), np.float32(2), (x > -np.inf).astype(np.float32))
    kind = _pool("max_pool", kind, w, 0, skip_padding=True)
    special = where(kind > 1, like(x, np.nan), like(x, -np.inf))
    return where(kind == 1, max_pool(x, w), special)


@_windowed("reduce_window_max", _pools_finite_values)
def max_pool(x: Array, w: Window) -> Array:
    return _pool("max_pool", x, w, -np.inf, skip_padding=True)


@_windowed("average_window")
def average_with_padding(x: Array, w: Window) -> Array:
    return _pool("avg_pool", x, w, 0, skip_padding=False)


@_windowed("average_inside_window")
def average_without_padding(x: Array, w: Window) -> Array:
    return _pool("avg_pool", x, w, 0, skip_padding=True)


def _averages_drop_nan(node: Node, target: Target) -> bool:
    return not target.has(Feature.AVERAGES_KEEP_NAN) and range_of(node.output).nan


def _average_or_nan(average: Pooling, x: Array, w: Window) -> Array:
    """Average `x` and `-x`. XNNPACK turns NaN into minus infinity, so their difference is NaN."""
    return 0.5 * average(x, w) - 0.5 * average(-x, w)


for _name, _average in (
    ("average_window", average_with_padding),
    ("average_inside_window", average_without_padding),
):
    _windowed(_name, _averages_drop_nan)(functools.partial(_average_or_nan, _average))


@decomposition("reduce_window")
def reduce_window(
    *operands: Array,
    jaxpr: compat.Jaxpr,
    consts: Sequence[Array],
    window_dimensions: Sequence[Dim],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    out_shape: Shape,
) -> Sequence[Array]:
    w = Window(
        window_dimensions, window_strides, padding, base_dilation, window_dilation, out_shape
    )
    arrays, initial = operands[: len(operands) // 2], operands[len(operands) // 2 :]
    patches = [w.patches(x, value) for x, value in zip(arrays, initial)]
    return reduce_leading_axis(jaxpr, consts, patches, initial)


def _selected_index(x: Array, w: Window, select_prim: Primitive) -> Array:
    """In each window, the place on which a scan with >= or <= ends. A NaN restarts the scan."""
    largest = select_prim.name == "ge"
    patches = w.patches(x, dtypes.extreme(x.dtype, highest=not largest))
    place, last = iota_along(patches, 0), dim_value(patches.shape[0] - 1)
    eligible: Array | np.bool_ = np.True_
    if dtypes.is_float(patches.dtype):
        eligible = place > jnp.max(where(jnp.isnan(patches), place, -1), axis=0, keepdims=True)
        patches = where(eligible, patches, like(patches, -np.inf if largest else np.inf))
    best = (jnp.max if largest else jnp.min)(patches, axis=0, keepdims=True)
    return jnp.min(where(eligible & (patches == best), place, last), axis=0)


def _take_from_windows(patches: Array, chosen: Array) -> Array:
    count = math.prod(chosen.shape)
    return take(flatten(patches), scale_index(flatten(chosen), count) + arange(count))


@decomposition("select_and_gather_add")
def select_and_gather_add(
    tangents: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Sequence[Dim],
    window_strides: Sequence[int],
    padding: Padding,
    base_dilation: Sequence[int],
    window_dilation: Sequence[int],
    out_shape: Shape,
) -> Array:
    """The forward derivative of max or min pooling."""
    w = Window(
        window_dimensions, window_strides, padding, base_dilation, window_dilation, out_shape
    )
    chosen = _selected_index(x, w, select_prim)
    return reshape(_take_from_windows(w.patches(tangents, 0), chosen), *out_shape)


@decomposition("select_and_scatter_add")
def select_and_scatter_add(
    source: Array,
    x: Array,
    *,
    select_prim: Primitive,
    window_dimensions: Sequence[Dim],
    window_strides: Sequence[int],
    padding: Padding,
) -> Array:
    """The gradient of max or min pooling."""
    ones, total = (1,) * x.ndim, math.prod(x.shape)
    w = Window(window_dimensions, window_strides, padding, ones, ones, source.shape)
    chosen = _selected_index(x, w, select_prim)
    # What falls on the padding goes to a spare row.
    rows = _take_from_windows(w.patches(reshape(arange(total), *x.shape), dim_value(total)), chosen)
    sums = jnp.zeros((total + 1, 1), x.dtype)
    sums = kernel("add_rows", sums, rows, reshape(source, *rows.shape, 1), shape=sums.shape)
    return reshape(slice_axis(sums, 0, 0, total), *x.shape)
