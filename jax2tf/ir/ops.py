"""Families of ops. Names that JAX does not have are kernels: one op of a runtime each."""

import numpy as np

from jax2tf.ir.graph import Node


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


COMPARISONS = _names("eq ne lt le gt ge")

# Their operands broadcast: each is a scalar, or has the result's rank.
ELEMENTWISE = COMPARISONS | _names("""
    abs acos acosh add and asin asinh atan atan2 atanh bessel_i0e bessel_i1e cast cbrt ceil clamp
    clz complex conj convert_element_type cos cosh digamma div erf erf_inv erfc exp exp2 expm1
    floor floor_div floor_mod gelu igamma igamma_grad_a igammac imag integer_pow is_finite
    left_shift lgamma log log1p logistic max maximum min minimum mul neg nextafter not or
    polygamma population_count pow real reduce_precision regularized_incomplete_beta relu relu6
    rem right_shift round rsqrt select select_n shift_left shift_right_arithmetic
    shift_right_logical sign sin sinh small_mul sqrt square sub tan tanh trunc_div xor zeta
    acospi asinpi atan2pi atanpi cospi exp2m1 fma fmuladd log2 log2p1 one_minus_square sinpi tanpi
    random_gamma_grad finite_exp finite_log""")

REDUCTIONS = _names("""
    reduce_sum reduce_prod reduce_max reduce_min reduce_and reduce_or reduce_xor
    mean largest smallest""")

# They move elements without looking at them, so any dtype that holds the values will do.
MOVES = _names("""
    reshape transpose broadcast concatenate split slice slice_at pad_edges rev take select
    set_rows update_slice""")

# They compare elements, so an unsigned type cannot simply be read as signed.
ORDERED = _names("lt le gt ge maximum minimum largest smallest arg_extreme extreme_rows top")

# On integers they give the same bits whether those are read as signed or as unsigned.
WRAPPING = _names("""
    add sub mul neg square and or xor not eq ne reduce_sum reduce_prod reduce_and reduce_or
    cumsum cumprod matmul add_rows segment_sum segment_product""")

LOOPS = _names("while scan")

_INDEX_OPERAND = {
    "select": 0,
    **dict.fromkeys(_names("take slice_at update_slice set_rows add_rows extreme_rows"), 1),
    **dict.fromkeys(_names("segment_sum segment_product"), 1),
}
_INDEX_RESULT = {"top": 1, "arg_extreme": 0, **dict.fromkeys(COMPARISONS, 0)}


def computation_dtype(node: Node) -> np.dtype:
    """The dtype of the data that a node works on, as opposed to its indices or predicate."""
    data = node.inputs[1:] if node.op in ("select", "select_n") else node.inputs
    return (data or node.outputs)[0].dtype


def is_data_operand(node: Node, position: int) -> bool:
    is_index = _INDEX_OPERAND.get(node.op) == position
    return not is_index and node.inputs[position].dtype == computation_dtype(node)


def is_data_result(node: Node, position: int) -> bool:
    is_index = _INDEX_RESULT.get(node.op) == position
    return not is_index and node.outputs[position].dtype == computation_dtype(node)
