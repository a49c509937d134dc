"""What TensorFlow can run: plain, under `jit_compile`, and with XLA's own ops."""

import dataclasses

import numpy as np
from jax import lax

from jax2tf import dtypes
from jax2tf.backends.tensorflow import compat
from jax2tf.backends.tensorflow.context import TensorFlowTarget
from jax2tf.backends.tensorflow.passes.fusion import FOR_FUSION
from jax2tf.backends.tensorflow.passes.onednn import FOR_ONEDNN
from jax2tf.backends.tensorflow.rules import COMMON, association, onednn, xla
from jax2tf.backends.tensorflow.stablehlo import call_module
from jax2tf.dtypes import BOOLS, COMPLEX, FLOATS, HALVES, INTEGERS, SIGNED, STANDARD
from jax2tf.ir import ops
from jax2tf.ir.builder import Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.table import Table
from jax2tf.ir.target import Feature, Target, kernels

# From this many weights on, a matmul takes longer than TensorFlow needs to start an op.
_LARGE = 2**16
# What every runtime of TensorFlow graphs has.
STRUCTURE = f"reshape cast small_mul range dim_as_value if while {ops.CALL_TF}"

_ROWS = (
    (f"{STRUCTURE} transpose broadcast concatenate split slice slice_at rev take select", STANDARD),
    ("pad_edges set_rows eq ne rng_uniform check debug_print", STANDARD),
    ("bitcast_convert_type", STANDARD - BOOLS),
    ("and or xor not reduce_and reduce_or", BOOLS),
    ("lt le gt ge maximum minimum largest smallest", INTEGERS | FLOATS),
    ("add sub mul", INTEGERS | FLOATS | COMPLEX),
    ("neg abs square reduce_sum reduce_prod cumsum cumprod matmul", SIGNED | FLOATS | COMPLEX),
    ("add_rows segment_product", SIGNED | FLOATS | COMPLEX),
    ("top arg_extreme extreme_rows", SIGNED | FLOATS),
    ("floor_div floor_mod", SIGNED),
    ("trunc_div and or xor not left_shift right_shift", INTEGERS),
    ("div rem pow floor ceil round is_finite exp expm1 log log1p sqrt rsqrt", FLOATS),
    ("tanh logistic sin cos tan asin acos atan atan2 erf erfc complex", FLOATS),
    ("mean relu relu6 gelu softmax bias_add max_pool avg_pool rfft", FLOATS),
    ("conv2d conv2d_transpose depthwise_conv2d conv3d", FLOATS),
    # On failure the complex Cholesky kernel returns uninitialised memory instead of NaN.
    ("cholesky", FLOATS),
    ("segment_sum", {dtypes.INT32}),
    ("div real imag conj fft_last irfft", COMPLEX),
)
_COMPILED_ROWS = (*_ROWS, ("compiled", STANDARD), ("matmul conv2d depthwise_conv2d conv3d", HALVES))
_FEATURES = frozenset(
    {Feature.GROUPED_CONVOLUTION, Feature.EXPLICIT_PADDING, Feature.AVERAGES_KEEP_NAN}
)


def _fuses_safely(node: Node, target: Target) -> bool:
    """False after a grouped convolution, into which TensorFlow would fuse the op and then fail."""
    conv = node.inputs[0].made_by("conv2d")
    return not conv or conv.inputs[0].shape[-1] == conv.inputs[1].shape[-2]


def _needs_precision(node: Node, target: Target) -> bool:
    """Whether the node asks for more precision, or a wider sum, than ordinary ops can give."""
    lhs, rhs = (value.dtype for value in node.inputs)
    precision = node.params["precision"]
    if lhs != rhs or not (precision is None or isinstance(precision, tuple)):
        return False
    raised = precision is not None and set(precision) != {lax.Precision.DEFAULT}
    widens = lhs.itemsize == 2 and node.output.dtype == np.float32
    return widens or (raised and node.output.dtype == lhs)


def _merging_pays(weights: Value, in_region: bool) -> bool:
    """Whether matmuls that share an input are faster as one."""
    rows, columns = weights.shape
    # TensorFlow runs separate matmuls side by side, which suits the few rows of a loop's step.
    # And splitting a result that is wider than the input costs more than reading the input again.
    return bool(rows * columns < _LARGE or (not in_region and columns <= rows))


TENSORFLOW = TensorFlowTarget(
    name="plain TensorFlow",
    # XLA's solve multiplies by the inverses of blocks, which loses digits and spreads NaN.
    kernels=kernels(
        *_ROWS,
        ("batch_norm", {dtypes.FLOAT32}),
        ("loose_softmax", FLOATS),
        ("triangular_solve", FLOATS | COMPLEX),
    ),
    limits={"bias_add": _fuses_safely, "batch_norm": _fuses_safely},
    features=_FEATURES | {Feature.EXTREMES_KEEP_NAN},
    dtypes=STANDARD | dtypes.FLOAT8,
    carriers=dict.fromkeys(dtypes.TINY_INTEGERS, np.dtype("int8")),
    max_rank=5,
    merging_pays=_merging_pays,
    rules=Table(COMMON, association.RULES, onednn.RULES),
)

# On the CPU, the XLA inside TensorFlow drops NaN in minimum and maximum.
COMPILED = dataclasses.replace(
    TENSORFLOW,
    name="plain TensorFlow under jit_compile",
    kernels=kernels(*_COMPILED_ROWS),
    features=_FEATURES,
    compiled=True,
    merging_pays=lambda weights, in_region: True,
)

XLA: TensorFlowTarget = dataclasses.replace(
    COMPILED,
    name="TensorFlow with XLA",
    kernels=kernels(
        *_COMPILED_ROWS,
        ("call_module fence sharding_constraint update_slice", STANDARD),
        ("dot_general conv_general_dilated", HALVES | FLOATS),
    ),
    limits={
        **COMPILED.limits,
        **dict.fromkeys(("dot_general", "conv_general_dilated"), _needs_precision),
    },
    by_compiler=lambda b, node: call_module(b, node, XLA),
    rules=Table(COMPILED.rules, xla.RULES),
)


def plain_tensorflow() -> TensorFlowTarget:
    """The plain target, tuned for oneDNN if this process uses it. Only speed depends on that."""
    rewrites = Rewrites(FOR_FUSION, FOR_ONEDNN) if compat.uses_onednn() else FOR_FUSION
    return dataclasses.replace(TENSORFLOW, rewrites=rewrites, slow_loops=True)
