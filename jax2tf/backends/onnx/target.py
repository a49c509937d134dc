"""What ONNX Runtime runs with JAX's answer, at each opset. `layer_kernels.py` adds the layers."""

import functools
from dataclasses import dataclass

import numpy as np

from jax2tf import dims, dtypes
from jax2tf.dtypes import BOOLS, FLOATS, HALVES, INTEGERS, SIGNED
from jax2tf.interop.user_code import translate_tensorflow
from jax2tf.ir.graph import Node
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels

_ALL = BOOLS | INTEGERS | HALVES | FLOATS
_NUMBERS = SIGNED | FLOATS
_WORDS = SIGNED | {dtypes.UINT32, np.dtype("uint64")}

# By the opset from which they hold. ONNX Runtime has kernels for fewer dtypes than ONNX allows.
KERNELS_SINCE = {
    13: (
        ("reshape cast small_mul range dim_as_value if while scan check", _ALL),
        ("transpose concatenate split slice slice_at update_slice rev take set_rows", _ALL),
        ("broadcast", _ALL - HALVES),
        ("select eq ne pad_edges", _NUMBERS | BOOLS),
        ("and or xor not reduce_and reduce_or", BOOLS),
        ("add sub mul eq ne lt le gt ge maximum minimum", _WORDS | FLOATS),
        ("neg abs square largest smallest arg_extreme top cumsum reduce_sum", _NUMBERS),
        ("floor_div floor_mod", SIGNED),
        ("trunc_div left_shift right_shift", _WORDS),
        ("div rem pow floor ceil round exp log sqrt rsqrt tanh logistic sin cos", FLOATS),
        ("reduce_prod mean", FLOATS),
        ("tan asin acos atan erf", {dtypes.FLOAT32}),
    ),
    # Nothing new but Reshape to empty shapes.
    14: (),
    16: (("add_rows segment_product", _NUMBERS), ("segment_sum", {dtypes.INT32})),
    18: (("and or xor not", INTEGERS), ("extreme_rows", _NUMBERS)),
    26: (("bitcast_convert_type", _ALL - BOOLS),),
}


@dataclass(frozen=True, eq=False, repr=False, kw_only=True)
class OnnxTarget(Target):
    opset: int


def _can_infer_empty_axis(reshape: Node, target: Target) -> bool:
    """Up to opset 13, a size of 0 stands for the operand's own, so one has to be inferred."""
    return sum(not dims.at_least(size, 1) for size in reshape.output.shape) <= 1


def _fits_scan(node: Node, target: Target) -> bool:
    """False where there may be no step to tell the results' shapes, or a check ends it early."""
    shapes = [(node.params["length"],), *(x.shape for x in node.inputs + node.outputs)]
    return not node.effect and not any(map(dims.may_be_empty, shapes))


def _keeps_width(node: Node, target: Target) -> bool:
    return node.inputs[0].dtype.itemsize == node.output.dtype.itemsize


@functools.cache
def target_for(opset: int) -> OnnxTarget:
    rows = (row for since, rows in KERNELS_SINCE.items() if since <= opset for row in rows)
    limits = {"scan": _fits_scan, "bitcast_convert_type": _keeps_width}
    return OnnxTarget(
        name="ONNX",
        opset=opset,
        kernels=kernels(*rows),
        limits=limits | {"reshape": _can_infer_empty_axis} if opset < 14 else limits,
        features=frozenset({Feature.EXTREMES_KEEP_NAN}),
        dtypes=_ALL,
        carriers={x: wide for x, wide in CARRIED_IN_32_BITS.items() if x not in _ALL},
        max_rank=8,
        translate=translate_tensorflow,
        larger_format="SavedModel",
    )
