"""The quantised kernels of LiteRT and XNNPACK."""

import ml_dtypes
import numpy as np

from jax2tf.backends.tflite.opcodes import group
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import FINE, FULL, HALF, WEIGHTS_ONLY

_INT8_AND_INT16 = group(
    """bias_add relu relu6 logistic tanh softmax add sub mul matmul mean max_pool avg_pool
    reshape transpose slice split concatenate pad_edges"""
)

POLICY = Policy(
    fallbacks={
        HALF: (),
        "dynamic": (WEIGHTS_ONLY, HALF),
        "int4": ("dynamic", WEIGHTS_ONLY, HALF),
        "int8": ("dynamic", WEIGHTS_ONLY, HALF),
        "int16": (WEIGHTS_ONLY, HALF),
    },
    slowdown={"dynamic": 0.5, "int16": 2, FINE: 4, WEIGHTS_ONLY: 3, HALF: 3, FULL: 3},
    dynamic=("dynamic", "int4"),
    # XNNPACK has no kernel for smaller blocks. It holds their scales in bfloat16, and the file
    # in float16.
    block_size=32,
    block_scale_dtypes=(np.dtype(ml_dtypes.bfloat16), np.dtype(np.float16)),
    integer_weight_bits=(4, 8),
    integer_ops={
        np.dtype(np.int8): _INT8_AND_INT16 | {"hard_swish", "gelu"},
        np.dtype(np.int16): _INT8_AND_INT16,
    },
    integer_only_ops=_INT8_AND_INT16
    | group(
        """conv2d depthwise_conv2d conv2d_transpose hard_swish square neg abs maximum minimum
        reduce_sum largest smallest arg_extreme eq ne lt le gt ge select broadcast slice_at
        update_slice take rev"""
    ),
    # Attention loses more in integers than it gains.
    float_if_possible=("softmax", "matmul"),
    fused_ops=("bias_add", "relu", "relu6"),
)
