"""The layers that ONNX Runtime runs with JAX's answer: kernels, their limits, and rewrites."""

import dataclasses
import math

from jax import lax

from jax2tf import dims, dtypes
from jax2tf.backends.onnx.target import OnnxTarget
from jax2tf.ir import ops
from jax2tf.ir.builder import Builder, Rewrites
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.pattern import match, scalar
from jax2tf.ir.target import Condition, Feature, Target, kernels
from jax2tf.passes.empty_arrays import SMALL_INPUTS, pad_and_slice
from jax2tf.passes.fold import is_own_constant

_FLOAT32 = {dtypes.FLOAT32}
# By the opset from which they hold. The norms take their epsilon in float32, whatever the data.
_ROWS = {
    13: (
        ("matmul", dtypes.FLOATS | dtypes.SIGNED),
        ("bias_add relu relu6 softmax max_pool", dtypes.FLOATS),
        ("conv2d conv3d depthwise_conv2d conv2d_transpose convolution", _FLOAT32),
        ("avg_pool batch_norm resample lstm gru cached_attention", _FLOAT32),
        ("gelu elu clip leaky_relu hard_sigmoid softplus log_softmax", _FLOAT32),
    ),
    17: (("layer_norm", _FLOAT32),),
    23: (("rms_norm attention", _FLOAT32),),
}
_FEATURES = {
    Feature.GROUPED_CONVOLUTION,
    Feature.EXPLICIT_PADDING,
    Feature.ANY_STRIDES,
    Feature.POOLING_IN_3D,
    Feature.AVERAGES_KEEP_NAN,
}
_IMAGE_LAYERS = (ops.LINEAR_OPS - {"matmul"}) | {
    "convolution",
    "max_pool",
    "avg_pool",
    "batch_norm",
}
_BETWEEN_LAYERS = ops.ELEMENTWISE | {"bias_add", "concatenate", "slice", "pad_edges", "resample"}
_MOST_STEPS = 32

# Its pooling divides by zero on an image that is smaller than the window.
_REWRITES = Rewrites(SMALL_INPUTS)


def added_to(target: OnnxTarget) -> OnnxTarget:
    """The target with the kernels, features, limits and rewrites of layers."""
    own = kernels(*(row for since, rows in _ROWS.items() if since <= target.opset for row in rows))
    limits: dict[str, Condition] = {
        "convolution": _needs_any_convolution,
        "avg_pool": _can_skip_padding,
        "batch_norm": _is_norm_of_image,
        "attention": _is_unmasked,
        "gelu": lambda node, _: target.opset >= 20 or not node.params["approximate"],
    }
    return dataclasses.replace(
        target,
        kernels={**target.kernels, **own},
        limits={**target.limits, **limits},
        features=target.features | _FEATURES,
        rewrites=Rewrites(_REWRITES, target.rewrites),
    )


def is_image(value: Value) -> bool:
    """Whether a value comes from a convolution or a pooling, and so is held channels-first."""
    pending = [value]
    for each in pending:
        if each.made_by(*_IMAGE_LAYERS):
            return True
        if (node := each.made_by(*_BETWEEN_LAYERS)) and len(pending) < _MOST_STEPS:
            pending += [x for x in node.inputs if x.ndim == value.ndim]
    return False


def is_transposed(convolution: Node) -> bool:
    return bool(max(convolution.params["spacing"]) > 1)


def fits_auto_pad(node: Node) -> bool:
    """Whether "SAME_UPPER" is right: it refuses dilation, and misplaces windows that leave gaps."""
    sizes = node.params.get("sizes") or node.inputs[1].shape[:-2]
    is_dilated = max(node.params.get("dilations", [1])) > 1
    return not is_dilated and all(map(dims.at_least, sizes, node.params["strides"]))


def _can_skip_padding(pool: Node, target: Target) -> bool:
    if pool.params["padding"] == "VALID" or fits_auto_pad(pool):
        return True
    window = pool.params["sizes"], pool.params["strides"]
    edges = lax.padtype_to_pads(pool.inputs[0].shape[1:-1], *window, "SAME")
    return dims.is_static(*(edge for pair in edges for edge in pair))


def _needs_any_convolution(node: Node, target: Target) -> bool:
    """Whether ONNX has one operator for it, which the ops for common convolutions do not reach.

    Those are preferred, since scales are folded into their weights and they can be quantised.
    """
    (x, weights), params = node.inputs, node.params
    rank, edges = x.ndim - 2, [edge for pair in params["padding"] for edge in pair]
    if x.dtype != dtypes.FLOAT32 or rank not in (2, 3):
        return False
    if not dims.is_static(x.shape[-1], *weights.shape):
        return False
    if any(dims.may_be_empty(each.shape) for each in (x, node.output)):
        return False
    is_rare = x.shape[-1] > weights.shape[-2] or max(params["dilations"]) > 1
    if not is_transposed(node):
        return rank == 3 and is_rare and all(dims.at_least(edge, 0) for edge in edges)
    if weights.const is None or max(params["strides"]) > 1 or not dims.is_static(*edges):
        return False
    # ConvTranspose can crop its result, and can extend its end by less than a stride.
    axes = zip(weights.shape, params["dilations"], params["spacing"], params["padding"])
    return (rank == 3 or is_rare) and all(
        low <= (size - 1) * gap and high < (size - 1) * gap + step
        for size, gap, step, (low, high) in axes
    )


def _is_norm_of_image(node: Node, target: Target) -> bool:
    """Anything else would be transposed for it. TensorRT takes its vectors only as constants."""
    x, *vectors = node.inputs
    return is_image(x) and all(vector.const is not None for vector in vectors)


def _is_unmasked(attention: Node, target: Target) -> bool:
    """With a mask or a bias, ONNX Runtime gives zeros for a row in which every key is masked."""
    *data, bias, mask = attention.inputs
    is_empty = any(dims.may_be_empty(x.shape) for x in data)
    return scalar(bias) == 0 and scalar(mask) == 1 and not is_empty


@_REWRITES.on("conv2d", "conv3d", "depthwise_conv2d", "conv2d_transpose")
def pad_empty_image(b: Builder, node: Node) -> Value | None:
    """conv(x) -> slice(conv(pad(x))), if `x` may have no pixels. An empty batch is no trouble."""
    return pad_and_slice(b, node) if dims.may_be_empty(node.inputs[0].shape[1:-1]) else None


@_REWRITES.on("max")
def fuse_relu_keeping_nan(b: Builder, node: Node) -> Value | None:
    """max(x, 0) -> relu(x), even where `x` may be NaN, which ONNX Runtime keeps."""
    found = match(("max", "x", 0.0), node.output) if node.output.dtype in dtypes.FLOATS else None
    return b.op("relu", found["x"]) if found and found["x"].shape == node.output.shape else None


@_REWRITES.on("matmul")
def flatten_channels_first(b: Builder, node: Node) -> Value | None:
    """matmul(flatten(image), w) -> matmul(flatten(transpose(image)), w with its rows reordered).

    That transpose cancels the one after the last convolution.
    """
    rows, weights = node.inputs
    view = rows.made_by("reshape")
    if not view or weights.ndim != 2 or any(node.params.values()) or not is_own_constant(weights):
        return None
    (image,), rank = view.inputs, view.inputs[0].ndim
    if not is_image(image) or rows.shape[1] != math.prod(image.shape[1:]):
        return None
    if rows.shape[1] in (image.shape[-1], math.prod(image.shape[1:-1])):
        return None
    assert weights.const is not None
    by_pixel = weights.const.reshape(-1, image.shape[-1], weights.shape[1])
    reordered = b.constant(by_pixel.swapaxes(0, 1).reshape(weights.shape), like=weights)
    flat = b.reshape(b.transpose(image, (0, rank - 1, *range(1, rank - 1))), rows.shape)
    return b.matmul(flat, reordered)
