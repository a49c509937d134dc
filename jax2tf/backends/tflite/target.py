"""What LiteRT runs with JAX's answer, on its own kernels and on XNNPACK's alike."""

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.passes import FOR_LITERT
from jax2tf.interop.user_code import translate_tensorflow
from jax2tf.ir.graph import Node
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels

_FLOATS, _INT32 = {dtypes.FLOAT32}, {dtypes.INT32}
_NUMBERS = {*_FLOATS, *dtypes.SIGNED}
_MOST_AXES_UPDATED, _MOST_AXES_SLICED = 8, 5
_ALL = frozenset({*_NUMBERS, dtypes.BOOL})


def _update_fits(node: Node, target: Target) -> bool:
    """Whether the update always fits. The kernel checks that even in a loop of no steps."""
    x, _, update = node.inputs
    return x.ndim <= _MOST_AXES_UPDATED and all(map(dims.at_least, x.shape, update.shape))


def _views_fit(node: Node, target: Target) -> bool:
    """Whether SLICE takes the caches, and TRANSPOSE their parts."""
    views = node.params["k_view"], node.params["v_view"]
    return all(len(x.sizes) <= _MOST_AXES_SLICED and len(x.order) <= target.max_rank for x in views)


TARGET = Target(
    name="TFLite",
    kernels=kernels(
        ("reshape cast small_mul range dim_as_value if while check", _ALL),
        ("transpose broadcast concatenate slice slice_at update_slice take select eq ne", _ALL),
        ("split rev pad_edges segment_sum lt le gt ge add sub mul neg", _NUMBERS),
        ("maximum minimum largest smallest reduce_sum cumsum top", _NUMBERS),
        ("arg_extreme bitcast_convert_type", _FLOATS | _INT32),
        ("and or xor not reduce_and reduce_or", dtypes.BOOLS),
        ("floor_div trunc_div xor right_shift", _INT32),
        ("abs square div floor_mod floor ceil round tanh logistic pow", _FLOATS),
        ("finite_exp finite_log finite_sqrt finite_rsqrt small_sin small_cos", _FLOATS),
        ("reduce_prod mean matmul bias_add relu relu6 hard_swish gelu softmax", _FLOATS),
        ("max_pool avg_pool conv2d conv2d_transpose depthwise_conv2d conv3d", _FLOATS),
        ("cached_attention", _FLOATS),
    ),
    limits={"update_slice": _update_fits, "cached_attention": _views_fit},
    features=frozenset({Feature.GROUPED_CONVOLUTION, Feature.ANY_STRIDES}),
    dtypes=_ALL,
    carriers=CARRIED_IN_32_BITS,
    max_rank=4,
    rewrites=FOR_LITERT,
    translate=translate_tensorflow,
    larger_format="SavedModel",
)
