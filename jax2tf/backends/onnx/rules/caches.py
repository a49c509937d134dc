"""The rule for attention over a cache: the part in use is sliced out, and nothing else is read."""

import functools

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Tensor, constant
from jax2tf.backends.onnx.emitter import UNKNOWN, OnnxEmitter
from jax2tf.decompose.common import replace_axis
from jax2tf.ir.cache_view import CacheView
from jax2tf.ir.table import Table

RULES = Table()


def _in_use(ctx: OnnxEmitter, x: Tensor, axis: int, ends: list[Tensor]) -> Tensor:
    shape = replace_axis(x.shape, axis, UNKNOWN)
    return ctx.step("Slice", x, *ends, ctx.vector([axis]), shape=shape)


def _read(ctx: OnnxEmitter, cache: Tensor, view: CacheView, ends: list[Tensor]) -> Tensor:
    """The keys or the values in use, as [heads, positions, features]."""
    x = _in_use(ctx, cache, view.axis, ends)
    if view.sizes != cache.shape:
        limits = map(sum, zip(view.starts, view.sizes))
        shape = replace_axis(view.sizes, view.axis, UNKNOWN)
        x = ctx.step("Slice", x, ctx.vector(view.starts), ctx.vector(limits), shape=shape)
    x = ctx.reshape(ctx.cast(x, dtypes.FLOAT32), tuple(UNKNOWN if n < 0 else n for n in view.shape))
    return ctx.reshape(ctx.transpose(x, view.order), (view.heads, UNKNOWN, view.features))


@RULES.add("cached_attention")
def cached_attention(
    ctx: OnnxEmitter,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    bias: Tensor,
    mask: Tensor,
    span: Tensor,
    *,
    scale: float,
    cap: float,
    k_view: CacheView,
    v_view: CacheView,
) -> Tensor:
    """MatMuls, since Attention gives zeros for a row in which every key is masked."""
    ends = [Tensor((1,), dtypes.INT64) for _ in range(2)]
    ctx.add("Split", [ctx.cast(span, dtypes.INT64), ctx.vector([1, 1])], ends)
    heads, groups, queries, depth = q.shape
    rows, step = (heads, groups * queries), functools.partial(ctx.step, dtype=q.dtype)
    k = ctx.transpose(_read(ctx, k, k_view, ends), (0, 2, 1))
    scores = step("MatMul", ctx.reshape(q, (*rows, depth)), k, shape=(*rows, UNKNOWN))
    scores = step("Mul", scores, constant(scale, q.dtype), shape=scores.shape)
    scores = ctx.reshape(scores, (heads, groups, queries, UNKNOWN))
    each = functools.partial(step, shape=scores.shape)
    if cap:
        scores = each("Mul", each("Tanh", scores), constant(cap, q.dtype))
    if mask.shape:
        scores = each("Mul", scores, ctx.cast(_in_use(ctx, mask, 3, ends), q.dtype))
    weights = each("Softmax", each("Add", scores, _in_use(ctx, bias, 3, ends)))
    weights, v = ctx.reshape(weights, (*rows, UNKNOWN)), _read(ctx, v, v_view, ends)
    return ctx.reshape(step("MatMul", weights, v, shape=(*rows, v_view.features)), ctx.result.shape)
