"""Applying JAX's primitives with other rounding errors, as another right runtime might."""

import itertools
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.extend.core import JaxprEqn

from jax2tf import dtypes
from jax2tf.exporting.verify.interpreter import Arrays, apply
from jax2tf.exporting.verify.tolerances import MOVES
from jax2tf.frontend import checks
from jax2tf.frontend.importer import physical
from jax2tf.frontend.trees import Tree


def _names(text: str) -> frozenset[str]:
    return frozenset(text.split())


_EXACT = MOVES | _names(
    """abs neg sign max min clamp floor ceil round eq ne lt le gt ge lt_to le_to is_finite iota
    real imag complex conj reduce_max reduce_min reduce_window_max reduce_window_min cummax cummin
    argmax argmin sort top_k scatter bitcast_convert_type nextafter optimization_barrier reshard
    check debug_callback debug_print"""
)
_EXACT_ON_INTEGERS = _names("add add_any sub mul")
# Kernels approximate these to within a rounding error of 1, which is much for a result near 0.
_APPROXIMATED = _names(
    """tanh logistic erf erfc erf_inv sin cos tan asin acos atan atan2 sinh asinh acosh atanh log
    log2 log1p expm1 lgamma digamma igamma igammac regularized_incomplete_beta"""
)
_ELEMENTWISE = (
    _EXACT_ON_INTEGERS
    | _APPROXIMATED
    | _names("div exp exp2 pow integer_pow square sqrt rsqrt cbrt convert_element_type")
)
# In units of the last place. Sums and factorisations round many times, in an order of their own.
_ULPS_ELEMENTWISE, _ULPS_OTHER = 4, 32
_LARGEST_KEPT_INTEGER = 4096


def _uniform(shape: tuple[int, ...], salt: jax.Array) -> jax.Array:
    """Noise between -1 and 1: a hash of each index, which compiles far sooner than a generator."""
    bits = lax.iota(np.uint32, int(np.prod(shape))).reshape(shape) * np.uint32(0x9E3779B9) + salt
    for shift, factor in ((16, 0x85EBCA6B), (13, 0xC2B2AE35)):
        bits = (bits ^ (bits >> np.uint32(shift))) * np.uint32(factor)
    return lax.bitcast_convert_type(bits, np.int32).astype(np.float32) / np.float32(2**31)


@jax.jit(static_argnums=(3, 4, 5))
def _add_noise(
    x: jax.Array,
    salt: jax.Array,
    extreme: jax.Array,
    ulps: int,
    absolute: bool,
    keep_integers: bool,
) -> jax.Array:
    """Move each element by up to `ulps` units in the last place; with `absolute`, of 1 as well."""
    limits, is_narrow = jnp.finfo(x.dtype), x.dtype.itemsize < 4
    wide = x.astype(np.float32) if is_narrow else x
    noise = _uniform(x.shape, salt)
    if x.dtype.kind == "c":
        noise = lax.complex(noise, _uniform(x.shape, ~salt))
    size = abs(wide) + float(limits.tiny) + (extreme if absolute else 0)
    moved = (wide + size * noise * float(limits.eps) * (1 if is_narrow else ulps)).astype(x.dtype)
    stays = ~jnp.isfinite(moved)
    if keep_integers and not is_narrow and x.dtype.kind != "c":  # Such as a loop's counter.
        stays |= (x == jnp.round(x)) & (abs(x) <= _LARGEST_KEPT_INTEGER)
    kept = jnp.where(extreme & ~(jnp.isnan(x) & (abs(noise) > 0.5)), jnp.nan_to_num(x), x)
    # The sign of NaN, by which `top_k` orders it, is the platform's choice.
    if x.dtype.kind != "c":
        kept = jnp.where(jnp.isnan(kept), jnp.copysign(np.nan, noise).astype(x.dtype), kept)
    return jnp.where(stays, kept, moved)


class Noise(NamedTuple):
    """The arguments of `NoisyRounding`."""

    seed: int
    extreme: bool = False


class NoisyRounding:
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
        ulps = _ULPS_ELEMENTWISE if name in _ELEMENTWISE else _ULPS_OTHER
        if name not in _ELEMENTWISE:  # Terms may cancel inside.
            operands = [self._perturb(x, ulps) for x in operands]
        results = apply(equation, operands)
        if name == "convert_element_type" and _is_exact_cast(equation):
            return results
        kinds = name in _APPROXIMATED, name in _EXACT_ON_INTEGERS
        return [self._perturb(x, ulps, *kinds) for x in results]

    def _perturb(
        self, x: Tree, ulps: int, absolute: bool = False, keep_integers: bool = False
    ) -> Tree:
        dtype = getattr(x, "dtype", None)
        is_float = isinstance(dtype, np.dtype) and dtypes.is_inexact(dtype)
        if not is_float or dtype == jax.dtypes.float0 or not x.size:
            return x
        salt = self._seed + np.uint32(next(self._count) * 0x27D4EB2F % 2**32)
        with jax.numpy_dtype_promotion("standard"):
            return _add_noise(x, salt, self._extreme, ulps, absolute, keep_integers)


def _is_exact_cast(cast: JaxprEqn) -> bool:
    old, new = (physical(var.aval)[1] for var in (cast.invars[0], cast.outvars[0]))
    return old == new or old.itemsize < new.itemsize or (new.itemsize >= 4 and old.kind in "iu")
