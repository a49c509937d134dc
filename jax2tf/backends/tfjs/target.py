"""What TF.js runs with JAX's answer, on its cpu, wasm and WebGL backends alike."""

from jax2tf import dtypes
from jax2tf.backends.tensorflow.context import TensorFlowTarget
from jax2tf.backends.tensorflow.op_names import OP_NAMES
from jax2tf.backends.tensorflow.rules import COMMON
from jax2tf.backends.tensorflow.targets import STRUCTURE
from jax2tf.backends.tfjs import webgl
from jax2tf.backends.tfjs.passes import FOR_WASM, MAX_RANK
from jax2tf.backends.tfjs.rules import RULES
from jax2tf.ir.graph import Node
from jax2tf.ir.table import Table
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels

_FLOATS, _NUMBERS = {dtypes.FLOAT32}, {dtypes.FLOAT32, dtypes.INT32}
_ALL = frozenset({*_NUMBERS, dtypes.BOOL})


def _keeps_integers(node: Node, target: Target) -> bool:
    """False for a strided slice of integers, which wasm turns into floats."""
    is_float = target.physical(node.output.dtype) == dtypes.FLOAT32
    return is_float or set(node.params["strides"]) <= {1}


def _pads_exactly(node: Node, target: Target) -> bool:
    """Whether the padding value survives float32, through which wasm passes it."""
    value, is_float = node.inputs[1].const, target.physical(node.output.dtype) == dtypes.FLOAT32
    return is_float or (value is not None and abs(int(value)) <= 2**24)


TARGET = TensorFlowTarget(
    name="TF.js",
    kernels=kernels(
        (f"{STRUCTURE} check transpose broadcast concatenate slice slice_at take", _ALL),
        ("split rev select pad_edges set_rows segment_sum eq ne lt le gt ge add sub", _NUMBERS),
        ("maximum minimum largest smallest reduce_sum cumsum arg_extreme top", _NUMBERS),
        ("and or xor not reduce_and reduce_or", dtypes.BOOLS),
        ("floor_div", {dtypes.INT32}),
        ("mul neg abs square div floor_mod floor ceil round tanh logistic take_rows", _FLOATS),
        ("reduce_prod mean matmul bias_add relu relu6 softmax max_pool avg_pool gelu", _FLOATS),
        ("conv2d conv2d_transpose depthwise_conv2d conv3d", _FLOATS),
        # On wasm, Sin and Cos lose their digits near zero and far from it. Tan does not.
        ("exp log sqrt rsqrt expm1 tan asin acos atan atan2 cumprod pow", _FLOATS),
    ),
    limits={"slice": _keeps_integers, "pad_edges": _pads_exactly},
    features=frozenset({Feature.EXPLICIT_PADDING}),
    dtypes=_ALL,
    carriers=CARRIED_IN_32_BITS,
    max_rank=MAX_RANK,
    integers_in_floats=True,
    rewrites=FOR_WASM,
    slow_loops=True,
    # Outside a loop, splitting the result costs more than merging saves.
    merging_pays=lambda weights, in_region: in_region,
    larger_format="SavedModel",
    rules=Table(COMMON, RULES, webgl.RULES),
)

# Every TensorFlow op that an export may hold.
OPS = frozenset(
    {name for op in TARGET.kernels for name in OP_NAMES.get(op, ())}
    | set(
        """Cast Const Erf Fill Identity If Pack Placeholder Range Reshape Shape Split StatelessIf
        StatelessWhile While BatchMatMulV2 Add Squeeze ExpandDims BatchToSpaceND SpaceToBatchND
        _FusedConv2D _FusedMatMul FusedDepthwiseConv2dNative""".split()  # noqa: SIM905
    )
) - {"BitwiseAnd", "BitwiseOr", "BitwiseXor", "Invert", "ComplexAbs"}
