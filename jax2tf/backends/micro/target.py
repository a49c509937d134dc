"""What TFLite Micro's reference kernels run with JAX's answer, given `rules.py`'s detours."""

import dataclasses
from collections.abc import Sequence

from jax2tf import dtypes
from jax2tf.backends.tflite import passes
from jax2tf.backends.tflite.policy import POLICY as LITERT_POLICY
from jax2tf.interop.user_code import translate_tensorflow
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import match
from jax2tf.ir.ranges import moderate, range_of
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels
from jax2tf.passes.fuse_layers import fuse_relu6
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import WEIGHTS_ONLY

_FLOATS, _NUMBERS = {dtypes.FLOAT32}, {dtypes.FLOAT32, dtypes.INT32}
_ALL = frozenset({*_NUMBERS, dtypes.BOOL})
_MAX_RANK = 4

FOR_MICRO = Rewrites()
FOR_MICRO.on("min")(fuse_relu6)
FOR_MICRO.on("bias_add", "mul")(passes.remove_neutral_vector)


@FOR_MICRO.on("mul")
def fuse_moderate_hard_swish(b: Builder, node: Node) -> Value | Sequence[Value] | None:
    """x * (relu6(x + 3) / 6) -> hard_swish(x), where the kernel's `6 * x` cannot overflow."""
    is_moderate = range_of(node.output).high <= moderate(node.output.dtype)
    return passes.fuse_hard_swish(b, node) if is_moderate else None


@FOR_MICRO.on("max")
def fuse_any_relu(b: Builder, node: Node) -> Value | None:
    """max(x, 0) -> relu(x), even where `x` may hold NaN, which Micro's kernel keeps."""
    found = match(("max", "x", 0.0), node.output) if node.output.dtype == dtypes.FLOAT32 else None
    return b.op("relu", found["x"]) if found and found["x"].shape == node.output.shape else None


def _has_few_axes(node: Node, target: Target) -> bool:
    return node.output.ndim <= _MAX_RANK


TARGET = Target(
    name="TFLite Micro",
    kernels=kernels(
        ("reshape cast small_mul range if while check", _ALL),
        ("broadcast concatenate slice slice_at rev eq ne", _ALL),
        ("transpose take select split pad_edges update_slice", _NUMBERS),
        ("lt le gt ge add sub mul maximum minimum", _NUMBERS),
        ("and or xor not reduce_and reduce_or", dtypes.BOOLS),
        ("trunc_div", {dtypes.INT32}),
        ("neg abs square div floor_mod floor ceil round tanh logistic", _FLOATS),
        ("exp log sqrt rsqrt sin cos", _FLOATS),
        ("reduce_sum mean largest smallest arg_extreme cumsum", _FLOATS),
        ("matmul bias_add relu relu6 hard_swish softmax", _FLOATS),
        ("max_pool avg_pool conv2d conv2d_transpose depthwise_conv2d", _FLOATS),
    ),
    limits={"update_slice": _has_few_axes},
    # The reference convolution takes groups, but the kernels that vendors put in its place may not.
    features=frozenset({Feature.ANY_STRIDES}),
    dtypes=_ALL,
    carriers=CARRIED_IN_32_BITS,
    max_rank=_MAX_RANK,
    saturates=True,
    scarce_memory=True,
    rewrites=FOR_MICRO,
    # Splitting a merged result copies it, and no kernel gains from a larger matrix.
    merging_pays=lambda weights, in_region: False,
    translate=translate_tensorflow,
    larger_format="SavedModel",
)

# Micro has no layer that reads narrow weights and float inputs, and no float16 at all.
POLICY: Policy = dataclasses.replace(
    LITERT_POLICY,
    fallbacks={"int8": ("int16", WEIGHTS_ONLY), "int16": (WEIGHTS_ONLY,)},
    expands_weights=False,
    dynamic=(),
)
