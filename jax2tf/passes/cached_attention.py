"""Finding attention over a cache, so that a runtime reads only the part that is in use.

That part is found as the model runs, from the mask alone, so nothing is assumed about positions. A
key is left out if, in every row, its bias lies so far below the row's highest that no score makes
up for it. A row that is masked throughout therefore keeps every key.

JAX multiplies the values that are left out by 0, which keeps a NaN. So this is only for caches that
hold what the model wrote, and none that a caller fills.
"""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import ml_dtypes
import numpy as np

from jax2tf import dims, dtypes
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.cache_view import CacheView
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import operand_orders, scalar
from jax2tf.ir.ranges import range_of
from jax2tf.passes.axes import dot_axes
from jax2tf.passes.cache_blocks import SMALLEST_CACHE, is_updated_cache
from jax2tf.passes.factors import Factor, Factored, leaves, new_axis, size

# JAX rounds each step in float16, whose sums overflow. XLA computes bfloat16 in float32.
_COMPUTED_IN = {dtypes.FLOAT32, np.dtype(ml_dtypes.bfloat16)}
_MOST_STEPS = 12
# A bias this far below another outweighs the scores, on a target with `moderate_caches`.
_GAP = 5e3

FUSE_CACHED_ATTENTION = Rewrites()


class _Step(NamedTuple):
    """What is done to the scores: "mul" by a number, "tanh", "add", "sub" or "select"."""

    op: str
    number: float = 1.0
    # The bias; or the mask and the fill.
    operands: Sequence[Factored] = ()
    # Whether the scores are kept where the mask is false.
    negated: bool = False


class _Cache(NamedTuple):
    """The array that holds keys or values, the block of it that is read, and a scale on that."""

    array: Value
    block: Factored
    starts: tuple[int, ...]
    scale: float


def _is_static(node: Node) -> bool:
    return all(dims.is_static(*x.shape) for x in node.inputs)


def _before_casts(x: Factored) -> Factored:
    """What lies before any views, and casts between float32 and narrower floats."""
    while node := (x := x.before_views()).value.made_by("convert_element_type"):
        if not {node.inputs[0].dtype, node.output.dtype} <= {dtypes.FLOAT32, *dtypes.HALVES}:
            break
        x = x.operand(node.inputs[0])
    return x


def _unscaled(x: Factored) -> tuple[Factored, float] | None:
    """The other operand and the factor, if `x` is a product with a positive number."""
    if node := x.value.made_by("mul", "div"):
        for operand, factor in operand_orders(node):
            if (number := scalar(factor)) and 0 < number < math.inf:
                return x.operand(operand), number if node.op == "mul" else 1 / number
    return None


def _steps_back(x: Factored) -> Iterator[tuple[Factored, _Step]]:
    """Each operand that may hold the scores, and the step that then makes `x` of it."""
    if scaled := _unscaled(x):
        yield scaled[0], _Step("mul", scaled[1])
    elif node := x.value.made_by("tanh", "add", "sub"):
        for scores, *others in operand_orders(node):
            yield x.operand(scores), _Step(node.op, operands=list(map(x.operand, others)))
    elif node := x.value.made_by("select"):
        mask, yes, no = map(x.operand, node.inputs)
        yield yes, _Step("select", operands=(mask, no))
        yield no, _Step("select", operands=(mask, yes), negated=True)


def _dots(x: Factored, later: Sequence[_Step] = ()) -> Iterator[tuple[Factored, Sequence[_Step]]]:
    """Each dot from which the scores `x` may come, with the steps from there."""
    x = _before_casts(x)
    if x.value.uses > 1 or x.value.dtype not in _COMPUTED_IN or len(later) > _MOST_STEPS:
        return
    if (node := x.value.made_by("dot_general")) and _is_static(node):
        yield x, later
    for earlier, step in _steps_back(x):
        yield from _dots(earlier, [step, *later])


def _operands(dot: Factored) -> list[Factored]:
    """The operands of a dot, with new factors for the axes that it sums."""
    node = dot.value.node
    assert node is not None
    found: list[dict[int, list[Factor]]] = [{}, {}]
    for factors, places in zip(dot.axes, dot_axes(node)):
        for side, axis in places.items():
            found[side][axis] = factors
    for left, right in zip(*node.params["dimension_numbers"][0]):
        found[0][left] = found[1][right] = new_axis(node.inputs[0].shape[left])
    return [Factored(x, [axes[i] for i in range(x.ndim)]) for x, axes in zip(node.inputs, found)]


def _cache(x: Factored) -> _Cache | None:
    x, scale = _before_casts(x), 1.0
    if scaled := _unscaled(x):
        x, scale = _before_casts(scaled[0]), scaled[1]
    array, starts = x.value, [0] * x.value.ndim
    if (node := array.made_by("slice")) and math.prod(node.params["strides"]) == 1:
        array, starts = node.inputs[0], node.params["start_indices"]
    elif node := array.made_by("split"):
        starts[node.params["axis"]] = sum(node.params["sizes"][: node.outputs.index(array)])
        array = node.inputs[0]
    return _Cache(array, x, tuple(map(int, starts)), scale) if is_updated_cache(array) else None


def _view(cache: _Cache, heads: list[Factor], key: Factor, inner: list[Factor]) -> CacheView | None:
    """None unless the cache has just these factors, and the keys are one whole axis of it."""
    own, axes, wanted = cache.block.factors, cache.block.axes, [*heads, key, *inner]
    axis = next((i for i, factors in enumerate(axes) if factors == [key]), None)
    if set(own) != set(wanted) or axis is None or cache.array.shape[axis] != key.size:
        return None
    shape, order = tuple(-1 if x is key else x.size for x in own), tuple(map(own.index, wanted))
    sizes = cache.block.value.shape
    return CacheView(axis, cache.starts, sizes, shape, order, size(heads), size(inner))


def _scale_and_cap(steps: Sequence[_Step]) -> tuple[float, float] | None:
    """The factors before and after the tanh. None if a mask or a bias goes through that."""
    names = [step.op for step in steps]
    split = names.index("tanh") if "tanh" in names else len(steps)
    if names.count("tanh") > 1 or (split < len(steps) and set(names[:split]) - {"mul"}):
        return None
    scale, cap = (math.prod(x.number for x in part) for part in (steps[:split], steps[split:]))
    return scale, cap if split < len(steps) else 0.0


def _bias_and_mask(
    b: Builder, steps: Sequence[_Step], groups: Sequence[list[Factor]]
) -> tuple[Value, Value]:
    """The steps as `where(mask, scores, 0) + bias`."""
    bias, mask = b.constant(0, np.float32), b.constant(True)
    for step in steps:
        operands = [x.before_views().arranged(b, groups) for x in step.operands]
        if step.op == "select":
            kept = b.op("not", operands[0]) if step.negated else operands[0]
            bias = b.op("select", kept, bias, b.convert(operands[1], bias.dtype))
            mask = b.op("and", mask, kept)
        elif step.op != "tanh":
            other = operands[0] if operands else b.constant(step.number, bias.dtype)
            bias = b.op(step.op, bias, b.convert(other, bias.dtype))
    return bias, mask


def _span(b: Builder, bias: Value) -> Value:
    """The first key that has a weight in some row, and one more than the last."""
    count = bias.shape[3]
    rows = b.reshape(bias, (math.prod(bias.shape[:3]), count))
    highest = b.reshape(b.reduce("largest", rows, [1]), (rows.shape[0], 1))
    is_hidden = b.op("lt", rows, b.op("sub", highest, b.constant(_GAP, bias.dtype)))
    is_unused = b.reduce("reduce_and", is_hidden, [0])
    # In floats, which every runtime has fast kernels for.
    places = b.op("cast", b.op("range", shape=(count,), dtype=np.int32), dtype=np.float32)
    first, last = (
        b.reshape(b.reduce(op, b.op("select", is_unused, otherwise, places), [0]), (1,))
        for op, otherwise in (
            ("smallest", b.constant(count, np.float32)),
            ("largest", b.constant(0, np.float32)),
        )
    )
    ends = b.op("cast", b.concatenate([first, last]), dtype=np.int32)
    return b.op("add", ends, b.constant([0, 1], np.int32))


@FUSE_CACHED_ATTENTION.on("dot_general")
def fuse_cached_attention(b: Builder, node: Node) -> Value | None:
    """dot(softmax(masked(dot(q, view(k)))), view(v)) -> cached_attention(q, k, v, ...)."""
    if node.output.dtype not in _COMPUTED_IN or not _is_static(node):
        return None
    operands = _operands(result := Factored.of(node.output))
    for weights, values in (operands, operands[::-1]):
        weights = _before_casts(weights)
        softmax = weights.value.made_by("softmax")
        if softmax and weights.value.uses <= 1 and (v := _cache(values)):
            for dot, steps in _dots(weights.operand(softmax.inputs[0])):
                if y := _fused(b, result, weights, dot, steps, v):
                    return y
    return None


def _fused(
    b: Builder,
    result: Factored,
    weights: Factored,
    dot: Factored,
    steps: Sequence[_Step],
    v: _Cache,
) -> Value | None:
    """The op in place of `result`, if the factors of all its parts are those of attention."""
    keys = weights.axes[-1]
    q, others = sorted(_operands(dot), key=lambda x: set(leaves(keys)) <= set(x.factors))
    k, factors = _cache(others), _scale_and_cap(steps)
    # Finding these may split factors, so it comes before those are sorted.
    masks = {each for step in steps for x in step.operands for each in x.before_views().factors}
    if not k or not factors or len(keys := leaves(keys)) != 1:
        return None
    (key,), scores, outer = keys, weights.factors, result.factors
    heads = [x for x in k.block.factors if x in outer]
    depth = [x for x in k.block.factors if x not in scores]
    rows = [x for x in q.factors if x in scores and x not in heads]
    features = [x for x in outer if x not in scores]
    k_view, v_view = _view(k, heads, key, depth), _view(v, heads, key, features)
    if not k_view or not v_view or key not in masks or key.size < SMALLEST_CACHE:
        return None
    if {*q.factors} != {*heads, *rows, *depth} or {*outer} != {*heads, *rows, *features}:
        return None
    if {*scores} != {*heads, *rows, key} or key in outer:
        return None

    groups = [heads, [x for x in rows if x not in masks], [x for x in rows if x in masks]]
    bias, mask = _bias_and_mask(b, steps, [*groups, [key]])
    if bias.shape[3:] != (key.size,) or range_of(bias).high - range_of(bias).low <= _GAP:
        return None
    mask = b.broadcast(mask, (*mask.shape[:3], key.size)) if mask.shape else mask
    queries = b.convert(q.arranged(b, [*groups, depth]), dtypes.FLOAT32)
    (y,) = b.add(
        "cached_attention",
        [queries, k.array, v.array, bias, mask, _span(b, bias)],
        [((*queries.shape[:3], size(features)), dtypes.FLOAT32)],
        {"scale": factors[0] * k.scale, "cap": factors[1], "k_view": k_view, "v_view": v_view},
    )
    y = b.op("mul", y, b.constant(v.scale, y.dtype))
    y = Factored(y, [*groups, features]).arranged(b, list(map(leaves, result.axes)))
    return b.convert(y, result.value.dtype)
