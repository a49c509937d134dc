"""TensorFlow's ops, written in JAX. Each function takes the op's attributes, then its operands."""

import functools
import operator
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
import tensorflow as tf
from jax import lax, nn
from jax.core import max_dim, min_dim

from jax2tf.dims import Dim
from jax2tf.frontend.trees import Function, Tree

Array = jax.Array | np.ndarray


class Attributes:
    """An op's attributes, with JAX's dtypes and decoded strings."""

    def __init__(self, op: tf.Operation) -> None:
        self._op = op

    def __getitem__(self, name: str) -> Tree:
        value = self._op.get_attr(name)
        if isinstance(value, tf.DType):
            return jax.dtypes.canonicalize_dtype(value.as_numpy_dtype)
        return value.decode() if isinstance(value, bytes) else value


def _no_attrs(function: Function) -> Function:
    return lambda attrs, *operands: function(*operands)


def _reduction(function: Function) -> Function:
    return lambda attrs, x, axes: function(
        x, tuple(np.ravel(axes).tolist()), keepdims=attrs["keep_dims"]
    )


def _matmul(flags: tuple[str, str]) -> Function:
    return lambda attrs, *sides: jnp.matmul(
        *(x.mT if attrs[f] else x for f, x in zip(flags, sides))
    )


def _strided_slice(
    attrs: Attributes, x: Array, starts: Sequence[int], ends: Sequence[int], steps: Sequence[int]
) -> Array:
    def index(i: int) -> Tree:
        ellipsis, new, shrunk, first, last = (
            attrs[f"{name}_mask"] >> i & 1
            for name in ("ellipsis", "new_axis", "shrink_axis", "begin", "end")
        )
        whole = slice(None if first else starts[i], None if last else ends[i], steps[i])
        return ... if ellipsis else None if new else starts[i] if shrunk else whole

    return x[tuple(map(index, range(len(starts))))]


def _slice(attrs: Attributes, x: Array, starts: Array, sizes: Sequence[Dim]) -> Array:
    sizes = [
        n - starts[i] if size == -1 else size for i, (n, size) in enumerate(zip(x.shape, sizes))
    ]
    return lax.dynamic_slice(x, list(starts), sizes)


def _split(attrs: Attributes, x: Array, sizes: Sequence[int], axis: int) -> Sequence[Array]:
    rest = x.shape[axis] - sum(sizes) - 1
    return lax.split(x, [rest if size == -1 else size for size in sizes], axis % x.ndim)


def _gather(attrs: Attributes, x: Array, indices: Array, axis: int) -> Array:
    take: Function = functools.partial(
        jnp.take, axis=axis % x.ndim - attrs["batch_dims"], mode="clip"
    )
    for _ in range(attrs["batch_dims"]):
        take = jax.vmap(take)
    return take(x, indices)


def _require_channels_last(attrs: Attributes) -> None:
    if attrs["data_format"] != "NHWC":
        raise NotImplementedError("its TensorFlow code has channels first; put them last")


def _convolution(attrs: Attributes, x: Array, weights: Array) -> Array:
    _require_channels_last(attrs)
    padding = attrs["padding"]
    if padding == "EXPLICIT":
        padding = np.reshape(attrs["explicit_paddings"], (4, 2))[1:3].tolist()
    return lax.conv_general_dilated(
        jnp.asarray(x),
        jnp.asarray(weights),
        attrs["strides"][1:3],
        padding,
        rhs_dilation=attrs["dilations"][1:3],
        dimension_numbers=("NHWC", "HWIO", "NHWC"),
        feature_group_count=x.shape[3] // weights.shape[2],
    )


def _pool(attrs: Attributes, x: Array, start: float, combine: Function) -> Array:
    _require_channels_last(attrs)
    return lax.reduce_window(x, start, combine, attrs["ksize"], attrs["strides"], attrs["padding"])


def _bias_add(attrs: Attributes, x: Array, bias: Array) -> Array:
    _require_channels_last(attrs)
    return jnp.add(x, bias)


def _batch_norm(
    attrs: Attributes, x: Array, scale: Array, offset: Array, mean: Array, variance: Array
) -> list[Array]:
    _require_channels_last(attrs)
    if attrs["is_training"]:
        mean, variance = x.mean((0, 1, 2)), x.var((0, 1, 2))
    return [(x - mean) * (scale * lax.rsqrt(variance + attrs["epsilon"])) + offset]


def _resize(attrs: Attributes, x: Array, size: Sequence[int], *, bilinear: bool) -> Array:
    for axis, new in enumerate(size, 1):
        old, corners = x.shape[axis], attrs["align_corners"] and new > 1
        half = 0.5 * attrs["half_pixel_centers"]
        places = (jnp.arange(new) + half) * (
            jnp.float32(old - corners) / jnp.float32(new - corners)
        )
        take = functools.partial(jnp.take, x, axis=axis, mode="clip")
        if not bilinear:
            x = take((places + 0.5 * corners).astype(np.int32))
            continue
        places = jnp.maximum(places - half, 0)
        below, share = places.astype(np.int32), (places % 1).reshape(-1, *[1] * (3 - axis))
        x = take(below) * (1 - share) + take(below + 1) * share
    return x


def _one_hot(attrs: Attributes, x: Array, depth: int, on: Array, off: Array) -> Array:
    return jnp.where(nn.one_hot(x, depth, dtype=bool, axis=attrs["axis"]), on, off)


def _shape(attrs: Attributes, x: Array) -> Array:
    return np.array(x.shape, object)


_AS_IN_NUMPY = """
    Abs Acos Acosh Add Asin Asinh Atan Atan2 Atanh Ceil Cos Cosh Exp Expm1 Floor IsFinite IsInf
    IsNan Log Log1p Maximum Minimum Pow Reciprocal Round Rint Sign Sin Sinh Sqrt Square Tan Tanh
    Equal Less Greater"""
_ACTIVATIONS = "Elu Relu Relu6 Selu Sigmoid Softmax Softplus"
_ELEMENTWISE = {
    **{name: getattr(jnp, name.lower()) for name in _AS_IN_NUMPY.split()},
    **{name: getattr(nn, name.lower()) for name in _ACTIVATIONS.split()},
    **{name: getattr(lax, name.lower()) for name in ("Erf", "Erfc", "Lgamma", "Neg", "Rsqrt")},
    "AddV2": jnp.add,
    "Sub": jnp.subtract,
    "Mul": jnp.multiply,
    "RealDiv": jnp.divide,
    "FloorDiv": jnp.floor_divide,
    "FloorMod": jnp.mod,
    "NotEqual": jnp.not_equal,
    "LessEqual": jnp.less_equal,
    "GreaterEqual": jnp.greater_equal,
    "LogicalAnd": jnp.logical_and,
    "LogicalOr": jnp.logical_or,
    "LogicalNot": jnp.logical_not,
    "BitwiseXor": jnp.bitwise_xor,
    "RightShift": jnp.right_shift,
    "Softsign": nn.soft_sign,
    "LogSoftmax": nn.log_softmax,
    "SelectV2": jnp.where,
    "ClipByValue": jnp.clip,
    "ZerosLike": jnp.zeros_like,
    "OnesLike": jnp.ones_like,
    "SquaredDifference": lambda x, y: jnp.square(x - y),
    "DivNoNan": lambda x, y: jnp.where(y == 0, 0, jnp.divide(x, y)),
    "AddN": lambda *xs: functools.reduce(jnp.add, xs),
    "GatherNd": lambda x, indices: jnp.asarray(x)[tuple(jnp.moveaxis(indices, -1, 0))],
}
_COPIES = ("Identity", "StopGradient", "ReadVariableOp", "EnsureShape", "Snapshot")
_REDUCTIONS = {
    name: getattr(jnp, name.lower()) for name in ("Sum", "Mean", "Prod", "Max", "Min", "All", "Any")
}

# By op: its translation, and the places of the operands that have to be known while tracing.
OPS: dict[str, tuple[Function, tuple[int, ...]]] = {
    **{name: (_no_attrs(function), ()) for name, function in _ELEMENTWISE.items()},
    **dict.fromkeys((*_COPIES, "IdentityN"), (lambda a, *xs: xs, ())),
    **{name: (_reduction(function), (1,)) for name, function in _REDUCTIONS.items()},
    "Shape": (_shape, ()),
    "Size": (lambda a, x: np.array(x.size, object), ()),
    "Cast": (lambda a, x: x.astype(a["DstT"]), ()),
    "LeakyRelu": (lambda a, x: nn.leaky_relu(x, a["alpha"]), ()),
    "MatMul": (_matmul(("transpose_a", "transpose_b")), ()),
    "BatchMatMulV2": (_matmul(("adj_x", "adj_y")), ()),
    "Einsum": (lambda a, *xs: jnp.einsum(a["equation"], *xs), ()),
    "BiasAdd": (_bias_add, ()),
    "Conv2D": (_convolution, ()),
    "DepthwiseConv2dNative": (
        lambda a, x, w: _convolution(a, x, w.reshape(*w.shape[:2], 1, -1)),
        (),
    ),
    "MaxPool": (lambda a, x: _pool(a, x, -np.inf, lax.max), ()),
    "AvgPool": (
        lambda a, x: _pool(a, x, 0.0, lax.add) / _pool(a, jnp.ones_like(x), 0.0, lax.add),
        (),
    ),
    "FusedBatchNormV3": (_batch_norm, ()),
    "ResizeBilinear": (functools.partial(_resize, bilinear=True), (1,)),
    "ResizeNearestNeighbor": (functools.partial(_resize, bilinear=False), (1,)),
    "ArgMax": (lambda a, x, axis: jnp.argmax(x, axis).astype(a["output_type"]), (1,)),
    "ArgMin": (lambda a, x, axis: jnp.argmin(x, axis).astype(a["output_type"]), (1,)),
    "TopKV2": (_no_attrs(lax.top_k), (1,)),
    "Cumsum": (
        lambda a, x, axis: lax.cumsum(x, axis % x.ndim, a["reverse"]) - x * a["exclusive"],
        (1,),
    ),
    "Reshape": (_no_attrs(jnp.reshape), (1,)),
    "Transpose": (_no_attrs(jnp.transpose), (1,)),
    "ExpandDims": (_no_attrs(jnp.expand_dims), (1,)),
    "BroadcastTo": (_no_attrs(jnp.broadcast_to), (1,)),
    "Tile": (_no_attrs(jnp.tile), (1,)),
    "ReverseV2": (_no_attrs(jnp.flip), (1,)),
    "Fill": (_no_attrs(jnp.full), (0,)),
    "Range": (lambda a, start, stop, step: jnp.arange(start, stop, step, a["Tidx"]), (0, 1, 2)),
    "Squeeze": (lambda a, x: jnp.squeeze(x, a["squeeze_dims"] or None), ()),
    "Pack": (lambda a, *xs: jnp.stack(xs, a["axis"]), ()),
    "Unpack": (lambda a, x: jnp.unstack(x, axis=a["axis"]), ()),
    "ConcatV2": (lambda a, *xs: jnp.concatenate(xs[:-1], xs[-1]), (-1,)),
    "Split": (lambda a, axis, x: jnp.split(x, a["num_split"], axis), (0,)),
    "SplitV": (_split, (1, 2)),
    "Slice": (_slice, (2,)),
    "StridedSlice": (_strided_slice, (1, 2, 3)),
    "Pad": (_no_attrs(jnp.pad), (1,)),
    "PadV2": (lambda a, x, widths, value: jnp.pad(x, widths, constant_values=value), (1,)),
    "MirrorPad": (lambda a, x, widths: jnp.pad(x, widths, a["mode"].lower()), (1,)),
    "GatherV2": (_gather, (2,)),
    "ResourceGather": (lambda a, x, indices: _gather(a, x, indices, a["batch_dims"]), ()),
    "OneHot": (_one_hot, (1,)),
}

# For NumPy arrays of integers and dynamic dimensions: JAX has to know a shape while tracing.
SHAPE_OPS: dict[str, Function] = {
    "Const": lambda a: tf.make_ndarray(a["value"]),
    **{
        name: _no_attrs(getattr(operator, function))
        for name, function in (
            ("AddV2", "add"),
            ("Sub", "sub"),
            ("Mul", "mul"),
            ("FloorDiv", "floordiv"),
            ("FloorMod", "mod"),
        )
    },
    "Maximum": _no_attrs(np.frompyfunc(max_dim, 2, 1)),
    "Minimum": _no_attrs(np.frompyfunc(min_dim, 2, 1)),
    "Prod": _reduction(np.prod),
    "Pack": lambda a, *xs: np.stack(xs, a["axis"]),
    "ConcatV2": lambda a, *xs: np.concatenate(xs[:-1], int(xs[-1])),
    "GatherV2": lambda a, x, indices, axis: np.take(x, indices.astype(int), int(axis)),
    "Reshape": lambda a, x, shape: x.reshape(shape.tolist()),
    "StridedSlice": lambda a, x, *bounds: _strided_slice(a, x, *(b.tolist() for b in bounds)),
}
