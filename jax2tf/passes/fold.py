"""Computing with NumPy what depends only on constants."""

from collections.abc import Callable, Sequence

import numpy as np
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.dims import Shape
from jax2tf.ir.builder import ANY_OP, Builder, Rewrites
from jax2tf.ir.graph import Node, Origin, Value

FOLD = Rewrites()
# In elements. Up to this size a constant is not worth sharing, or keeping in a smaller form.
SMALL = 1024
_SMALL_BROADCAST = 8
# Weights of these dtypes stay in them, and are widened as the model runs.
NARROW = (
    dtypes.HALVES | dtypes.FLOAT8 | dtypes.TINY_INTEGERS | {np.dtype("int8"), np.dtype("uint8")}
)
# So does any constant of this size: a large model would otherwise grow by gigabytes.
_TOO_LARGE_TO_WIDEN = 2**22


def _convert(x: np.ndarray, new_dtype: np.dtype) -> np.ndarray | None:
    if x.dtype.kind == "c" or (dtypes.is_float(x.dtype) and dtypes.is_integer(new_dtype)):
        return None  # JAX saturates, where NumPy's result is undefined.
    return x.astype(new_dtype)


def _slice(
    x: np.ndarray, start_indices: Shape, limit_indices: Shape, strides: Sequence[int]
) -> np.ndarray | None:
    if not dims.is_static(*start_indices, *limit_indices):
        return None
    return x[tuple(map(slice, start_indices, limit_indices, strides))]


def _real_only(
    function: Callable[..., ArrayLike | None],
) -> Callable[..., ArrayLike | None]:
    return lambda x, *rest: function(x, *rest) if dtypes.is_float(x.dtype) else None


# Only where NumPy means exactly what JAX does.
_NUMPY: dict[str, Callable[..., ArrayLike | None]] = {
    "add": np.add,
    "sub": np.subtract,
    "mul": np.multiply,
    "small_mul": np.multiply,
    "floor_div": np.floor_divide,
    "neg": np.negative,
    "abs": np.abs,
    "square": np.square,
    **dict.fromkeys(("max", "maximum"), np.maximum),
    **dict.fromkeys(("min", "minimum"), np.minimum),
    "div": _real_only(np.divide),
    "sqrt": _real_only(np.sqrt),
    "rsqrt": _real_only(lambda x: 1 / np.sqrt(x.astype(np.float64))),
    "exp": _real_only(np.exp),
    "log": _real_only(np.log),
    "floor": np.floor,
    "eq": np.equal,
    "ne": np.not_equal,
    "lt": np.less,
    "le": np.less_equal,
    "gt": np.greater,
    "ge": np.greater_equal,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "not": np.invert,
    "select": np.where,
    "convert_element_type": _convert,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "slice": _slice,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "take": lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
}
# These take what they need from the result's type.
_NUMPY_TO: dict[str, Callable[..., ArrayLike | None]] = {
    "reshape": lambda result, x: x.reshape(result.shape),
    "cast": lambda result, x: x.astype(result.dtype),
    "range": lambda result: np.arange(result.shape[0]),
    "broadcast": lambda result, x: np.broadcast_to(x, result.shape),
}


def is_own_constant(value: Value) -> bool:
    """Whether a changed copy of the constant would replace it, rather than be stored beside it."""
    return value.const is not None and (value.uses <= 1 or value.const.size <= SMALL)


def _widens(node: Node) -> bool:
    return any(node.output.dtype.itemsize > x.dtype.itemsize for x in node.inputs[:1])


def largest_operand(node: Node) -> Value | None:
    return max(node.inputs, key=lambda x: dims.static_size(x.shape), default=None)


def worth_folding(node: Node) -> bool:
    if node.effect or node.regions or not all(value.const is not None for value in node.inputs):
        return False
    size = sum(dims.static_size(value.shape) for value in node.outputs)
    if node.op == "broadcast":
        return size <= _SMALL_BROADCAST
    if size >= SMALL and _widens(node):
        x = node.inputs[0]
        is_weight = x.dtype in NARROW and dtypes.is_float(node.output.dtype)
        if size >= _TOO_LARGE_TO_WIDEN or (is_weight and sum(n != 1 for n in x.shape) > 1):
            return False
    held = sum(dims.static_size(value.shape) for value in node.inputs)
    return size <= SMALL or (size <= held and all(map(is_own_constant, node.inputs)))


@FOLD.on(ANY_OP)
def fold(b: Builder, node: Node) -> Value | None:
    if (node.op not in _NUMPY and node.op not in _NUMPY_TO) or not worth_folding(node):
        return None
    if any(value.dtype not in dtypes.STANDARD for value in node.inputs + node.outputs):
        return None
    arrays = [value.const for value in node.inputs]
    with np.errstate(all="ignore"):
        if node.op in _NUMPY:
            result = _NUMPY[node.op](*arrays, **node.params)
        else:
            result = _NUMPY_TO[node.op](node.output, *arrays)
        if result is None:
            return None
        folded = b.constant(result, node.output.dtype, like=largest_operand(node))
    if node.op == "concatenate" and folded.origin:
        folded.origin = joined_origin(node.inputs)
    return folded


def joined_origin(parts: Sequence[Value]) -> Origin:
    origins = [x.first_form for x in parts]
    return Origin(tuple(name for origin in origins for name in origin.names), origins[0].dtype)


@FOLD.on("transpose", "reshape")
def move_before_widening(b: Builder, node: Node) -> Value | None:
    """So that a weight which stays narrow is still laid out beforehand."""
    wide = node.inputs[0].made_by("convert_element_type", "cast")
    if not wide or wide.output.uses > 1 or not is_own_constant(x := wide.inputs[0]):
        return None
    if x.dtype not in dtypes.STANDARD:
        return None
    moved = b.copy(node, [x], [(node.output.shape, x.dtype)])
    return b.copy(wide, moved, [(node.output.shape, node.output.dtype)])[0]
