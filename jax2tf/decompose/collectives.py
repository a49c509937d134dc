"""Collectives over one device, which is the only kind of `shard_map` that is inlined."""

import functools
from collections.abc import Callable, Hashable, Sequence

import jax.numpy as jnp
from jax import Array, lax

from jax2tf.dims import Shape
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def _all_reduce(
    reduce: Callable[[Array, Sequence[int]], Array],
    x: Array,
    *,
    axes: Sequence[Hashable],
    axis_index_groups: Sequence[Sequence[int]] | None = None,
) -> Array:
    """Reduce over the positional axes only, since every named axis has size 1."""
    return reduce(x, [axis for axis in axes if isinstance(axis, int)])


for _names, _reduce in (
    ("psum psum_invariant unreduced_psum", lax.reduce_sum),
    ("pmax unreduced_pmax", lax.reduce_max),
    ("pmin unreduced_pmin", lax.reduce_min),
    ("pxor", lax.reduce_xor),
):
    for _name in _names.split():
        decomposition(_name)(functools.partial(_all_reduce, _reduce))


def _exchange_with_self(
    x: Array,
    *,
    out_shape: Shape,
    axis_name: Hashable,
    axis_index_groups: Sequence[Sequence[int]] | None = None,
    axis_size: int = 1,
    tiled: bool = False,
    all_gather_dimension: int = 0,
    scatter_dimension: int = 0,
    split_axis: int = 0,
    concat_axis: int = 0,
) -> Array:
    """A gather, scatter or all-to-all on one device, which at most adds or drops an axis of 1."""
    return lax.reshape(x, out_shape)


for _name in (
    *("all_gather", "all_gather_invariant", "all_gather_reduced", "all_to_all"),
    *("reduce_scatter", "unreduced_reduce_scatter", "pmax_scatter", "pmin_scatter"),
):
    decomposition(_name)(_exchange_with_self)


@decomposition("ppermute")
def ppermute(x: Array, *, axis_name: Hashable, perm: Sequence[tuple[int, int]]) -> Array:
    return x if perm else jnp.zeros_like(x)


@decomposition("axis_index")
def axis_index(*, axis_name: Hashable) -> Array:
    return jnp.zeros((), "int32")
