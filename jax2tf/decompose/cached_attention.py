"""Attention over a cache, and the parts from which a backend builds it for a range of positions."""

import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jax2tf.decompose.common import replace_axis, reshape, where
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.cache_view import CacheView
from jax2tf.ir.table import Table

DECOMPOSITIONS = Table()


def read(cache: Array, view: CacheView, start: ArrayLike, count: int) -> Array:
    """`count` positions from `start` on, as float32 [heads, positions, features]."""
    starts = replace_axis(view.starts, view.axis, start)
    sizes = replace_axis(view.sizes, view.axis, count)
    part = lax.dynamic_slice(cache, starts, sizes, allow_negative_indices=False)
    part = part.astype(np.float32).reshape(view.shape).transpose(view.order)
    return reshape(part, view.heads, count, view.features)


def attend(
    q: Array, k: Array, v: Array, bias: Array, mask: Array, *, scale: float, cap: float
) -> Array:
    """The op's result from keys and values that were read, and the same part of bias and mask."""
    (heads, groups, queries, depth), count = q.shape, k.shape[1]
    scores = reshape(q * scale, heads, groups * queries, depth) @ k.mT
    scores = reshape(scores, heads, groups, queries, count)
    scores = where(mask, cap * lax.tanh(scores) if cap else scores, 0) + bias
    weights = reshape(kernel("softmax", scores, shape=scores.shape), heads, groups * queries, count)
    return reshape(weights @ v, heads, groups, queries, v.shape[2])


@DECOMPOSITIONS.add("cached_attention")
def attend_to_whole_cache(
    q: Array,
    k: Array,
    v: Array,
    bias: Array,
    mask: Array,
    span: Array,
    *,
    scale: float,
    cap: float,
    k_view: CacheView,
    v_view: CacheView,
) -> Array:
    k, v = read(k, k_view, 0, bias.shape[3]), read(v, v_view, 0, bias.shape[3])
    return attend(q, k, v, bias, mask, scale=scale, cap=cap)
