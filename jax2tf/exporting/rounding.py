"""JAX's primitives with other rounding errors, as another right runtime might make them."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax2tf import dtypes
from jax2tf.exporting.interpreter import Arrays, apply
from jax2tf.exporting.tolerances import MOVES
from jax2tf.frontend import checks
from jax2tf.frontend.importer import physical


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = MOVES | _names(
    """abs neg sign max min clamp floor ceil round eq ne lt le gt ge lt_to le_to is_finite iota
    real imag complex conj reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin
    argmax argmin sort top_k scatter bitcast_convert_type nextafter optimization_barrier reshard
    check debug_callback debug_print"""
)
_EXACT_ON_WHOLE_NUMBERS = _names("add add_any sub mul")
# Kernels approximate these to within a rounding error of 1, which is much for a result near 0.
_APPROXIMATED = _names(
    """tanh logistic erf erfc erf_inv sin cos tan asin acos atan atan2 sinh asinh acosh atanh log
    log2 log1p expm1 lgamma digamma igamma igammac regularized_incomplete_beta"""
)
_ELEMENTWISE = (
    _EXACT_ON_WHOLE_NUMBERS
    | _APPROXIMATED
    | _names("div exp exp2 pow integer_pow square sqrt rsqrt cbrt convert_element_type")
)
# In units of the last place. Sums and factorisations round many times, in an order of their own.
_ONE_STEP, _MANY_STEPS = 4, 32
_LARGEST_WHOLE_NUMBER = 4096


def _noise(shape: tuple[int, ...], salt: jax.Array) -> jax.Array:
    """Between -1 and 1. A hash of each place, which compiles far sooner than a generator."""
    bits = lax.iota(np.uint32, int(np.prod(shape))).reshape(shape) * np.uint32(0x9E3779B9) + salt
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return lax.bitcast_convert_type(bits, np.int32).astype(np.float32) / np.float32(2**31)


@jax.jit(static_argnums=(3, 4, 5))
def _moved(
    x: jax.Array, salt: jax.Array, extreme: jax.Array, ulps: int, absolute: bool, whole: bool
) -> jax.Array:
    limits, is_narrow = jnp.finfo(x.dtype), x.dtype.itemsize < 4
    wide = x.astype(np.float32) if is_narrow else x
    noise = _noise(x.shape, salt)
    if x.dtype.kind == "c":
        noise = lax.complex(noise, _noise(x.shape, ~salt))
    size = abs(wide) + float(limits.tiny) + (extreme if absolute else 0)
    moved = (wide + size * noise * float(limits.eps) * (1 if is_narrow else ulps)).astype(x.dtype)
    stays = ~jnp.isfinite(moved)
    if whole and not is_narrow and x.dtype.kind != "c":  # Such as a loop's counter.
        stays |= (x == jnp.round(x)) & (abs(x) <= _LARGEST_WHOLE_NUMBER)
    kept = jnp.where(extreme & ~(jnp.isnan(x) & (abs(noise) > 0.5)), jnp.nan_to_num(x), x)
    if (
        x.dtype.kind != "c"
    ):  # The sign of NaN, by which `top_k` orders it, is the platform's choice.
        kept = jnp.where(jnp.isnan(kept), jnp.copysign(np.nan, noise).astype(x.dtype), kept)
    return jnp.where(stays, kept, moved)


class Rounding:
    """Applies a primitive, and moves what it has rounded by a few units in the last place.

    With `extreme`, it also differs as kernels may on values that no model is made for: by an
    approximation's absolute error, and by a number where JAX overflows or has NaN.
    """

    def __init__(self, seed: jax.Array, extreme: jax.Array) -> None:
        self._seed, self._extreme, self._count = seed, extreme, itertools.count(1)

    def __call__(self, equation: JaxprEqn, operands: Arrays) -> Arrays:
        name = equation.primitive.name
        if name in _EXACT or checks.is_equinox_check(equation):
            return apply(equation, operands)
        ulps = _ONE_STEP if name in _ELEMENTWISE else _MANY_STEPS
        if name not in _ELEMENTWISE:  # Terms may cancel inside.
            operands = [self._move(x, ulps) for x in operands]
        results = apply(equation, operands)
        if name == "convert_element_type" and _loses_nothing(equation):
            return results
        kinds = name in _APPROXIMATED, name in _EXACT_ON_WHOLE_NUMBERS
        return [self._move(x, ulps, *kinds) for x in results]

    def _move(
        self, x: jax.Array, ulps: int, absolute: bool = False, whole: bool = False
    ) -> jax.Array:
        dtype = getattr(x, "dtype", None)
        if (
            not isinstance(dtype, np.dtype)
            or not dtypes.is_inexact(dtype)
            or not x.size
            or dtype == jax.dtypes.float0
        ):
            return x
        salt = self._seed + np.uint32(next(self._count) * 0x27D4EB2F % 2**32)
        with jax.numpy_dtype_promotion("standard"):
            return _moved(x, salt, self._extreme, ulps, absolute, whole)


def _loses_nothing(cast: JaxprEqn) -> bool:
    old, new = (physical(var.aval)[1] for var in (cast.invars[0], cast.outvars[0]))
    return old == new or old.itemsize < new.itemsize or (new.itemsize >= 4 and old.kind in "iu")
