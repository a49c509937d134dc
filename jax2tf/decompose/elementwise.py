"""Elementwise primitives on floats and booleans, and the order of complex numbers."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jax2tf import dtypes
from jax2tf.decompose import nan_safe
from jax2tf.decompose.common import is_complex, like, on, where
from jax2tf.frontend.kernel import kernel
from jax2tf.ir.graph import Node
from jax2tf.ir.ranges import range_of
from jax2tf.ir.table import Table
from jax2tf.ir.target import Condition, Feature, Target

DECOMPOSITIONS = Table()
decomposition = DECOMPOSITIONS.add


def binary(name: str, x: Array, y: Array | np.ndarray) -> Array:
    return kernel(name, x, y, shape=lax.broadcast_shapes(x.shape, y.shape))


def drops_nan(node: Node, target: Target) -> bool:
    """Whether the kernels for maxima and minima would lose a NaN that may be there."""
    return not target.has(Feature.EXTREMES_KEEP_NAN) and any(range_of(x).nan for x in node.inputs)


def nan_where_nan(x: Array) -> Array:
    """NaN where `x` is NaN, and else 0. Small runtimes do this far faster than they select."""
    finite = 1 / (lax.abs(x) + 1)
    return finite - finite


def _complex_less(x: Array, y: Array, or_equal: bool = False) -> Array:
    tie_break = lax.le if or_equal else lax.lt
    return jnp.where(x.real == y.real, tie_break(x.imag, y.imag), x.real < y.real)


decomposition("max")(lambda x, y: binary("maximum", x, y))
decomposition("min")(lambda x, y: binary("minimum", x, y))


def _with_nan_put_back(name: str, places: tuple[int, ...], *operands: Array) -> Array:
    suspect = functools.reduce(lambda x, y: abs(x) + abs(y), (operands[i] for i in places))
    return binary(name, *operands) - nan_where_nan(suspect)


def _drops_nan_of(places: tuple[int, ...]) -> Condition:
    def applies(node: Node, target: Target) -> bool:
        if not drops_nan(node, target):
            return False
        return places == tuple(i for i, x in enumerate(node.inputs) if range_of(x).nan)

    return applies


for _name, _kernel in (("max", "maximum"), ("min", "minimum")):
    for _places in ((0,), (1,), (0, 1)):
        decomposition(_name, when=_drops_nan_of(_places))(
            functools.partial(_with_nan_put_back, _kernel, _places)
        )
    decomposition(_name, when=lambda node, target: target.compiled and drops_nan(node, target))(
        nan_safe.FORMS[_name]
    )


def _with_known_bound(node: Node, target: Target) -> bool:
    """As in ReLU. Only one operand can then be NaN, and one comparison is enough."""
    return target.compiled and drops_nan(node, target) and not range_of(node.inputs[1]).nan


decomposition("max", when=_with_known_bound)(lambda x, y: where(lax.le(x, y), y, x))
decomposition("min", when=_with_known_bound)(lambda x, y: where(lax.ge(x, y), y, x))
_for_complex = functools.partial(decomposition, when=on(is_complex))
_for_complex("max")(lambda x, y: jnp.where(_complex_less(y, x), x, y))
_for_complex("min")(lambda x, y: jnp.where(_complex_less(x, y), x, y))
_for_complex("lt")(lambda x, y: _complex_less(x, y))
_for_complex("gt")(lambda x, y: _complex_less(y, x))
_for_complex("le")(lambda x, y: _complex_less(x, y, or_equal=True))
_for_complex("ge")(lambda x, y: _complex_less(y, x, or_equal=True))

_for_bool = functools.partial(decomposition, when=on(lambda dtype: dtype == dtypes.BOOL))
_for_bool("max")(lambda x, y: x | y)
_for_bool("min")(lambda x, y: x & y)


@decomposition("clamp")
def clamp(low: Array, x: Array, high: Array) -> Array:
    return lax.min(lax.max(x, low), high)


@decomposition("sign", when=on(lambda dtype: not is_complex(dtype)))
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
    result, power, remaining = None, x, abs(y)
    while remaining:
        if remaining & 1:
            result = power if result is None else lax.mul(result, power)
        if remaining := remaining >> 1:
            power = kernel("square", power, shape=x.shape)
    if result is None:
        return jnp.ones_like(x)
    return lax.div(like(x, 1), result) if y < 0 else result


@decomposition("pow", when=lambda node, _: node.inputs[0].dtype != node.inputs[1].dtype)
def power_of_integer(x: Array, y: Array) -> Array:
    return lax.pow(x, y.astype(x.dtype))


@decomposition("round")
def round_half_away(x: Array, *, rounding_method: lax.RoundingMethod) -> Array:
    if rounding_method != lax.RoundingMethod.AWAY_FROM_ZERO:
        return NotImplemented
    # Not floor(|x| + 0.5), whose sum rounds up for the float just below one half.
    whole = lax.floor(lax.abs(x))
    return lax.sign(x) * where(lax.abs(x) - whole >= 0.5, whole + 1, whole)


@decomposition("rem", when=on(dtypes.is_float))
def float_remainder(x: Array, y: Array) -> Array:
    magnitude = binary("floor_mod", lax.abs(x), lax.abs(y))
    signed = where(x < 0, -magnitude, magnitude)
    return where(lax.lt(lax.abs(x), lax.abs(y)), x, where(y == 0, like(x, np.nan), signed))


@decomposition("conj")
def conjugate_of_real(x: Array, *, input_dtype: np.dtype | None = None) -> Array:
    return lax.complex(x, jnp.zeros_like(x))


@decomposition("sharding_constraint")
def without_sharding(x: Array, *, sharding: object) -> Array:
    return x


@decomposition("shape_assertion")
def checked_at_the_inputs(*operands: Array, error_message: str) -> list[Array]:
    return []
