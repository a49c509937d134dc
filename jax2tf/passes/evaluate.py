"""Evaluating one node on concrete arrays: with NumPy where that is exact, and else with JAX."""

from collections.abc import Callable, Sequence

import jax
import numpy as np
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.dims import Shape
from jax2tf.frontend.importer import physical_array
from jax2tf.frontend.unsupported import UNSUPPORTED_PRIMITIVES
from jax2tf.ir import ops
from jax2tf.ir.graph import Node
from jax2tf.ir.schema import same

# Takes a node's operands and parameters. It returns None where NumPy would not give JAX's answer.
NumpyOp = Callable[..., ArrayLike | None]
# Their results can change from one call to the next.
_NOT_CONSTANT = {ops.CALL_TF, *UNSUPPORTED_PRIMITIVES}
_CASTS = ("convert_element_type", "cast")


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


def _floats_only(function: NumpyOp) -> NumpyOp:
    return lambda x, *rest: function(x, *rest) if dtypes.is_float(x.dtype) else None


NUMPY_OPS: dict[str, NumpyOp] = {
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
    "div": _floats_only(np.divide),
    "sqrt": _floats_only(np.sqrt),
    "rsqrt": _floats_only(lambda x: 1 / np.sqrt(x.astype(np.float64))),
    "exp": _floats_only(np.exp),
    "log": _floats_only(np.log),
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
    "relu": lambda x: np.maximum(x, 0),
    "select": np.where,
    "convert_element_type": _convert,
    "transpose": lambda x, permutation: x.transpose(permutation),
    "slice": _slice,
    "rev": lambda x, dimensions: np.flip(x, dimensions),
    "concatenate": lambda *parts, dimension: np.concatenate(parts, dimension),
    "take": lambda x, indices, axis: np.take(x, indices, axis, mode="clip"),
}
# These take the node's result first, for its shape or dtype.
_FROM_RESULT_TYPE: dict[str, NumpyOp] = {
    "reshape": lambda result, x: x.reshape(result.shape),
    "cast": lambda result, x: x.astype(result.dtype),
    "range": lambda result: np.arange(result.shape[0]),
    "broadcast": lambda result, x: np.broadcast_to(x, result.shape),
}


def evaluate_with_numpy(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The node's results, or None unless NumPy has the op. It compiles nothing, so it is quick."""
    # NumPy widens the rarer dtypes exactly, but knows little of their arithmetic.
    checked = node.outputs if node.op in _CASTS else node.inputs + node.outputs
    if any(value.dtype not in dtypes.STANDARD for value in checked):
        return None
    with np.errstate(all="ignore"):
        result = None
        if node.op in NUMPY_OPS:
            result = NUMPY_OPS[node.op](*arrays, **node.params)
        elif node.op in _FROM_RESULT_TYPE:
            result = _FROM_RESULT_TYPE[node.op](node.output, *arrays)
        return None if result is None else [np.asarray(result, node.output.dtype)]


def evaluate_with_jax(node: Node, arrays: Sequence[np.ndarray]) -> list[np.ndarray] | None:
    """The node's results, or None unless it came from a JAX primitive that can run alone."""
    if not node.primitive or node.op in _NOT_CONSTANT:
        return None
    if node.op in ops.ELEMENTWISE:
        arrays = np.broadcast_arrays(*arrays)
    try:
        with jax.ensure_compile_time_eval(), jax.default_matmul_precision("highest"):
            results = node.primitive.on_data(*arrays)
            results = [np.asarray(physical_array(y, jax.typeof(y))) for y in results]
    except Exception:  # A collective needs its mesh, and a user's primitive may raise anything.
        return None
    # A rewrite may have changed the node's types since it was imported.
    fits = (a.dtype == b.dtype and same(a.shape, b.shape) for a, b in zip(results, node.outputs))
    return results if len(results) == len(node.outputs) and all(fits) else None
