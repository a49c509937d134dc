"""Attention over the part of a cache that is in use, with every shape static.

The length in use is rounded up to a bucket, and each bucket has a branch that all layers share.
The IFs stand in a row, each passing on the result of the one before: LiteRT prepares a branch and
all that is nested in it on every call, so a tree of them costs several times as much.
"""

import functools
import itertools
from collections.abc import Iterator, Sequence

from jax2tf import dtypes
from jax2tf.backends.common.subgraph import Subgraph, Tensor, constant
from jax2tf.backends.tflite.emitter import LiteRtEmitter
from jax2tf.decompose.common import replace_axis
from jax2tf.ir.builder import TensorType
from jax2tf.ir.cache_view import CacheView
from jax2tf.ir.table import Table

RULES = Table()
rule = RULES.add
# Passing over a branch costs about as much as attending to ten positions.
_FIRST_BUCKET, _STEP = 64, 256


def _buckets(positions: int) -> Iterator[int]:
    """64, 128, 256, 512, 768 and so on; from 1,024, four to each doubling."""
    size = _FIRST_BUCKET
    while size < positions:
        yield size
        size += max(min(size, _STEP), 2 ** size.bit_length() // 8)
    yield positions


@rule("cached_attention")
def cached_attention(
    ctx: LiteRtEmitter,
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
    q = ctx.step("MUL", q, constant(scale, q.dtype), shape=q.shape)
    operands, shape = [q, k, v, bias], ctx.result.shape
    if mask.shape:  # XNNPACK has no select, and a product hides a finite score as well.
        operands.append(ctx.once(LiteRtEmitter.cast, mask, q.dtype))
    if span.data is not None:
        return _attend(ctx, operands, int(span.data[1]), cap, k_view, v_view)
    y = ctx.once(_zeros, shape)
    types = tuple((x.shape, x.dtype) for x in (y, *operands))
    for low, high in itertools.pairwise([0, *_buckets(bias.shape[3])]):
        yes, no = ctx.once(_branches, types, high, cap, k_view, v_view)
        inputs = [ctx.once(_ends_within, span, low, high), y, *operands]
        (y,) = ctx.add(
            "IF", inputs, [Tensor(shape, y.dtype)], thenSubgraphIndex=yes, elseSubgraphIndex=no
        )
    return y


def _zeros(ctx: LiteRtEmitter, shape: tuple[int, ...]) -> Tensor:
    return ctx.step(
        "FILL", ctx.vector(shape), constant(0, "float32"), shape=shape, dtype=dtypes.FLOAT32
    )


def _ends_within(ctx: LiteRtEmitter, span: Tensor, low: int, high: int) -> Tensor:
    end = ctx.once(_block, span, (1,), (1,))
    test = functools.partial(ctx.step, shape=(1,), dtype=dtypes.BOOL)
    above = test("GREATER", end, ctx.vector([low]))
    return test("LOGICAL_AND", above, test("LESS_EQUAL", end, ctx.vector([high])))


def _branches(
    ctx: LiteRtEmitter,
    types: Sequence[TensorType],
    count: int,
    cap: float,
    k_view: CacheView,
    v_view: CacheView,
) -> tuple[Subgraph, Subgraph]:
    """One that attends to `count` positions, and one that returns its first input."""
    inner = ctx.nested(f"attend_to_{count}")
    inner.subgraph.inputs = [Tensor(*each) for each in types]
    y = _attend(inner, inner.subgraph.inputs[1:], count, cap, k_view, v_view)
    return inner.finish([y]), ctx.once(_passing_on, types)


def _passing_on(ctx: LiteRtEmitter, types: Sequence[TensorType]) -> Subgraph:
    inputs = [Tensor(*each) for each in types]
    return Subgraph(f"{ctx.subgraph.name}/pass_on", inputs, [], inputs[:1])


def _attend(
    ctx: LiteRtEmitter,
    operands: Sequence[Tensor],
    count: int,
    cap: float,
    k_view: CacheView,
    v_view: CacheView,
) -> Tensor:
    """Attention of scaled queries to the first `count` positions."""
    q, k, v, *by_key = operands
    bias, *masks = (_block(ctx, x, (0,) * 4, (*x.shape[:3], count)) for x in by_key)
    (heads, groups, queries, depth), full = q.shape, (*q.shape[:3], count)
    rows = (heads, groups * queries)
    q, k = ctx.reshape(q, (*rows, depth)), _read(ctx, k, k_view, count)
    scores = ctx.reshape(ctx.step("BATCH_MATMUL", q, k, shape=(*rows, count), adjY=True), full)
    step = functools.partial(ctx.step, shape=full, dtype=q.dtype)
    if cap:
        scores = step("MUL", step("TANH", scores), constant(cap, q.dtype))
    for mask in masks:
        scores = step("MUL", scores, mask)
    weights = ctx.reshape(step("SOFTMAX", step("ADD", scores, bias), beta=1.0), (*rows, count))
    v = _read(ctx, v, v_view, count)
    y = ctx.step("BATCH_MATMUL", weights, v, shape=(*rows, v_view.features))
    return ctx.reshape(y, (*full[:3], v_view.features))


def _read(ctx: LiteRtEmitter, cache: Tensor, view: CacheView, count: int) -> Tensor:
    """The first `count` positions, as [heads, positions, features]."""
    x = _block(ctx, cache, view.starts, replace_axis(view.sizes, view.axis, count))
    if list(view.order) != sorted(view.order):
        x = ctx.reshape(x, tuple(count if size == -1 else size for size in view.shape))
        x = ctx.transpose(x, view.order)
    return ctx.reshape(x, (view.heads, count, view.features))


def _block(ctx: LiteRtEmitter, x: Tensor, starts: Sequence[int], shape: Sequence[int]) -> Tensor:
    if x.shape == tuple(shape):
        return x
    return ctx.step("SLICE", x, ctx.vector(starts), ctx.vector(shape), shape=tuple(shape))
