"""Importing the run-time checks of checkify and Equinox as `check` nodes."""

import inspect
from collections.abc import Mapping, Sequence

import jax
import numpy as np
from jax.extend.core import JaxprEqn

from jax2tf.frontend import compat
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Value


def _add_check(b: Builder, failed: Value, code: Value, messages: Mapping[int, str]) -> None:
    """Add a node that fails with `messages[code]` if any element of `failed` is true."""
    if failed.const is not None and not failed.const.any():
        return
    if failed.shape:  # Under vmap.
        axes = tuple(range(failed.ndim))
        code = b.op("select", failed, b.broadcast(code, failed.shape), b.constant(0, code.dtype))
        code = b.op("reduce_max", code, shape=(), axes=axes)
        failed = b.op("reduce_or", failed, shape=(), axes=axes)
    operands = [failed, b.convert(code, np.dtype(np.int32))]
    b.add("check", operands, [], {"messages": tuple(messages.items())}, effect=True)


def import_checkify(b: Builder, params: compat.Params, operands: Sequence[Value]) -> None:
    if not params["debug"]:  # Such a check does nothing outside `checkify`.
        for parts in compat.checkify_parts(jax.tree.unflatten(params["err_tree"], operands)):
            _add_check(b, *parts)


def _equinox_callback(equation: JaxprEqn) -> tuple[JaxprEqn, Sequence[str]] | None:
    """If the equation is an `eqx.error_if`, return its callback's equation and its messages.

    That function traces to a `cond`, one branch of which calls back into Python to raise.
    """
    if equation.primitive.name != "cond" or len(equation.params["branches"]) != 2:
        return None
    for inner in equation.params["branches"][1].eqns:
        function = getattr(inner.params.get("callback"), "callback_func", None)
        if function and getattr(function, "__module__", None) == "equinox._errors":
            return inner, inspect.getclosurevars(function).nonlocals.get("msgs", ())
    return None


def is_equinox_check(equation: JaxprEqn) -> bool:
    return _equinox_callback(equation) is not None


def import_equinox(b: Builder, equation: JaxprEqn, operands: Sequence[Value]) -> None:
    found = _equinox_callback(equation)
    assert found is not None
    (callback, messages), (branch, *arguments) = found, operands
    (index,) = callback.invars
    given = dict(zip(map(id, equation.params["branches"][1].jaxpr.invars), arguments))
    code = given.get(id(index)) or b.constant(getattr(index, "val", 0), np.int32)
    _add_check(b, b.op("ne", branch, b.constant(0, branch.dtype)), code, dict(enumerate(messages)))
