"""Range analysis: the interval in which a value's elements lie, and whether one may be NaN.

Many fast kernels differ from JAX on NaN, infinity or huge arguments. They are used only where the
range rules those out. An op that is not listed here may give anything.

One thing is assumed and not proved, since intervals grow far faster through a deep network than its
values do: sums and layers do not overflow on moderate values, which have a factor of 2^16 to spare.
"""

import functools
import math
from collections.abc import Callable, Iterable, Sequence

import ml_dtypes
import numpy as np
from jax import lax

from jax2tf import dims, dtypes
from jax2tf.ir.graph import Node, Range, Value
from jax2tf.ir.norms import match_norm
from jax2tf.ir.ops import LINEAR_OPS
from jax2tf.ir.pattern import look_through, match

HEADROOM = 2.0**16
ANYTHING = Range(-math.inf, math.inf, nan=True)
_LARGEST_DIMENSION = 2**31 - 1
_BLOCK = 2**20

# From a node and the ranges of its operands, to the range of each of its results.
Transfer = Callable[..., Range]
_TRANSFERS: dict[str, Transfer] = {}


def range_of(value: Value) -> Range:
    """The range of a value, computed on demand and cached in it."""
    pending = [value]
    while pending:
        if (last := pending[-1]).range is not None:
            pending.pop()
        elif last.node is None:
            last.range = of_dtype(last.dtype) if last.const is None else _of_array(last.const)
        elif unknown := [x for x in sources(last.node) if x.range is None]:
            pending += unknown
        else:
            last.range = transfer(last, list(map(range_of, sources(last.node))))
    assert value.range is not None
    return value.range


def sources(node: Node) -> list[Value]:
    """The values from whose ranges those of a node's results follow."""
    if node.op == "if":
        return [y for region in node.regions for y in region.outputs]
    return node.inputs if node.op in _TRANSFERS else []


def transfer(result: Value, operands: Sequence[Range]) -> Range:
    """The range of a node's result, given those of its `sources`."""
    node = result.node
    assert node is not None
    if any(x.dtype.kind == "c" for x in (result, *node.inputs)) or result.dtype == dtypes.BOOL:
        return of_dtype(result.dtype)
    if node.op == "if":
        return _union(operands[node.outputs.index(result) :: len(node.outputs)])
    if node.op not in _TRANSFERS or (result is not node.output and node.op != "split"):
        return of_dtype(result.dtype)
    with np.errstate(all="ignore"):
        return _rounded(_TRANSFERS[node.op](node, *operands), result.dtype)


@functools.cache
def of_dtype(dtype: np.dtype) -> Range:
    if dtype == dtypes.BOOL:
        return Range(0, 1)
    if dtypes.is_integer(dtype):
        limits = ml_dtypes.iinfo(dtype)
        return Range(float(limits.min), float(limits.max))
    return ANYTHING


@functools.cache
def moderate(dtype: np.dtype) -> float:
    """The largest magnitude that is assumed not to overflow in a layer; 0 for float16 and less."""
    has_room = dtype in dtypes.FLOATS or dtype == ml_dtypes.bfloat16
    return float(ml_dtypes.finfo(dtype).max) / HEADROOM if has_room else 0.0


def _of_array(array: np.ndarray) -> Range:
    if array.dtype.kind == "c":
        return ANYTHING
    found = []
    for block in np.nditer(array, ["external_loop", "buffered", "zerosize_ok"], buffersize=_BLOCK):
        numbers = np.asarray(block, np.float32 if array.dtype.itemsize < 4 else None)
        low, high = float(numbers.min()), float(numbers.max())
        if nan := math.isnan(low):
            numbers = np.where(np.isnan(numbers), 0, numbers)
            low, high = float(numbers.min()), float(numbers.max())
        found.append(Range(low, high, nan))
    return _union(found or [Range(0, 0)])


def _rounded(found: Range, dtype: np.dtype) -> Range:
    """The range as a dtype holds it: integers wrap around, floats overflow and underflow."""
    whole = of_dtype(dtype)
    if math.isnan(found.low) or math.isnan(found.high):
        return whole
    if not dtypes.is_float(dtype):
        fits = whole.low <= found.low and found.high <= whole.high and not found.nan
        return Range(math.floor(found.low), math.ceil(found.high)) if fits else whole
    low, high = np.array(found[:2], np.float64).astype(dtype).astype(np.float64).tolist()
    if math.isnan(low) or math.isnan(high):  # A type without infinity.
        return whole
    tiny = float(ml_dtypes.finfo(dtype).tiny)
    return Range(0 if 0 < low < tiny else low, 0 if -tiny < high < 0 else high, found.nan)


def _union(ranges: Iterable[Range]) -> Range:
    lows, highs, nans = zip(*ranges)
    return Range(min(lows), max(highs), any(nans))


def _on(names: str) -> Callable[[Transfer], Transfer]:
    def register(function: Transfer) -> Transfer:
        _TRANSFERS.update(dict.fromkeys(names.split(), function))
        return function

    return register


def _at_most(count: dims.Dim) -> float:
    return float(count) if dims.is_static(count) else _LARGEST_DIMENSION


def _assuming_no_overflow(node: Node, found: Range, *operands: Range) -> Range:
    """Clip a result's range to moderate values if all of its operands are moderate."""
    limit = moderate(node.output.dtype)
    if limit and all(x.magnitude <= limit for x in operands):
        low, high = (min(max(bound, -limit), limit) for bound in found[:2])
        return Range(low, high, found.nan)
    return found


# ---- Data movement and selection ----


@_on("""reshape transpose broadcast slice slice_at dynamic_slice rev split take take_rows fence
    sharding_constraint cast convert_element_type top top_k""")
def _first(node: Node, x: Range, *others: Range) -> Range:
    return x


@_on("concatenate pad pad_edges")
def _all(node: Node, *operands: Range) -> Range:
    return _union(operands)


@_on("select")
def _selected(node: Node, which: Range, yes: Range, no: Range) -> Range:
    return _union([yes, no])


@_on("dynamic_update_slice")
def _updated(node: Node, x: Range, update: Range, *starts: Range) -> Range:
    return _union([x, update])


@_on("gather")
def _gathered(node: Node, x: Range, indices: Range) -> Range:
    if node.params["mode"] != lax.GatherScatterMode.FILL_OR_DROP:
        return x
    fill = node.params["fill_value"]
    return ANYTHING if fill is None else _union([x, _of_array(np.asarray(fill))])


@_on("iota range")
def _counted(node: Node) -> Range:
    return Range(0, min(dims.static_size(node.output.shape), _LARGEST_DIMENSION))


@_on("dim_as_value")
def _size(node: Node) -> Range:
    least = (bound for bound in (1, 0) if dims.at_least(node.params["dim"], bound))
    return Range(next(least, -_LARGEST_DIMENSION), _LARGEST_DIMENSION)


@_on("max maximum min minimum")
def _extreme(node: Node, x: Range, y: Range) -> Range:
    pick = max if node.op.startswith("max") else min
    return Range(pick(x.low, y.low), pick(x.high, y.high), x.nan or y.nan)


@_on("clamp")
def _clamped(node: Node, low: Range, x: Range, high: Range) -> Range:
    least, most = min(max(x.low, low.low), high.low), min(max(x.high, low.high), high.high)
    return Range(least, most, low.nan or x.nan or high.nan)


@_on("reduce_max reduce_min largest smallest")
def _extreme_along(node: Node, x: Range) -> Range:
    return ANYTHING._replace(nan=x.nan) if dims.may_be_empty(node.inputs[0].shape) else x


@_on("reduce_window_max reduce_window_min")
def _pooled(node: Node, x: Range) -> Range:
    params = node.params
    # A window that lies wholly in the padding gives an infinity.
    reaches_data = max(*params["base_dilation"], *params["window_dilation"], 1) == 1 and all(
        dims.at_least(size - 1, edge)
        for size, edges in zip(params["window_dimensions"], params["padding"])
        for edge in edges
    )
    return x if reaches_data else ANYTHING._replace(nan=x.nan)


# ---- Arithmetic ----


@_on("neg")
def _negated(node: Node, x: Range) -> Range:
    return Range(-x.high, -x.low, x.nan)


@_on("abs")
def _absolute(node: Node, x: Range) -> Range:
    return Range(max(x.low, -x.high, 0), x.magnitude, x.nan)


@_on("add bias_add")
def _sum(node: Node, x: Range, y: Range) -> Range:
    cancels = (x.high, y.low) == (math.inf, -math.inf) or (x.low, y.high) == (-math.inf, math.inf)
    return _assuming_no_overflow(
        node, Range(x.low + y.low, x.high + y.high, x.nan or y.nan or cancels), x, y
    )


@_on("sub")
def _difference(node: Node, x: Range, y: Range) -> Range:
    if node.inputs[0] is node.inputs[1]:
        return Range(0, 0, not x.is_finite)
    found = _sum(node, x, _negated(node, y))
    reduction = look_through(node.inputs[1], "reshape", "broadcast").made_by("reduce_max")
    # As in a softmax: x - max(x) <= 0, provided that each element meets its own row's maximum.
    if reduction and reduction.inputs[0] is node.inputs[0]:
        axes, shape = reduction.params["axes"], node.inputs[0].shape
        if node.inputs[1].shape == tuple(1 if i in axes else n for i, n in enumerate(shape)):
            return found._replace(low=min(found.low, 0), high=0)
    return found


def _times(x: Range, y: Range) -> Range:
    corners = [a * b if a and b else 0.0 for a in x[:2] for b in y[:2]]
    undefined = any(a.low <= 0 <= a.high and not b.is_bounded for a, b in ((x, y), (y, x)))
    return Range(min(corners), max(corners), x.nan or y.nan or undefined)


def _bounded_times(node: Node, x: Range, y: Range) -> Range:
    """As `_times`, assuming no overflow where one factor is within the headroom."""
    is_mild = min(x.magnitude, y.magnitude) <= HEADROOM
    return _assuming_no_overflow(node, _times(x, y), x, y) if is_mild else _times(x, y)


def _norm_bound(count: dims.Dim) -> float:
    """A row over its root mean square is at most the root of its length; doubled for rounding."""
    return 2 * math.sqrt(_at_most(count))


def _normalised(node: Node, found: Range) -> Range:
    """Narrow the range of a `mul` or a `div` that completes a norm."""
    norm = match_norm(node, views=("reshape", "broadcast", "convert_element_type", "cast"))
    if not norm or norm.data not in node.inputs:  # Data that is scaled first may overflow.
        return found
    reduction = norm.reduction
    bound = _norm_bound(math.prod(reduction.inputs[0].shape[i] for i in reduction.params["axes"]))
    bound *= range_of(norm.scale).magnitude if norm.scale else 1
    return Range(max(found.low, -bound), min(found.high, bound), found.nan)


@_on("mul small_mul")
def _multiplied(node: Node, x: Range, y: Range) -> Range:
    if node.inputs[0] is node.inputs[1]:
        return _power(node, x)
    found = _normalised(node, _bounded_times(node, x, y))
    is_silu = match(("mul", "x", ("logistic", "x")), node.output)  # Never below -0.28.
    return found._replace(low=max(found.low, -1)) if is_silu else found


def _reciprocal(x: Range) -> Range:
    if x.low <= 0 <= x.high:  # Zero may have either sign.
        return ANYTHING._replace(nan=x.nan)
    return Range(1 / x.high, 1 / x.low, x.nan)


@_on("div")
def _quotient(node: Node, x: Range, y: Range) -> Range:
    if not dtypes.is_float(node.output.dtype):
        return ANYTHING
    return _normalised(node, _bounded_times(node, x, _reciprocal(y)))


@_on("square integer_pow")
def _power(node: Node, x: Range) -> Range:
    exponent = node.params.get("y", 2)
    if exponent <= 0:
        return ANYTHING
    base = x if exponent % 2 else _absolute(node, x)
    low, high = np.power(base[:2], float(exponent)).tolist()
    return Range(low, high, x.nan)


@_on("pow")
def _raised(node: Node, x: Range, y: Range) -> Range:
    if x.low < 0 or (x.low == 0 and y.low < 0):
        return ANYTHING
    corners = np.power(np.array(x[:2], np.float64)[:, None], y[:2])
    return Range(float(corners.min()), float(corners.max()), x.nan or y.nan)


@_on("rem")
def _remainder(node: Node, x: Range, y: Range) -> Range:
    if y.low <= 0 <= y.high:
        return ANYTHING
    low, high = max(min(x.low, 0), -y.magnitude), min(max(x.high, 0), y.magnitude)
    return Range(low, high, not x.is_finite or y.nan)


def _increasing(names: str, function: Callable[[np.ndarray], np.ndarray], start: float) -> None:
    """Register the transfer of an increasing function, which is NaN below `start`."""

    def image(node: Node, x: Range) -> Range:
        low, high = function(np.maximum(np.array(x[:2], np.float64), start)).tolist()
        return Range(low, high, x.nan or x.low < start)

    _on(names)(image)


_increasing("exp finite_exp", np.exp, -math.inf)
_increasing("exp2", np.exp2, -math.inf)
_increasing("expm1", np.expm1, -math.inf)
_increasing("log finite_log", np.log, 0)
_increasing("log1p", np.log1p, -1)
_increasing("sqrt finite_sqrt", np.sqrt, 0)
_increasing("tanh", np.tanh, -math.inf)
_increasing("atan", np.arctan, -math.inf)
_increasing("floor", np.floor, -math.inf)
_increasing("ceil", np.ceil, -math.inf)
_increasing("sign", np.sign, -math.inf)
_increasing("relu", lambda x: np.maximum(x, 0), -math.inf)
_increasing("relu6", lambda x: np.clip(x, 0, 6), -math.inf)
_on("round")(lambda node, x: Range(float(np.floor(x.low)), float(np.ceil(x.high)), x.nan))
_on("logistic hard_sigmoid")(lambda node, x: Range(0, 1, x.nan))
_on("erf")(lambda node, x: Range(-1, 1, x.nan))
_on("erfc")(lambda node, x: Range(0, 2, x.nan))
_on("sin cos")(lambda node, x: Range(-1, 1, not x.is_finite))
_on("small_sin small_cos")(lambda node, x: Range(-1.000001, 1.000001, not x.is_finite))
_on("softmax loose_softmax")(lambda node, x: Range(0, 1, not x.is_finite))
_on("gelu hard_swish")(lambda node, x: Range(-1, max(x.high, 0), x.nan or x.low == -math.inf))


@_on("rsqrt finite_rsqrt")
def _reciprocal_root(node: Node, x: Range) -> Range:
    return _reciprocal(_TRANSFERS["sqrt"](node, x))


# ---- Sums of many terms ----


def _total(node: Node, term: Range, count: dims.Dim) -> Range:
    """The range of a sum of up to `count` terms."""
    most = _at_most(count)
    found = Range(min(term.low, 0) * most, max(term.high, 0) * most, term.nan)
    if term.is_finite and term.magnitude <= moderate(node.output.dtype):
        return _assuming_no_overflow(node, found, term)
    found = _rounded(found, node.output.dtype)
    return found._replace(nan=found.nan or found[:2] == ANYTHING[:2])


@_on("reduce_sum cumsum")
def _sum_along(node: Node, x: Range) -> Range:
    axes = node.params["axes"] if "axes" in node.params else [node.params["axis"]]
    return _total(node, x, math.prod(node.inputs[0].shape[axis] for axis in axes))


@_on("reduce_window_sum")
def _sum_of_window(node: Node, x: Range) -> Range:
    return _total(node, x, math.prod(node.params["window_dimensions"]))


@_on("mean average_window average_inside_window")
def _mean(node: Node, x: Range) -> Range:
    total = _sum_along(node, x) if node.op == "mean" else _sum_of_window(node, x)
    return _union([x, Range(0, 0)]) if total.is_finite else total


@_on(" ".join([*LINEAR_OPS, "dot_general conv_general_dilated convolution"]))
def _contraction(node: Node, x: Range, weights: Range) -> Range:
    left, right = (value.shape for value in node.inputs)
    if node.op == "dot_general":
        count = math.prod(left[axis] for axis in node.params["dimension_numbers"][0][0])
    elif node.op == "matmul":
        count = right[-1 if node.params["transpose_b"] else -2]
    else:
        count = math.prod(right)
    # Padding adds terms of zero times a weight.
    return _total(node, _bounded_times(node, _union([x, Range(0, 0)]), weights), count)


@_on("layer_norm rms_norm")
def _norm(node: Node, x: Range, scale: Range, bias: Range | None = None) -> Range:
    width = node.output.shape[-1]
    squares = _rounded(Range(0, 4 * x.magnitude * x.magnitude * _at_most(width)), node.output.dtype)
    is_defined = squares.is_bounded and not x.nan and node.params["epsilon"] > 0
    bound = _norm_bound(width)
    scaled = _times(Range(-bound, bound, not is_defined), scale)
    return _sum(node, scaled, bias) if bias else scaled


@_on("attention")
def _attention(node: Node, q: Range, k: Range, v: Range, bias: Range, mask: Range) -> Range:
    scale, masked = (Range(node.params[x], node.params[x]) for x in ("scale", "masked_value"))
    dots = _total(node, _bounded_times(node, q, k), node.inputs[0].shape[-1])
    scores = _sum(node, _bounded_times(node, dots, scale), bias)
    scores = _rounded(scores if mask.low else _union([scores, masked]), node.output.dtype)
    weights = Range(0, 1, not scores.is_finite)
    return _total(node, _bounded_times(node, weights, v), node.inputs[1].shape[2])
