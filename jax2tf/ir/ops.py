"""The op set: every op that a backend may be handed, and those that only passes use.

Any other node is an equation of JAX's, which is decomposed before a backend sees it.
"""

from collections.abc import Mapping, Sequence
from typing import Literal

import numpy as np
from jax import lax
from jax.export import Exported

from jax2tf import dtypes
from jax2tf.errors import Obstacle
from jax2tf.ir import schema as s
from jax2tf.ir.cache_view import CacheView
from jax2tf.ir.graph import Node
from jax2tf.ir.schema import AnyDim, Role, Schema

CALL_TF = "jax2tf_call_tf"

_DATA, _INDEX, _BOOL, _OTHER = Role.DATA, Role.INDEX, Role.PREDICATE, Role.OTHER
_ONE, _TWO = [_DATA], [_DATA, _DATA]
_Ints, _Sizes, _Edges = Sequence[int], Sequence[AnyDim], Sequence[tuple[AnyDim, AnyDim]]
_Padding = Literal["SAME", "VALID"]


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


def _each(names: str, schema: Schema) -> dict[str, Schema]:
    return dict.fromkeys(names.split(), schema)


# Their operands broadcast: each is a scalar, or has the result's rank.
_ELEMENTWISE = {
    **_each(
        """neg square floor ceil exp expm1 log log1p sqrt rsqrt tanh logistic sin cos tan asin acos
        atan erf erfc not relu relu6 hard_swish hard_sigmoid elu softplus""",
        Schema(_ONE, _ONE, fits=s.broadcasts),
    ),
    # Right only on the arguments that `decompose/domains.py` gives them.
    **_each(
        "finite_exp finite_log finite_sqrt finite_rsqrt small_sin small_cos",
        Schema(_ONE, _ONE, fits=s.broadcasts),
    ),
    **_each("abs real imag", Schema(_ONE, [_OTHER], fits=s.broadcasts)),
    **_each(
        """add sub mul div rem trunc_div floor_div floor_mod maximum minimum and or xor left_shift
        right_shift atan2""",
        Schema(_TWO, _ONE, fits=s.broadcasts),
    ),
    **_each("eq ne lt le gt ge", Schema(_TWO, [_BOOL], fits=s.broadcasts)),
    # Of int32s whose exact product is known to fit in a double.
    "small_mul": Schema(_TWO, _ONE, fits=s.broadcasts, typed=False),
    "pow": Schema([_DATA, _OTHER], _ONE, fits=s.broadcasts),
    "complex": Schema(_TWO, [_OTHER], fits=s.broadcasts),
    "conj": Schema(_ONE, [_OTHER], optional={"input_dtype": np.dtype}, fits=s.broadcasts),
    "is_finite": Schema(_ONE, [_BOOL], fits=s.broadcasts),
    "round": Schema(_ONE, _ONE, {"rounding_method": lax.RoundingMethod}, fits=s.broadcasts),
    "gelu": Schema(_ONE, _ONE, {"approximate": bool}, fits=s.broadcasts),
    "leaky_relu": Schema(_ONE, _ONE, {"slope": float}, fits=s.broadcasts),
    "clip": Schema(_ONE, _ONE, {"low": float, "high": float}, fits=s.broadcasts),
    "select": Schema([_BOOL, _DATA, _DATA], _ONE, fits=s.broadcasts),
    # Only of values that the new dtype can hold.
    "cast": Schema(_ONE, [_OTHER], fits=s.broadcasts, typed=False),
}

_REDUCTIONS = _each(
    "reduce_sum reduce_prod reduce_and reduce_or mean largest smallest",
    Schema(
        _ONE,
        _ONE,
        {"axes": _Ints},
        fits=s.infers(lambda x, axes: [n for axis, n in enumerate(x) if axis not in axes]),
    ),
)

# They move elements without looking at them, so any dtype that holds the values will do.
# Indices are in range by the time that they get here.
_MOVES = {
    "reshape": Schema(_ONE, _ONE, fits=s.keeps_size, typed=False),
    "transpose": Schema(
        _ONE,
        _ONE,
        {"permutation": _Ints},
        fits=s.infers(lambda x, permutation: [x[axis] for axis in permutation]),
    ),
    "broadcast": Schema(
        _ONE, _ONE, fits=lambda n: s.broadcasts_to(n.inputs[0].shape, n.output.shape)
    ),
    "concatenate": Schema(_ONE, _ONE, {"dimension": int}, fits=s.concatenation, variadic=True),
    "split": Schema(_ONE, None, {"sizes": _Sizes, "axis": int}, fits=s.split),
    "slice": Schema(
        _ONE,
        _ONE,
        {"start_indices": _Sizes, "limit_indices": _Sizes, "strides": _Ints},
        fits=s.infers(
            lambda x, start_indices, limit_indices, strides: [
                -((a - b) // step) for a, b, step in zip(start_indices, limit_indices, strides)
            ]
        ),
    ),
    "slice_at": Schema(
        [_DATA, _INDEX], _ONE, fits=lambda node: node.inputs[1].shape == (node.output.ndim,)
    ),
    "update_slice": Schema([_DATA, _INDEX, _DATA], _ONE, fits=s.keeps_shape),
    "pad_edges": Schema(
        _TWO,
        _ONE,
        {"padding": _Edges},
        fits=s.infers(lambda x, _, padding: [a + n + b for n, (a, b) in zip(x, padding)]),
    ),
    "rev": Schema(_ONE, _ONE, {"dimensions": _Ints}, fits=s.keeps_shape),
    "take": Schema(
        [_DATA, _INDEX],
        _ONE,
        {"axis": int},
        fits=s.infers(lambda x, indices, axis: (*x[:axis], *indices, *x[axis + 1 :])),
    ),
    "set_rows": Schema([_DATA, _INDEX, _DATA], _ONE, fits=s.writes_rows),
}

_CONVOLUTION = {"strides": _Ints, "dilations": _Ints}
# Images are channels-last, and weights are [*window, in, out]; [*window, out, in] if transposed.
_LAYERS = {
    "matmul": Schema(_TWO, _ONE, {"transpose_a": bool, "transpose_b": bool}, fits=s.matmul),
    "conv2d": Schema(_TWO, _ONE, {**_CONVOLUTION, "padding": _Padding | _Edges}, fits=s.windowed),
    **_each(
        "conv3d depthwise_conv2d",
        Schema(_TWO, _ONE, {**_CONVOLUTION, "padding": _Padding}, fits=s.windowed),
    ),
    # Of any rank and with any groups. `spacing` dilates the input.
    "convolution": Schema(
        _TWO,
        _ONE,
        {**_CONVOLUTION, "spacing": _Ints, "padding": _Edges},
        fits=s.windowed,
        typed=False,
    ),
    "conv2d_transpose": Schema(
        _TWO, _ONE, {"strides": _Ints, "padding": _Padding}, fits=s.windowed
    ),
    **_each(
        "max_pool avg_pool",
        Schema(
            _ONE, _ONE, {"sizes": _Ints, "strides": _Ints, "padding": _Padding}, fits=s.windowed
        ),
    ),
    "bias_add": Schema(_TWO, _ONE, fits=s.per_channel),
    # The data, then scale, offset and mean.
    "batch_norm": Schema(_TWO * 2, _ONE, fits=s.per_channel),
    "softmax": Schema(_ONE, _ONE, fits=s.keeps_shape),
    # Where JAX gives a row of NaN, it gives a row with some NaN.
    "loose_softmax": Schema(_ONE, _ONE, fits=s.keeps_shape),
}

# decompose/layers.py defines them. Norms run along the last axis.
_COMPOSITES = {
    # The data, then scale and bias.
    "layer_norm": Schema(
        _ONE * 3, _ONE, {"epsilon": float, "fast_variance": bool}, fits=s.per_channel
    ),
    "rms_norm": Schema(_TWO, _ONE, {"epsilon": float}, fits=s.per_channel),
    # Queries, keys and values as [batch, heads, positions, features]; neighbouring query heads may
    # share a key head. Then a bias and a mask, which broadcast to [batch, heads, queries, keys].
    "attention": Schema(
        [*_ONE * 4, _BOOL], _ONE, {"scale": float, "masked_value": float}, fits=s.attention
    ),
    # Queries as [heads, groups, queries, features], and the caches of keys and values as they are
    # stored. Then a bias and a mask, which broadcast to [heads, groups, queries, keys], and the
    # start and the end of the keys that have any weight. `cap` is 0, or the factor after a tanh.
    "cached_attention": Schema(
        [_DATA, _OTHER, _OTHER, _DATA, _BOOL, _INDEX],
        _ONE,
        {"scale": float, "cap": float, "k_view": CacheView, "v_view": CacheView},
        fits=s.cached_attention,
    ),
    "log_softmax": Schema(_ONE, _ONE, fits=s.keeps_shape),
    # The data, then a matrix of [old size, new size] that multiplies one of its axes.
    "resample": Schema(
        _TWO,
        _ONE,
        {"axis": int},
        fits=s.infers(lambda x, matrix, axis: (*x[:axis], matrix[1], *x[axis + 1 :])),
    ),
}

# A sequence as [steps, batch, features], then the matrices for it and for `h`, with the gates side
# by side. The results are each step's `h`, and the last state. They may lose a NaN.
RECURRENT = {
    # Then the bias, `h` and `c`. The gates are input, output, forget and candidate.
    "lstm": Schema(_ONE * 6, _ONE * 3, {"reverse": bool}, fits=s.recurrent),
    # Then the bias, the candidate's bias under the reset gate, and `h`. The gates are update, reset
    # and candidate.
    "gru": Schema(_ONE * 6, _TWO, {"reverse": bool}, fits=s.recurrent),
}

_OTHER_KERNELS = {
    "range": Schema([], [_INDEX], fits=lambda node: node.output.ndim == 1, typed=False),
    "dim_as_value": Schema(
        [], [_OTHER], {"dim": AnyDim}, fits=s.infers(lambda dim: ()), typed=False
    ),
    "bitcast_convert_type": Schema(_ONE, [_OTHER], {"new_dtype": np.dtype}, typed=False),
    "take_rows": Schema([_DATA, _INDEX], _ONE, fits=s.infers(lambda x, rows: (*rows, *x[1:]))),
    "add_rows": Schema([_DATA, _INDEX, _DATA], _ONE, fits=s.writes_rows),
    "extreme_rows": Schema([_DATA, _INDEX, _DATA], _ONE, {"largest": bool}, fits=s.writes_rows),
    **_each(
        "segment_sum segment_product",
        Schema(
            [_DATA, _INDEX], _ONE, fits=lambda n: s.same(n.inputs[0].shape[1:], n.output.shape[1:])
        ),
    ),
    "arg_extreme": Schema(
        _ONE,
        [_INDEX],
        {"axis": int, "largest": bool},
        fits=s.infers(lambda x, axis, largest: (*x[:axis], *x[axis + 1 :])),
    ),
    **_each(
        "cumsum cumprod", Schema(_ONE, _ONE, {"axis": int, "reverse": bool}, fits=s.keeps_shape)
    ),
    "top": Schema(_ONE, [_DATA, _INDEX], fits=s.keeps_all_but_last_axis),
    "fft_last": Schema(_ONE, _ONE, {"inverse": bool}, fits=s.keeps_shape),
    **_each(
        "rfft irfft", Schema(_ONE, [_OTHER], {"length": AnyDim}, fits=s.keeps_all_but_last_axis)
    ),
    "cholesky": Schema(_ONE, _ONE, fits=s.keeps_shape),
    "triangular_solve": Schema(
        _TWO,
        _ONE,
        dict.fromkeys(("left_side", "lower", "transpose_a", "conjugate_a", "unit_diagonal"), bool),
        fits=s.infers(lambda a, b, **_: b),
    ),
    "rng_uniform": Schema(_TWO, _ONE, {"shape": _Sizes}, fits=s.infers(lambda *_, shape: shape)),
}

_CONTROL = {
    # The first region runs if the predicate holds.
    "if": Schema([_BOOL], None, regions=2, fits=s.branch, typed=False),
    "while": Schema(None, None, regions=2, fits=s.while_loop, typed=False),
    "scan": Schema(
        None,
        None,
        {"length": AnyDim, "reverse": bool, "num_carry": int},
        regions=1,
        fits=s.scan,
        typed=False,
    ),
    CALL_TF: Schema(None, None, {"callee": object}, typed=False),
    # Fails if the predicate holds, with the message that the index stands for.
    "check": Schema([_BOOL, _INDEX], [], {"messages": Sequence[tuple[int, str]]}, typed=False),
    "debug_print": Schema(
        None,
        [],
        {
            "fmt": str,
            **dict.fromkeys(("has_placeholders", "ordered", "partitioned"), bool),
            **dict.fromkeys(
                ("in_tree", "static_args", "np_printoptions", "logging_record"), object
            ),
        },
        typed=False,
    ),
}

_PRECISION = {"precision": object, "preferred_element_type": object}
# Only where the runtime holds XLA.
_XLA_ONLY = {
    "compiled": Schema([], None, regions=1, typed=False),
    "call_module": Schema(None, None, {"exported": Exported}, typed=False),
    # An identity across which nothing is fused.
    "fence": Schema(_ONE, _ONE, fits=s.keeps_shape, typed=False),
    "sharding_constraint": Schema(_ONE, _ONE, {"sharding": object}, fits=s.keeps_shape),
    "dot_general": Schema([_DATA, _OTHER], [_OTHER], {"dimension_numbers": tuple, **_PRECISION}),
    "conv_general_dilated": Schema(
        [_DATA, _OTHER],
        [_OTHER],
        {
            **dict.fromkeys(("window_strides", "lhs_dilation", "rhs_dilation"), _Ints),
            **dict.fromkeys(("feature_group_count", "batch_group_count"), AnyDim),
            "padding": _Edges,
            "dimension_numbers": lax.ConvDimensionNumbers,
            **_PRECISION,
        },
    ),
}

_WINDOW = {
    "window_dimensions": _Sizes,
    "padding": _Edges,
    **dict.fromkeys(("window_strides", "base_dilation", "window_dilation"), _Ints),
}
# Made by one pass, and gone after a later one.
_INTERMEDIATE = {
    **_each("average_window average_inside_window", Schema(_ONE, _ONE, _WINDOW)),
    "write_row": Schema([_DATA, _INDEX, _DATA], _ONE, fits=s.keeps_shape),
    **_each("upper_half lower_half", Schema(_ONE, [_OTHER], fits=s.broadcasts)),
    "join_halves": Schema(_TWO, [_OTHER], fits=s.broadcasts),
    "refused": Schema(None, None, {"obstacle": Obstacle}),
}

KERNELS: Mapping[str, Schema] = {
    **(_ELEMENTWISE | _REDUCTIONS | _MOVES | _LAYERS | _COMPOSITES | RECURRENT),
    **(_OTHER_KERNELS | _CONTROL | _XLA_ONLY),
}
SCHEMAS: Mapping[str, Schema] = {**KERNELS, **_INTERMEDIATE}
# The ops that a runtime may have for some dtypes only.
TYPED = frozenset(name for name, schema in KERNELS.items() if schema.typed)

# The families hold JAX's primitives of the same kind too.
COMPARISONS = frozenset(
    name for name, each in _ELEMENTWISE.items() if each.operands == _TWO and each.results == [_BOOL]
)
ELEMENTWISE = frozenset(_ELEMENTWISE) | _names("""
    acosh asinh atanh bessel_i0e bessel_i1e cbrt clamp clz convert_element_type cosh digamma
    erf_inv exp2 igamma igamma_grad_a igammac integer_pow lgamma max min nextafter polygamma
    population_count reduce_precision regularized_incomplete_beta select_n shift_left
    shift_right_arithmetic shift_right_logical sign sinh zeta acospi asinpi atan2pi atanpi cospi
    exp2m1 fma fmuladd log2 log2p1 one_minus_square sinpi tanpi random_gamma_grad""")
REDUCTIONS = frozenset(_REDUCTIONS) | _names("reduce_max reduce_min reduce_xor")
MOVES = frozenset(_MOVES) | {"select"}
# Matmuls and convolutions: the ops whose second operand may be a layer's weights.
LINEAR_OPS = _names("matmul conv2d conv3d depthwise_conv2d conv2d_transpose")
LOOPS = _names("while scan")

# They compare elements, so an unsigned type cannot simply be read as signed.
ORDERED = _names("lt le gt ge maximum minimum largest smallest arg_extreme extreme_rows top")

# On integers they give the same bits whether those are read as signed or as unsigned.
WRAPPING = _names("""
    add sub mul neg square and or xor not eq ne reduce_sum reduce_prod reduce_and reduce_or
    cumsum cumprod matmul add_rows segment_sum segment_product""")


def declared(op: str) -> str:
    """Return the op's name, or raise, so that a typo cannot pass for an op that a target lacks."""
    if op not in KERNELS:
        raise KeyError(f"'{op}' is not in the op set")
    return op


def computation_dtype(node: Node) -> np.dtype:
    """The dtype of the data that a node works on, as opposed to its indices or predicate."""
    data = node.inputs[1:] if node.op in ("select", "select_n") else node.inputs
    return (data or node.outputs)[0].dtype


def _is_data(roles: Sequence[Role] | None, position: int) -> bool:
    return not roles or roles[min(position, len(roles) - 1)] not in (_INDEX, _BOOL)


def is_data_operand(node: Node, position: int) -> bool:
    roles = KERNELS[node.op].operands if node.op in KERNELS else None
    return _is_data(roles, position) and node.inputs[position].dtype == computation_dtype(node)


def is_data_result(node: Node, position: int) -> bool:
    roles = KERNELS[node.op].results if node.op in KERNELS else None
    return _is_data(roles, position) and node.outputs[position].dtype == computation_dtype(node)


def identity_of(reduction: str, dtype: np.dtype) -> np.ndarray:
    """The result of a reduction of no elements; for a mean, that of its sum."""
    if reduction in ("reduce_max", "largest", "reduce_min", "smallest"):
        return dtypes.extreme(dtype, highest=reduction in ("reduce_min", "smallest"))
    if reduction == "reduce_and":
        return np.asarray(~np.zeros((), dtype))
    return np.array(reduction == "reduce_prod", dtype)
