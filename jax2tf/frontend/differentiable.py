"""Rewriting equations that JAX cannot differentiate when their dimensions are dynamic."""

import functools

import jax
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax2tf.dims import is_static
from jax2tf.frontend import compat
from jax2tf.frontend.trees import Function


def in_differentiable_form(jaxpr: compat.Jaxpr) -> compat.Jaxpr:
    return compat.substitute(jaxpr, _replacement)


def _replacement(equation: compat.JaxObject) -> Function | None:
    if equation.primitive.name != "conv_general_dilated":
        return None
    params, image = equation.params, equation.invars[0].aval
    axes = params["dimension_numbers"].lhs_spec[2:]
    # The transposed convolution is padded by what the last stride leaves over, and JAX wants
    # that as a number.
    leftovers = [
        (image.shape[axis] * dilation + low + high) % stride
        for axis, dilation, stride, (low, high) in zip(
            axes, params["lhs_dilation"], params["window_strides"], params["padding"]
        )
    ]
    edges = [edge for pair in params["padding"] for edge in pair]
    if is_static(*leftovers, *edges):
        return None
    return functools.partial(_unstrided_convolution, equation)


def _unstrided_convolution(equation: JaxprEqn, image: jax.Array, kernel: jax.Array) -> jax.Array:
    """conv(x, w, strides, padding, dilation) -> slice(conv(pad(x), w), strides)."""
    params = equation.params
    numbers, spatial = params["dimension_numbers"], image.ndim - 2
    padding, strides = [(0, 0, 0)] * image.ndim, [1] * image.ndim
    for i in range(spatial):
        padding[numbers.lhs_spec[2 + i]] = (*params["padding"][i], params["lhs_dilation"][i] - 1)
        strides[numbers.out_spec[2 + i]] = params["window_strides"][i]
    ones = (1,) * spatial
    bare = {**params, "window_strides": ones, "lhs_dilation": ones, "padding": ((0, 0),) * spatial}
    padded = lax.pad(image, np.zeros((), image.dtype), padding)
    (dense,) = compat.bind(equation.primitive, (padded, kernel), bare)
    return lax.slice(dense, [0] * dense.ndim, dense.shape, strides)
