"""Scatters and dynamic updates, as operations on the rows of a matrix."""

import functools
import math
from collections.abc import Callable, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dims, dtypes
from jax2tf.decompose.common import (
    Binary,
    arange,
    clip_index,
    dim_value,
    flatten,
    has,
    iota_along,
    like,
    pad_axis,
    prefix_scan,
    reshape,
    slice_axis,
    take,
    where,
)
from jax2tf.decompose.indexing import Slices, clamped_starts, flat_rows, locate_slices, start_vector
from jax2tf.frontend import compat
from jax2tf.frontend.kernel import kernel
from jax2tf.frontend.trees import Tree
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add

_COMBINE: dict[str, Binary] = {
    "scatter": lambda old, new: new,
    "scatter-add": lambda old, new: old + new,
    "scatter-sub": lambda old, new: old - new,
    "scatter-mul": lambda old, new: old * new,
    "scatter-min": lax.min,
    "scatter-max": lax.max,
}


def _on_rows(name: str, x: Array, rows: Array, updates: Array, **params: Tree) -> Array:
    return kernel(name, x, rows, updates, shape=x.shape, **params)


def scatter(
    name: str,
    x: Array,
    indices: Array,
    updates: Array,
    *,
    update_jaxpr: compat.Jaxpr,
    update_consts: Sequence[Array],
    dimension_numbers: lax.ScatterDimensionNumbers,
    indices_are_sorted: bool,
    unique_indices: bool,
    mode: lax.GatherScatterMode,
) -> Array:
    """Flatten the indexed axes into rows, update those, and restore the operand's layout."""
    if dims.is_empty(updates.shape):
        return x
    numbers = dimension_numbers
    inserted = (*numbers.inserted_window_dims, *numbers.operand_batching_dims)
    places = dict(zip((a for a in range(x.ndim) if a not in inserted), numbers.update_window_dims))
    sizes = [updates.shape[places[axis]] if axis in places else 1 for axis in range(x.ndim)]
    paired = list(zip(numbers.operand_batching_dims, numbers.scatter_indices_batching_dims))
    slices = locate_slices(x.shape, sizes, indices, numbers.scatter_dims_to_operand_dims, paired)
    if mode == lax.GatherScatterMode.CLIP:
        slices = slices._replace(inside=jnp.ones_like(slices.inside))

    combine, custom = _COMBINE[name], name == "scatter" and update_jaxpr is not None
    if custom:
        combine = jnp.vectorize(
            lambda *pair: compat.evaluate(update_jaxpr, *update_consts, *pair)[0]
        )
    if slices.count == 1:
        starts = [jnp.reshape(slices.starts.get(axis, dim_value(0)), ()) for axis in range(x.ndim)]
        old = lax.dynamic_slice(x, starts, sizes, allow_negative_indices=False)
        new = where(reshape(slices.inside), combine(old, reshape(updates, *sizes)), old)
        return lax.dynamic_update_slice(x, new, starts, allow_negative_indices=False)

    axes = [axis for axis in range(x.ndim) if sizes[axis] != x.shape[axis]]
    order = axes + [axis for axis in range(x.ndim) if axis not in axes]
    width = math.prod(x.shape[axis] for axis in order[len(axes) :])
    table = reshape(lax.transpose(x, order), math.prod(x.shape[axis] for axis in axes), width)
    rows = flat_rows(slices, axes, x.shape, sizes)
    batch = [i for i in range(updates.ndim) if i not in numbers.update_window_dims]
    updates = lax.transpose(updates, batch + [places[axis] for axis in order if axis in places])
    updates = reshape(updates, *rows.shape, width)
    per_slice = (slices.count, math.prod(sizes[axis] for axis in axes))
    inside = flatten(lax.broadcast_in_dim(slices.inside, per_slice, (0,)))

    if name in ("scatter-add", "scatter-sub"):
        updates = where(inside[:, None], -updates if name == "scatter-sub" else updates, 0)
        table = _on_rows("add_rows", table, rows, updates)
    else:
        # Slices that are out of range go to a spare row.
        length = table.shape[0]
        table, rows = pad_axis(table, 0, 0, 0, 1), where(inside, rows, dim_value(length))
        if custom:
            table = scatter_in_a_loop(combine, table, rows, updates)
        else:
            table = _combine_rows(name, table, rows, updates)
        table = slice_axis(table, 0, 0, length)
    return lax.transpose(reshape(table, *(x.shape[a] for a in order)), np.argsort(order).tolist())


for _name in _COMBINE:
    decomposition(_name)(functools.partial(scatter, _name))


def _combine_rows(name: str, table: Array, rows: Array, updates: Array) -> Array:
    if name == "scatter":
        return _on_rows("set_rows", table, rows, updates)
    if name == "scatter-mul":
        return table * kernel("segment_product", updates, rows, shape=table.shape)
    result = _on_rows("extreme_rows", table, rows, updates, largest=name == "scatter-max")
    if not dtypes.is_float(table.dtype):
        return result
    nans = jnp.isnan(table).astype(np.int32)
    nans = _on_rows("add_rows", nans, rows, jnp.isnan(updates).astype(np.int32))
    return where(nans > 0, like(table, np.nan), result)


def scatter_in_a_loop(combine: Binary, table: Array, rows: Array, updates: Array) -> Array:
    """Apply `combine` to one row after another, so it need not be associative."""

    def step(table: Array, item: tuple[Array, Array]) -> tuple[Array, None]:
        row, update = item
        new = combine(take(table, row), update)
        return kernel("write_row", table, row, new, shape=table.shape), None

    return lax.scan(step, table, (rows, updates))[0]


def _scatter_by_sorting(combine: Binary | None, table: Array, rows: Array, updates: Array) -> Array:
    """Scatter with only a segment sum: sort the updates, merge those of a row, and gather."""
    count = rows.shape[0]
    rows, order = lax.sort_key_val(rows, arange(count))
    updates = take(updates, order)
    if combine:

        def merge(earlier: Sequence[Array], later: Sequence[Array]) -> list[Array]:
            same = (earlier[0] == later[0])[:, None]
            return [later[0], where(same, combine(earlier[1], later[1]), later[1])]

        updates = prefix_scan(merge, [rows, updates], 0)[1]
    is_last = rows != slice_axis(pad_axis(rows, -1, 0, 0, 1), 0, 1, count)
    marks = where(is_last, arange(count) + 1, 0)[:, None]
    last = kernel("segment_sum", marks, rows, shape=(table.shape[0], 1))
    if dims.may_be_empty((count,)):
        updates = pad_axis(updates, 0, 0, 0, 1)
    picked = take(updates, lax.max(flatten(last) - 1, np.int32(0)))
    return where(last > 0, combine(table, picked) if combine else picked, table)


@decomposition("set_rows")
def set_rows(table: Array, rows: Array, updates: Array) -> Array:
    return _scatter_by_sorting(None, table, rows, updates)


@decomposition("extreme_rows")
def extreme_rows(table: Array, rows: Array, updates: Array, *, largest: bool) -> Array:
    return _scatter_by_sorting(lax.max if largest else lax.min, table, rows, updates)


@decomposition("segment_product")
def segment_product(updates: Array, rows: Array, *, out_shape: dims.Shape) -> Array:
    return _scatter_by_sorting(lax.mul, jnp.ones(out_shape, updates.dtype), rows, updates)


@decomposition("add_rows")
def add_rows(table: Array, rows: Array, updates: Array) -> Array:
    return table + kernel("segment_sum", updates, rows, shape=table.shape)


Update = Callable[[Array, Array, dict[int, Array]], Array]


def _update_by_rows(x: Array, update: Array, starts: dict[int, Array]) -> Array:
    axes = range(max(starts) + 1)
    slices = Slices(
        1, {axis: reshape(start, 1) for axis, start in starts.items()}, jnp.ones(1, bool)
    )
    rows = flat_rows(slices, axes, x.shape, update.shape)
    rest = math.prod(x.shape[len(axes) :])
    table = reshape(x, math.prod(x.shape[: len(axes)]), rest)
    return reshape(_on_rows("set_rows", table, rows, reshape(update, *rows.shape, rest)), *x.shape)


def _update_by_kernel(x: Array, update: Array, starts: dict[int, Array]) -> Array:
    return kernel("update_slice", x, start_vector(starts, x.ndim), update, shape=x.shape)


@decomposition("update_slice")
def update_by_selecting(x: Array, starts: Array, update: Array) -> Array:
    """Spread the update over the operand's shape, and select between the two."""
    inside: Array | np.bool_ = np.True_
    for axis in (axis for axis in range(x.ndim) if update.shape[axis] != x.shape[axis]):
        offsets = iota_along(x, axis) - starts[axis]
        nearest = clip_index(offsets, update.shape[axis] - 1)
        inside &= offsets == nearest
        update = update if update.shape[axis] == 1 else take(update, flatten(nearest), axis)
    return where(inside, update, x)


def _dynamic_update_slice(write: Update, x: Array, update: Array, *start_indices: Array) -> Array:
    if dims.is_empty(update.shape):
        return x
    starts = clamped_starts(x, update.shape, start_indices)
    return write(x, update, starts) if starts else update


def _write_row(write: Update, x: Array, index: Array, row: Array) -> Array:
    return write(x, reshape(row, 1, *row.shape), {0: index})


for _write, _when in (
    (_update_by_rows, None),
    (_update_by_kernel, has("update_slice")),
):
    decomposition("dynamic_update_slice", when=_when)(
        functools.partial(_dynamic_update_slice, _write)
    )
    decomposition("write_row", when=_when)(functools.partial(_write_row, _write))
