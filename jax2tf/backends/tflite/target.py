"""What LiteRT runs with JAX's answer, on its own kernels and on XNNPACK's alike."""

from collections.abc import Callable

from jax2tf import dims, dtypes
from jax2tf.backends.tflite.passes import FOR_LITERT
from jax2tf.frontend.trees import Tree
from jax2tf.ir import ops
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS, USERS_RULES
from jax2tf.ir.graph import Node
from jax2tf.ir.target import CARRIED_IN_32_BITS, Feature, Target, kernels

_FLOATS, _INT32 = {dtypes.FLOAT32}, {dtypes.INT32}
_NUMBERS = {*_FLOATS, *dtypes.SIGNED}
_MOST_AXES_UPDATED = 8
_ALL = frozenset({*_NUMBERS, dtypes.BOOL})


def _update_fits(node: Node, target: Target) -> bool:
    """Whether the update always fits. The kernel checks that even in a loop of no steps."""
    x, _, update = node.inputs
    return x.ndim <= _MOST_AXES_UPDATED and all(map(dims.at_least, x.shape, update.shape))


def _translate_tensorflow(node: Node, target: Target) -> Callable[..., Tree] | None:
    """The TensorFlow code in a `call_tf` or in a user's rule, as JAX code."""
    has_rule = any(USERS_RULES.matching(node, target))
    if node.op != ops.CALL_TF and (
        not has_rule or any(USERS_DECOMPOSITIONS.matching(node, target))
    ):
        return None
    # Only a program that uses TensorFlow itself gets here.
    from jax2tf.interop.translation import in_jax

    return in_jax(node, target)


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
    ),
    limits={"update_slice": _update_fits},
    features=frozenset({Feature.GROUPED_CONVOLUTION, Feature.ANY_STRIDES}),
    dtypes=_ALL,
    carriers=CARRIED_IN_32_BITS,
    max_rank=4,
    rewrites=FOR_LITERT,
    translate=_translate_tensorflow,
    larger_format="SavedModel",
)
