"""Elementwise primitives on floats and booleans, and the order of complex numbers."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose import nan_safe
from jax2tf.decompose.common import Features, elementwise, is_complex, like, on_dtype, where
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Feature, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def drops_nan(node: Node, target: Target) -> bool:
    """Whether the kernels for maxima and minima would lose a NaN that may be there."""
    return not target.has(Feature.EXTREMES_KEEP_NAN) and any(range_of(x).nan for x in node.inputs)


def nan_where_nan(x: Array) -> Array:
    """NaN where `x` is NaN, and else 0. It avoids a select, which small runtimes run slowly."""
    finite = 1 / (lax.abs(x) + 1)
    return finite - finite


def _complex_less(x: Array, y: Array, or_equal: bool = False) -> Array:
    """Compare lexicographically: by the real parts, then by the imaginary ones."""
    tie_break = lax.le if or_equal else lax.lt
    return jnp.where(x.real == y.real, tie_break(x.imag, y.imag), x.real < y.real)


def _extreme(
    op: str, x: Array, y: Array, *, may_be_nan: Sequence[bool], features: Features
) -> Array:
    """The kernel `op`, with any NaN that it would drop put back."""
    result = elementwise(op, x, y)
    if Feature.EXTREMES_KEEP_NAN in features or not any(may_be_nan):
        return result
    either = abs(x) + abs(y) if all(may_be_nan) else (x, y)[may_be_nan.index(True)]
    return result - nan_where_nan(either)


def _extreme_by_selecting(op: str, x: Array, y: Array, *, may_be_nan: Sequence[bool]) -> Array:
    """Select the extreme, which XLA fuses. If `y` is not NaN, as in ReLU, it compares once."""
    if may_be_nan[1]:
        return (nan_safe.maximum if op == "maximum" else nan_safe.minimum)(x, y)
    return where(lax.le(x, y) if op == "maximum" else lax.ge(x, y), y, x)


for _name, _op in (("max", "maximum"), ("min", "minimum")):
    decomposition(_name)(functools.partial(_extreme, _op))
    decomposition(_name, when=lambda node, target: target.compiled and drops_nan(node, target))(
        functools.partial(_extreme_by_selecting, _op)
    )

_for_complex = functools.partial(decomposition, when=on_dtype(is_complex))
_for_complex("max")(lambda x, y: jnp.where(_complex_less(y, x), x, y))
_for_complex("min")(lambda x, y: jnp.where(_complex_less(x, y), x, y))
_for_complex("lt")(lambda x, y: _complex_less(x, y))
_for_complex("gt")(lambda x, y: _complex_less(y, x))
_for_complex("le")(lambda x, y: _complex_less(x, y, or_equal=True))
_for_complex("ge")(lambda x, y: _complex_less(y, x, or_equal=True))

_for_bool = functools.partial(decomposition, when=on_dtype(lambda dtype: dtype == dtypes.BOOL))
_for_bool("max")(lambda x, y: x | y)
_for_bool("min")(lambda x, y: x & y)


@decomposition("clamp")
def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(x, low), high)


@decomposition("sign", when=on_dtype(lambda dtype: not is_complex(dtype)))
def sign(x: Array) -> Array:
    negative = x if dtypes.is_unsigned(x.dtype) else where(x < 0, like(x, -1), x)
    return where(x > 0, like(x, 1), negative)


@decomposition("is_finite")
def is_finite(x: Array) -> Array:
    return lax.abs(x) < like(x, np.inf)


@decomposition("square")
def square(x: Array) -> Array:
    return lax.mul(x, x)


@decomposition("integer_pow")
def integer_pow(x: Array, *, y: int) -> Array:
    """Exponentiation by squaring."""
    result, power, remaining = None, x, abs(y)
    while remaining:
        if remaining & 1:
            result = power if result is None else lax.mul(result, power)
        if remaining := remaining >> 1:
            power = elementwise("square", power)
    if result is None:
        return jnp.ones_like(x)
    return lax.div(like(x, 1), result) if y < 0 else result


@decomposition("pow", when=lambda node, _: node.inputs[0].dtype != node.inputs[1].dtype)
def pow_with_integer_exponent(x: Array, y: Array) -> Array:
    return lax.pow(x, y.astype(x.dtype))


@decomposition("round")
def round_half_away(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method != lax.RoundingMethod.AWAY_FROM_ZERO:
        return NotImplemented
    # Not floor(|x| + 0.5), whose sum rounds up for the float just below one half.
    whole = lax.floor(lax.abs(x))
    return lax.sign(x) * where(lax.abs(x) - whole >= 0.5, whole + 1, whole)


@decomposition("rem", when=on_dtype(dtypes.is_float))
def float_remainder(x: Array, y: Array) -> Array:
    magnitude = elementwise("floor_mod", lax.abs(x), lax.abs(y))
    signed = where(x < 0, -magnitude, magnitude)
    return where(lax.lt(lax.abs(x), lax.abs(y)), x, where(y == 0, like(x, np.nan), signed))


@decomposition("conj")
def conjugate_of_real(x: Array, *, input_dtype: np.dtype | None = None) -> Array:
    return lax.complex(x, jnp.zeros_like(x))


@decomposition("sharding_constraint")
def drop_sharding_constraint(x: Array, *, sharding: object) -> Array:
    return x


@decomposition("shape_assertion")
def drop_shape_assertion(*operands: Array, error_message: str) -> list[Array]:
    """Drop it, since the export checks the shapes of its inputs itself."""
    return []
