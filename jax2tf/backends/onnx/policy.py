"""The quantised kernels of ONNX Runtime, and the recipes that an ONNX file cannot follow."""

import numpy as np

from jax2tf.errors import InputError
from jax2tf.quantise.policy import Policy
from jax2tf.quantise.recipe import FULL, HALF, WEIGHTS_ONLY, Recipe, precisions_in

# The first with the int4 dtype, and with a scale for each block.
INT4_OPSET = 21
_INTEGER_OPS = """bias_add relu relu6 logistic add mul mean max_pool avg_pool
    reshape transpose slice split concatenate"""

POLICY = Policy(
    fallbacks={
        HALF: (),
        "dynamic": (WEIGHTS_ONLY, HALF),
        "int4": ("dynamic", WEIGHTS_ONLY, HALF),
        "int8": ("dynamic", WEIGHTS_ONLY, HALF),
    },
    slowdown={"dynamic": 0.5, WEIGHTS_ONLY: 3, HALF: 3, FULL: 3},
    dynamic=("dynamic", "int4"),
    block_size=32,
    block_scale_dtypes=(np.dtype(np.float16),),
    integer_weight_bits=(4, 8),
    integer_ops={np.dtype(np.int8): frozenset(_INTEGER_OPS.split())},
    fused_ops=("bias_add", "relu", "relu6"),
)


def check_recipe(recipe: Recipe | None, opset: int) -> None:
    """Raise if a file of this opset cannot be quantised as the recipe says."""
    if recipe and recipe.integer_io:
        raise InputError(
            "an ONNX model keeps float inputs and outputs, and quantises them itself; drop "
            "integer_io, or export to TFLite for hardware without floats"
        )
    if recipe and "int4" in precisions_in(recipe) and opset < INT4_OPSET:
        raise InputError(
            f"ONNX has int4 from opset {INT4_OPSET}, and not in {opset}; set opset={INT4_OPSET} "
            'or later, or quantize="dynamic"'
        )
