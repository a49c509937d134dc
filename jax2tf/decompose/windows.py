"""Reductions over sliding windows, and their derivatives."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.core import max_dim
from jax.extend.core import Primitive
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.decompose.common import (
    arange,
    flatten,
    grid,
    like,
    outer_sum,
    pad_edges,
    positions,
    replaced,
    reshape,
    row_major_steps,
    size,
    span,
    take,
    times,
    where,
    window,
)
from jax2tf.decompose.reductions import reduce_leading_axis
from jax2tf.decompose.shapes import pad
from jax2tf.dims import Dim, Shape
from jax2tf.frontend import compat
from jax2tf.frontend.kernel import kernel
from jax2tf.frontend.trees import Tree
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Condition, Feature, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

Padding = Sequence[tuple[Dim, Dim]]
_MOST_SLICES = 16


class Window(NamedTuple):
    """The parameters that all of these primitives share, and the shape of the result."""

    sizes: Sequence[Dim]
    strides: Sequence[int]
    padding: Padding
    spacing: Sequence[int]
    dilation: Sequence[int]
    out_shape: Shape

    def padded(self, x: Array, value: ArrayLike) -> Array:
        config = [(*edges, gap - 1) for edges, gap in zip(self.padding, self.spacing)]
        shape = [a + max_dim((n - 1) * (g + 1) + 1, 0) + b for n, (a, b, g) in zip(x.shape, config)]
        value = jnp.asarray(value, x.dtype)
        if dims.is_empty(x.shape):
            return lax.broadcast(value, shape)
        return pad(x, value, padding_config=config, out_shape=tuple(shape))

    def contents(self, x: Array, value: ArrayLike) -> Array:
        """Shaped [element of the window, *result], in row-major order within the window."""
        x, count = self.padded(x, value), math.prod(self.sizes)
        if dims.is_static(count) and count <= _MOST_SLICES:
            corners = itertools.product(*(range(0, n * d, d) for n, d in self._reach()))
            return jnp.stack([window(x, at, self.out_shape, self.strides) for at in corners])
        steps = row_major_steps(x.shape)
        offsets = grid(self.sizes, [step * d for step, d in zip(steps, self.dilation)])
        starts = grid(self.out_shape, [step * s for step, s in zip(steps, self.strides)])
        return reshape(take(flatten(x), outer_sum(offsets, starts)), count, *self.out_shape)

    def _reach(self) -> list[tuple[int, int]]:
        return list(zip(self.sizes, self.dilation))

    def axes(self) -> list[int]:
        """The axes along which anything happens."""
        plain = zip(self.sizes, self.strides, map(tuple, self.padding), self.spacing)
        return [axis for axis, settings in enumerate(plain) if settings != (1, 1, (0, 0), 1)]


def is_same_padding(
    shape: Shape, sizes: Sequence[Dim], strides: Sequence[int], padding: Padding
) -> bool:
    same = lax.padtype_to_pads(shape, sizes, strides, "SAME")
    return list(map(tuple, padding)) == list(map(tuple, same))


def _windowed(
    name: str, when: Condition | None = None
) -> Callable[[Callable[..., Tree]], Callable[..., Tree]]:
    """Register `function(x, window)` for a primitive with the usual window parameters."""

    def register(function: Callable[..., Tree]) -> Callable[..., Tree]:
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
        ) -> Array:
            layout = window_dimensions, window_strides, padding, base_dilation, window_dilation
            return function(x, Window(*layout, out_shape))

        return function

    return register


def _separably(
    combine: Callable[[Array, Array], Array],
    reduce: Callable[..., Array],
    x: Array,
    w: Window,
    identity: ArrayLike,
) -> Array:
    x = w.padded(x, identity)
    for axis in w.axes():
        count, stride, gap, length = (
            w.sizes[axis],
            w.strides[axis],
            w.dilation[axis],
            w.out_shape[axis],
        )
        if count == x.shape[axis] and count != 1:
            x = lax.expand_dims(reduce(x, (axis,)), (axis,))
        elif dims.is_static(count) and count <= _MOST_SLICES:
            x = functools.reduce(
                combine, [span(x, axis, i * gap, length, stride) for i in range(count)]
            )
        else:
            gathered = take(x, grid((length, count), (stride, gap)), axis)
            x = reduce(reshape(gathered, *replaced(x.shape, axis, length, count)), (axis + 1,))
    return x


@_windowed("reduce_window_sum")
def window_sum(x: Array, w: Window) -> Array:
    return _separably(lax.add, lax.reduce_sum, x, w, 0)


@_windowed("reduce_window_max")
def window_max(x: Array, w: Window) -> Array:
    return _separably(lax.max, lax.reduce_max, x, w, dtypes.extreme(x.dtype, highest=False))


@_windowed("reduce_window_min")
def window_min(x: Array, w: Window) -> Array:
    return _separably(lax.min, lax.reduce_min, x, w, dtypes.extreme(x.dtype, highest=True))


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
    axes = w.axes()
    if x.ndim == 4 and axes == [2, 3]:  # Channels first: the kernels are slow with one channel.
        last = Window(*([setting[i] for i in (0, 2, 3, 1)] for setting in w))  # type: ignore[arg-type]
        pooled = _pool(name, lax.transpose(x, (0, 2, 3, 1)), last, value, skip_padding)
        return lax.transpose(pooled, (0, 3, 1, 2))
    same = skip_padding and is_same_padding(x.shape, w.sizes, w.strides, w.padding)
    x = x if same else pad_edges(x, value, w.padding)
    while axes:
        first = axes[0]
        pair = slice(first, first + 1 + (first + 1 in axes))
        axes = [axis for axis in axes if axis >= pair.stop]
        before, after = x.shape[: pair.start], x.shape[pair.stop :]
        plane, out, sizes, strides = (
            (*setting[pair], 1)[:2] for setting in (x.shape, w.out_shape, w.sizes, w.strides)
        )
        image = reshape(x, math.prod(before), *plane, math.prod(after))
        params = {"sizes": sizes, "strides": strides, "padding": "SAME" if same else "VALID"}
        pooled = kernel(name, image, shape=(image.shape[0], *out, image.shape[3]), **params)
        x = reshape(pooled, *before, *w.out_shape[pair], *after)
    return x


def _pools_finite_values(node: Node, target: Target) -> bool:
    return fits_pooling_kernel(node) and range_of(node.output).is_finite


@_windowed("reduce_window_max", lambda n, target: fits_pooling_kernel(n) and not target.compiled)
def exact_max_pool(x: Array, w: Window) -> Array:
    """The kernel loses NaN and minus infinity, so a second pooling finds where they belong."""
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


def _average_or_nan(average: Callable[[Array, Window], Array], x: Array, w: Window) -> Array:
    """XNNPACK turns NaN into minus infinity, of `-x` too, and the difference is NaN again."""
    return 0.5 * average(x, w) - 0.5 * average(-x, w)


_windowed("average_window", _averages_drop_nan)(
    functools.partial(_average_or_nan, average_with_padding)
)
_windowed("average_inside_window", _averages_drop_nan)(
    functools.partial(_average_or_nan, average_without_padding)
)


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
    contents = [w.contents(x, value) for x, value in zip(arrays, initial)]
    return reduce_leading_axis(jaxpr, consts, contents, initial)


def _chosen(contents: Array, largest: bool) -> Array:
    """The element that a left-to-right scan with >= or <= ends on; a NaN restarts the scan."""
    place, last = positions(contents, 0), size(contents.shape[0] - 1)
    eligible: Array | np.bool_ = np.True_
    if dtypes.is_float(contents.dtype):
        eligible = place > jnp.max(where(jnp.isnan(contents), place, -1), axis=0, keepdims=True)
        contents = where(eligible, contents, like(contents, -np.inf if largest else np.inf))
    best = (jnp.max if largest else jnp.min)(contents, axis=0, keepdims=True)
    return jnp.min(where(eligible & (contents == best), place, last), axis=0)


def _pick(contents: Array, chosen: Array) -> Array:
    count = math.prod(chosen.shape)
    return take(flatten(contents), times(flatten(chosen), count) + arange(count))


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
    w = Window(
        window_dimensions, window_strides, padding, base_dilation, window_dilation, out_shape
    )
    largest = select_prim.name == "ge"
    chosen = _chosen(w.contents(x, dtypes.extreme(x.dtype, highest=not largest)), largest)
    return reshape(_pick(w.contents(tangents, 0), chosen), *out_shape)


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
    ones, total = (1,) * x.ndim, math.prod(x.shape)
    w = Window(window_dimensions, window_strides, padding, ones, ones, source.shape)
    largest = select_prim.name == "ge"
    chosen = _chosen(w.contents(x, dtypes.extreme(x.dtype, highest=not largest)), largest)
    # What falls on the padding goes to a spare row.
    rows = _pick(w.contents(reshape(arange(total), *x.shape), size(total)), chosen)
    sums = jnp.zeros((total + 1, 1), x.dtype)
    sums = kernel("add_rows", sums, rows, reshape(source, *rows.shape, 1), shape=sums.shape)
    return reshape(span(sums, 0, 0, total), *x.shape)
