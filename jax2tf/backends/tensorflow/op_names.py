"""The TensorFlow ops that do the work of each of ours."""

CALLS = {"PartitionedCall", "StatefulPartitionedCall"}
# Those that compute nothing, and which reports leave out.
NOT_COUNTED = CALLS | {"Const", "Identity", "IdentityN", "NoOp", "Placeholder", "ReadVariableOp"}
NOT_COUNTED |= {"StopGradient", "VarHandleOp"}
# Those that are one TensorFlow op, with no attribute to set.
UNARY = dict(
    entry.split(":")
    for entry in """
    neg:Neg abs:Abs square:Square floor:Floor ceil:Ceil exp:Exp expm1:Expm1 log:Log log1p:Log1p
    sqrt:Sqrt rsqrt:Rsqrt tanh:Tanh logistic:Sigmoid sin:Sin cos:Cos tan:Tan asin:Asin acos:Acos
    atan:Atan erfc:Erfc is_finite:IsFinite not:Invert""".split()  # noqa: SIM905
)
BINARY = dict(
    entry.split(":")
    for entry in """
    add:AddV2 sub:Sub mul:Mul small_mul:Mul div:RealDiv rem:TruncateMod trunc_div:TruncateDiv
    floor_div:FloorDiv floor_mod:FloorMod maximum:Maximum minimum:Minimum eq:Equal ne:NotEqual
    lt:Less le:LessEqual gt:Greater ge:GreaterEqual and:BitwiseAnd or:BitwiseOr xor:BitwiseXor
    left_shift:LeftShift right_shift:RightShift pow:Pow""".split()  # noqa: SIM905
)
REDUCTIONS = {
    "reduce_sum": "Sum",
    "reduce_prod": "Prod",
    "reduce_and": "All",
    "reduce_or": "Any",
    "largest": "Max",
    "smallest": "Min",
    "mean": "Mean",
}
_OTHERS = """
    abs:ComplexAbs not:LogicalNot and:LogicalAnd or:LogicalOr atan2:Atan2 real:Real imag:Imag
    complex:Complex conj:Conj relu:Relu relu6:Relu6 round:Round erf:Erf gelu:Gelu select:SelectV2
    bitcast_convert_type:Bitcast transpose:Transpose broadcast:BroadcastTo concatenate:ConcatV2
    split:SplitV slice:Slice slice:StridedSlice pad_edges:PadV2 pad_edges:Pad rev:ReverseV2
    take:GatherV2 take_rows:GatherNd set_rows:TensorScatterUpdate add_rows:TensorScatterAdd
    extreme_rows:TensorScatterMin extreme_rows:TensorScatterMax segment_sum:ScatterNd
    segment_product:UnsortedSegmentProd arg_extreme:ArgMax arg_extreme:ArgMin cumsum:Cumsum
    cumprod:Cumprod top:TopKV2 fft_last:FFT fft_last:IFFT rfft:RFFT irfft:IRFFT matmul:MatMul
    bias_add:BiasAdd batch_norm:FusedBatchNormV3 softmax:Softmax conv2d:Conv2D conv3d:Conv3D
    depthwise_conv2d:DepthwiseConv2dNative conv2d_transpose:Conv2DBackpropInput max_pool:MaxPool
    avg_pool:AvgPool cholesky:Cholesky triangular_solve:MatrixTriangularSolve
    rng_uniform:RandomUniform dot_general:XlaDotV2 conv_general_dilated:XlaConvV2
    update_slice:XlaDynamicUpdateSlice sharding_constraint:XlaSharding call_module:XlaCallModule
    fence:XlaOptimizationBarrier loose_softmax:Softmax"""
_PAIRS = [*(UNARY | BINARY | REDUCTIONS).items(), *(entry.split(":") for entry in _OTHERS.split())]

# By our op, every TensorFlow op that may do its work.
OP_NAMES = {op: {name for other, name in _PAIRS if other == op} for op, _ in _PAIRS}
