"""Rewriting a jaxpr so that it computes in float32 what it computed in bfloat16 or float16."""

import functools
from collections.abc import Iterator

import jax
import numpy as np
from jax._src import core
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from jax2tf.dtypes import FLOAT32, HALVES
from jax2tf.frontend.compat import JaxObject, Jaxpr


def is_half(x: object) -> bool:
    return getattr(x, "dtype", None) in HALVES


def widened(x: JaxObject) -> JaxObject:
    """The array in float32, if it has 16-bit floats."""
    return x.astype(FLOAT32) if is_half(x) else x


def in_float32(jaxpr: Jaxpr) -> Jaxpr:
    """The same equations, with float32 for every 16-bit float, inputs and outputs included."""
    if not isinstance(jaxpr, core.Jaxpr):
        return ClosedJaxpr(in_float32(jaxpr.jaxpr), jaxpr.consts)

    @functools.cache
    def variable(old: JaxObject) -> JaxObject:
        return type(old)(old.aval.update(dtype=FLOAT32))

    def atom(old: JaxObject) -> JaxObject:
        if not is_half(old.aval):
            return old
        if isinstance(old, Literal):
            return Literal(np.asarray(old.val, FLOAT32), old.aval.update(dtype=FLOAT32))
        return variable(old)

    def equations(old: JaxprEqn) -> Iterator[JaxprEqn]:
        inputs, outputs = list(map(atom, old.invars)), list(map(atom, old.outvars))
        if old.primitive.name != "bitcast_convert_type":
            params = {name: _param(value) for name, value in old.params.items()}
            yield old.replace(invars=inputs, outvars=outputs, params=params)
            return
        # The bits are those of the narrow type.
        before, after = (core.Var(x.aval) for x in (*old.invars, *old.outvars))
        yield _cast(inputs[0], before)
        yield old.replace(invars=[before], outvars=[after])
        yield _cast(after, outputs[0])

    # Constants may be weights, so they stay narrow, and are cast.
    casts = [_cast(x, variable(x)) for x in jaxpr.constvars if is_half(x.aval)]
    sides = {x: list(map(atom, getattr(jaxpr, x))) for x in ("invars", "outvars")}
    return jaxpr.replace(eqns=casts + [x for old in jaxpr.eqns for x in equations(old)], **sides)


def _param(value: object) -> object:
    if isinstance(value, core.Jaxpr | ClosedJaxpr):
        return in_float32(value)
    if isinstance(value, np.dtype):
        return FLOAT32 if value in HALVES else value
    return tuple(map(_param, value)) if type(value) is tuple else value


def _cast(x: JaxObject, y: JaxObject) -> JaxprEqn:
    other = jax.ShapeDtypeStruct((), np.int8 if y.aval.dtype == bool else bool)
    (cast,) = jax.make_jaxpr(lambda z: z.astype(y.aval.dtype))(other).eqns
    return cast.replace(invars=[x], outvars=[y])
