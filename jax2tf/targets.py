"""What each runtime can run. A target is data; the passes read it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Literal

import numpy as np

from jax2tf import dtypes
from jax2tf.dtypes import BOOLS, COMPLEX, FLOATS, HALVES, INTEGERS, SIGNED, STANDARD

OpTable = Mapping[str, frozenset[np.dtype]]


@dataclass(frozen=True)
class Target:
    name: str
    # TensorFlow ops that give JAX's answer there, with the dtypes for which they do. An entry
    # with a colon, such as "Conv2D:grouped", is a way of using an op.
    ops: OpTable = field(compare=False, repr=False)
    # The dtypes that tensors can have, and for others the dtype that carries their values.
    dtypes: frozenset[np.dtype] = field(compare=False, repr=False)
    carriers: Mapping[np.dtype, np.dtype] = field(compare=False, repr=False)
    max_rank: int
    # Whether XLA may compile the graph, which changes how some ops treat NaN.
    compiled: bool = False
    # Whether integers may be held in floats, as on WebGL, and so be exact only up to 2^24.
    integers_in_floats: bool = False
    # The most bytes of weights that a model can hold, if there is a limit.
    max_weight_bytes: int | None = None
    # Whether faster kernels may be used that differ from JAX on NaN or infinity.
    assume_finite: bool = False
    # The kernels to suit, where several spellings are right and only their speed differs.
    tuned_for: Literal["onednn", "wasm"] | None = field(default=None, compare=False)

    def supports(self, op: str, dtype: np.dtype) -> bool:
        return dtype in self.ops.get(op, ())

    def physical(self, dtype: np.dtype) -> np.dtype:
        return self.carriers.get(dtype, dtype)

    def without(self, *ops: str) -> "Target":
        return replace(self, ops={op: kinds for op, kinds in self.ops.items() if op not in ops})


def _table(*rows: tuple[str, frozenset[np.dtype]]) -> OpTable:
    table: dict[str, frozenset[np.dtype]] = {}
    for names, kinds in rows:
        for name in names.split():
            table[name] = table.get(name, frozenset()) | kinds
    return table


_FLOAT32 = frozenset({dtypes.FLOAT32})
_INT32 = frozenset({dtypes.INT32})
_MOVES = "Transpose BroadcastTo ConcatV2 SplitV Slice StridedSlice ReverseV2 GatherV2 SelectV2"
_COMPARISONS = "Equal NotEqual Less LessEqual Greater GreaterEqual"
_LOGIC = "LogicalAnd LogicalOr LogicalNot All Any"

_TENSORFLOW_ROWS = (
    (f"{_MOVES} PadV2 StridedSlice:steps TensorScatterUpdate Equal NotEqual Bitcast", STANDARD),
    (_LOGIC, BOOLS),
    (f"{_COMPARISONS} Maximum Minimum Max Min", INTEGERS | FLOATS),
    ("AddV2 Sub Mul", INTEGERS | FLOATS | COMPLEX),
    ("RealDiv", COMPLEX),
    ("Neg Sum Prod Cumsum Cumprod MatMul TensorScatterAdd", SIGNED | FLOATS | COMPLEX),
    ("UnsortedSegmentProd Square", SIGNED | FLOATS | COMPLEX),
    ("Abs TopKV2 ArgMax ArgMin TensorScatterMin TensorScatterMax", SIGNED | FLOATS),
    ("FloorDiv FloorMod", SIGNED),
    ("TruncateDiv BitwiseAnd BitwiseOr BitwiseXor Invert LeftShift RightShift", INTEGERS),
    ("RealDiv TruncateMod Pow Floor Ceil Round IsFinite Exp Expm1 Log Log1p Sqrt Rsqrt", FLOATS),
    ("Tanh Sigmoid Sin Cos Tan Asin Acos Atan Atan2 Erf Erfc Complex", FLOATS),
    ("Mean Relu Relu6 Softmax BiasAdd MaxPool AvgPool RFFT Cholesky MatrixTriangularSolve", FLOATS),
    ("Conv2D Conv2D:grouped Conv2D:explicit Conv2DBackpropInput DepthwiseConv2dNative", FLOATS),
    ("Conv3D Gelu", FLOATS),
    ("FusedBatchNormV3", _FLOAT32),
    # Spellings that oneDNN cannot get wrong, wherever the graph comes to run; each rule says how.
    ("Maximum:mirrored Softmax:renormalised Gelu:unfused", FLOATS),
    ("ScatterNd", _INT32),
    ("Real Imag Conj ComplexAbs FFT IFFT IRFFT Cholesky MatrixTriangularSolve", COMPLEX),
    ("Assert PrintV2 RandomUniform", STANDARD),
)

TENSORFLOW = Target(
    name="plain TensorFlow",
    ops=_table(*_TENSORFLOW_ROWS, ("Maximum:nan Max:nan", FLOATS)),
    dtypes=STANDARD | dtypes.FLOAT8,
    carriers=dict.fromkeys(dtypes.TINY_INTEGERS, np.dtype("int8")),
    max_rank=5,
)

# On the CPU, the XLA inside TensorFlow drops NaN in minimum and maximum.
COMPILED = replace(
    TENSORFLOW,
    name="plain TensorFlow under jit_compile",
    ops=_table(*_TENSORFLOW_ROWS, ("MatMul Conv2D DepthwiseConv2dNative Conv3D", HALVES)),
    compiled=True,
).without("FusedBatchNormV3")

XLA = replace(
    COMPILED,
    name="TensorFlow with XLA",
    ops={
        **COMPILED.ops,
        **_table(
            ("XlaCallModule XlaSharding XlaDynamicUpdateSlice XlaOptimizationBarrier", STANDARD),
            ("XlaDotV2 XlaConvV2", HALVES | FLOATS),
        ),
    },
)

_SMALL_RUNTIME_CARRIERS = {
    **dict.fromkeys(
        (INTEGERS | dtypes.TINY_INTEGERS) - SIGNED - {np.dtype("uint64")}, dtypes.INT32
    ),
    **dict.fromkeys(HALVES, dtypes.FLOAT32),
}
_NUMBERS = _FLOAT32 | _INT32
_SMALL_RUNTIME_ROWS = (
    (f"{_MOVES} {_COMPARISONS} AddV2 Sub Maximum Minimum Max Min Sum Cumsum", _NUMBERS),
    ("ArgMax ArgMin TopKV2 ScatterNd", _NUMBERS),
    (f"{_LOGIC} Transpose BroadcastTo ConcatV2 Slice GatherV2", BOOLS),
    ("FloorDiv", _INT32),
    # Padding with zeros in the form that is fused into a convolution. oneDNN does that at the cost
    # of batch and channel padding, or of SAME, so TensorFlow's tables lack it.
    ("Pad", _NUMBERS),
    ("Mul Neg Abs Square RealDiv FloorMod Floor Ceil Round Tanh Sigmoid PadV2", _FLOAT32),
    ("Prod Mean MatMul BiasAdd Relu Relu6 Softmax MaxPool AvgPool Gelu", _FLOAT32),
    ("Conv2D Conv2D:explicit Conv2DBackpropInput DepthwiseConv2dNative Conv3D", _FLOAT32),
    ("DepthwiseConv2dNative:dilated", _FLOAT32),
)

TFJS = Target(
    name="TF.js",
    ops=_table(
        *_SMALL_RUNTIME_ROWS,
        ("TensorScatterUpdate TensorScatterUpdate:overwriting", _NUMBERS),
        # On wasm, only float arithmetic broadcasts quickly; all else takes 200 times as long.
        ("BroadcastTo:by_adding", _FLOAT32 | BOOLS),
        ("GatherNd", _FLOAT32),
        # Spellings for arrays that turn out to be empty; each rule says why.
        ("Sum:padded BroadcastTo:emptying", _NUMBERS | BOOLS),
        # On wasm, a slice with steps turns integers into floats.
        ("StridedSlice:steps", _FLOAT32),
        # On wasm, the padding value passes through float32.
        ("PadV2:small", _INT32),
        # On wasm, Sin and Cos lose their digits near zero and far from it. Tan does not.
        ("Exp Log Sqrt Rsqrt Expm1 Tan Asin Acos Atan Atan2 Cumprod Pow:javascript", _FLOAT32),
    ),
    dtypes=_NUMBERS | BOOLS,
    carriers=_SMALL_RUNTIME_CARRIERS,
    max_rank=4,
    integers_in_floats=True,
    tuned_for="wasm",
)

TFLITE = replace(
    TFJS,
    name="TFLite",
    integers_in_floats=False,
    tuned_for=None,
    max_weight_bytes=2**31,
    ops=_table(
        *_SMALL_RUNTIME_ROWS,
        ("StridedSlice:steps Bitcast PadV2", _NUMBERS),
        ("Mul Neg TruncateDiv BitwiseXor RightShift", _INT32),
        ("Exp:finite Log:finite Pow Sin Cos Conv2D:grouped", _FLOAT32),
        # Spellings that survive the converter's own rewrites; each rule says how.
        ("Sqrt:fenced MatMul:by_column", _FLOAT32),
        ("Mul:by_subtracting", _NUMBERS),
        ("NotEqual:negating", BOOLS),
        ("Transpose:fenced While:overwriting", _NUMBERS | BOOLS),
    ),
)

# Every op that a TF.js export may hold: the table's, those that need no entry, and the fused ones.
TFJS_OPS = frozenset(op.split(":")[0] for op in TFJS.ops) | frozenset(
    """Cast Const Erf Fill FloorMod Identity If Pack Placeholder Range Reshape Shape Split
    StatelessIf StatelessWhile While BatchMatMulV2 Add Squeeze ExpandDims BatchToSpaceND
    SpaceToBatchND _FusedConv2D _FusedMatMul FusedDepthwiseConv2dNative""".split()  # noqa: SIM905
)
