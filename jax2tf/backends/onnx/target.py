"""What ONNX Runtime runs with JAX's answer, at each opset. `rules/layers.py` adds the layers."""

import functools
from dataclasses import dataclass

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dtypes import BOOLS, FLOATS, HALVES, INTEGERS, SIGNED
from jax2tf.ir.graph import Node
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels

_ALL = BOOLS | INTEGERS | HALVES | FLOATS
_FLOAT32, _NUMBERS = {dtypes.FLOAT32}, SIGNED | FLOATS
_WORDS = SIGNED | {dtypes.UINT32, np.dtype("uint64")}

# By the opset from which they hold. ONNX Runtime has kernels for fewer dtypes than ONNX allows.
_ROWS = {
    13: (
        ("reshape cast small_mul range dim_as_value if while check", _ALL),
        ("transpose concatenate split slice slice_at rev take set_rows", _ALL),
        ("broadcast", _ALL - HALVES),
        ("select eq ne pad_edges", _NUMBERS | BOOLS),
        ("and or xor not reduce_and reduce_or", BOOLS),
        ("add sub mul neg abs square lt le gt ge maximum minimum", _NUMBERS),
        ("largest smallest arg_extreme top cumsum reduce_sum", _NUMBERS),
        ("floor_div floor_mod trunc_div", SIGNED),
        ("left_shift right_shift", _WORDS),
        ("div rem pow floor ceil round exp log sqrt rsqrt tanh sin cos reduce_prod mean", FLOATS),
        ("tan asin acos atan erf logistic", _FLOAT32),
    ),
    14: (("add sub mul trunc_div", _WORDS),),
    16: (("add_rows segment_product", _NUMBERS),),
    18: (("and or xor not", INTEGERS), ("extreme_rows", _NUMBERS)),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxTarget(Target):
    opset: int


def _is_never_empty(node: Node, target: Target) -> bool:
    return not any(dims.may_be_empty(x.shape) for x in node.inputs + node.outputs)


@functools.cache
def target_for(opset: int) -> OnnxTarget:
    return OnnxTarget(
        name=f"ONNX (opset {opset})",
        opset=opset,
        kernels=kernels(*(row for since, rows in _ROWS.items() if since <= opset for row in rows)),
        # Up to opset 13, a size of 0 in Reshape stands for the operand's own.
        limits={"reshape": _is_never_empty} if opset < 14 else {},
        features=frozenset({Feature.EXTREMES_KEEP_NAN}),
        dtypes=_ALL,
        carriers={x: wide for x, wide in CARRIED_IN_32_BITS.items() if x not in _ALL},
        max_rank=8,
        larger_format="SavedModel",
    )
