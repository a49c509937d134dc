"""Everything that reaches into `jax._src`, or differs between JAX versions."""

import contextlib
import inspect
import linecache
import re
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, cast  # noqa: TID251

import jax
from jax._src import config, core, dispatch
from jax._src.interpreters import mlir, partial_eval
from jax._src.lib import _jax
from jax._src.state import discharge
from jax._src.state.types import AbstractRef, AccumEffect, WriteEffect
from jax.extend.core import ClosedJaxpr, JaxprEqn, Primitive, jaxpr_as_fun
from jax.typing import ArrayLike

from jax2tf.dims import Dim
from jax2tf.errors import InputError
from jax2tf.frontend.compat_random import PRNGImpl
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Function, Tree

# One of JAX's objects that has no public type, or not the same one in every version.
JaxObject = Any
Jaxpr = JaxObject  # Open or closed: JAX 0.12 no longer tells them apart.
Aval = JaxObject
HloSharding = JaxObject
Params = dict[str, JaxObject]  # An equation's.
_Shardings = list[HloSharding | None]
CALLBACK_LOGGER = "jax._src.callback"


def trace_settings() -> Hashable:
    """JAX's settings that change what a function traces to."""
    return tuple(config.trace_context())


def x64_is_on() -> bool:
    return bool(config.enable_x64.value)


def shardy_is_on() -> bool:
    return bool(config.use_shardy_partitioner.value)


def closed(jaxpr: Jaxpr) -> Jaxpr:
    return jaxpr if hasattr(jaxpr, "consts") else ClosedJaxpr(jaxpr, ())


def paths(jaxpr: Jaxpr) -> Iterator[tuple[JaxprEqn, ...]]:
    """Yield every equation at any depth, as the tuple of its enclosing equations and itself."""
    for equation in jaxpr.eqns:
        yield (equation,)
        for inner in core.jaxprs_in_params(equation.params):
            yield from ((equation, *path) for path in paths(inner))


def equations(jaxpr: Jaxpr) -> Iterator[JaxprEqn]:
    """Yield every equation at any depth."""
    return (path[-1] for path in paths(jaxpr))


def substitute(jaxpr: Jaxpr, replacement: Callable[[JaxprEqn], Function | None]) -> Jaxpr:
    """Replace each equation, at any depth, for which `replacement` gives a function."""

    def param(value: object) -> object:
        if isinstance(value, core.Jaxpr | ClosedJaxpr):
            return substitute(value, replacement)
        return tuple(map(param, value)) if type(value) is tuple else value

    def replaced(equation: JaxprEqn) -> JaxObject:
        if (function := replacement(equation)) is None:
            return equation.replace(params={k: param(v) for k, v in equation.params.items()})
        (call,) = jax.make_jaxpr(jax.jit(function))(*(v.aval for v in equation.invars)).eqns
        return equation.replace(primitive=call.primitive, params=call.params)

    if not any(map(replacement, equations(jaxpr))):
        return jaxpr
    if not isinstance(jaxpr, core.Jaxpr):
        return jaxpr.replace(jaxpr=substitute(jaxpr.jaxpr, replacement))
    return jaxpr.replace(eqns=list(map(replaced, jaxpr.eqns)))


def scan_layout(equation: JaxprEqn) -> tuple[int, int]:
    """How many of a scan's operands are constants, and how many are carried."""
    if "ft_in" not in equation.params:
        return equation.params["num_consts"], equation.params["num_carry"]
    constants, carry, _ = equation.params["ft_in"].unpack()
    return len(constants), len(carry)


def key_impl(aval: object) -> PRNGImpl | None:
    """The generator behind an array of typed keys; None for any other array."""
    return getattr(getattr(aval, "dtype", None), "_impl", None)


def _is_ref(aval: object) -> bool:
    return isinstance(aval, AbstractRef)


def plain_arrays_only(jaxpr: Jaxpr) -> Jaxpr:
    """The same computation without high-level ("hijax") types and without mutable refs."""
    if jaxpr.jaxpr.is_high:
        jaxpr = partial_eval.lower_jaxpr2(jaxpr)
    if any(_is_ref(var.aval) for var in jaxpr.jaxpr.constvars):
        jaxpr = _with_local_refs(jaxpr)
    if any(isinstance(e, core.InternalMutableArrayEffect) for e in jaxpr.effects):
        jaxpr = discharge.discharge_state(jaxpr)
    return jaxpr


def _first_write(jaxpr: Jaxpr) -> str:
    """Where the jaxpr first writes to a closed-over ref, as the end of a sentence."""
    outer = {var for var in jaxpr.jaxpr.constvars if _is_ref(var.aval)}
    for equation in jaxpr.eqns:
        writes = any(isinstance(e, WriteEffect | AccumEffect) for e in equation.effects)
        if writes and any(isinstance(v, core.Var) and v in outer for v in equation.invars):
            place = str(Source.of(equation))
            file, _, line = place.rpartition(":")
            return f", at {place}: {linecache.getline(file, int(line)).strip()}" if place else ""
    return ""


def _with_local_refs(jaxpr: Jaxpr) -> Jaxpr:
    """Copy the refs that the jaxpr closes over into it, so that JAX can discharge them."""
    if any(isinstance(effect, WriteEffect | AccumEffect) for effect in jaxpr.effects):
        raise InputError(
            f"the function writes to a ref that it closes over{_first_write(jaxpr)}; give export "
            "the ref in params, which keeps it as state, or pass its value in and return it"
        )
    refs = [_is_ref(var.aval) for var in jaxpr.jaxpr.constvars]
    with jax.ensure_compile_time_eval():
        values = [c[...] if ref else c for c, ref in zip(jaxpr.consts, refs)]

    def run(*args: ArrayLike) -> list[jax.Array]:
        constants = [jax.new_ref(v) if ref else v for v, ref in zip(values, refs)]
        return core.eval_jaxpr(jaxpr.jaxpr, constants, *args)

    return jax.make_jaxpr(run)(*jaxpr.in_avals)


def evaluate(jaxpr: Jaxpr, *args: ArrayLike) -> list[jax.Array]:
    return list(jaxpr_as_fun(closed(jaxpr))(*args))


def bind(primitive: Primitive, args: Sequence[ArrayLike], params: Params) -> list[jax.Array]:
    """Apply a primitive as its equation would."""
    results = primitive.bind(*args, **primitive.get_bind_params(params))
    return list(results) if primitive.multiple_results else [results]


def default_lowering(primitive: Primitive) -> Function | None:
    """The rule that lowers a primitive to StableHLO on platforms with no rule of their own."""
    entry = mlir._lowerings.get(primitive)
    return entry.rule if entry else None


def lowering_in_jax(primitive: Primitive) -> Function | None:
    """The JAX function that a primitive is lowered through, where it has one."""
    rule = default_lowering(primitive)
    if rule is None or getattr(rule, "__qualname__", "") != "lower_fun.<locals>.f_lowered":
        return None
    return cast(Function, inspect.getclosurevars(rule).nonlocals["fun"])


def hlo_sharding(sharding: object, rank: int) -> HloSharding | None:
    """XLA's form of a sharding, or None where it says nothing or names a single device."""
    if not isinstance(sharding, jax.sharding.Sharding) or sharding.num_devices <= 1:
        return None
    return sharding._to_xla_hlo_sharding(rank)


def primitives_by_name() -> dict[str, Primitive]:
    """Every primitive that JAX can lower, from the modules imported so far."""
    tables = [mlir._lowerings, *mlir._platform_specific_lowerings.values()]
    return {primitive.name: primitive for table in tables for primitive in table}


def lower_to_nothing(
    ctx: mlir.LoweringRuleContext, *args: object, **params: object
) -> list[object]:
    """A lowering rule that drops an effectful primitive and passes its tokens on."""
    ctx.set_tokens_out(ctx.tokens_in)
    return []


def custom_call_targets(exported: jax.export.Exported) -> set[str]:
    with mlir.make_ir_context() as context:
        module = _jax.mlir.deserialize_portable_artifact(exported.mlir_module_serialized, context)
        text = module.operation.get_asm(large_elements_limit=1)
    return set(re.findall(r'custom_call @"?([^"(]+)', text))


def exported_shardings(exported: jax.export.Exported) -> tuple[_Shardings, _Shardings]:
    """XLA's shardings of a module's arguments and results; None for each that has none."""
    inputs = zip(exported._in_named_shardings, exported.in_avals)
    outputs = zip(exported._out_named_shardings, exported.out_avals)
    return (
        [hlo_sharding(sharding, aval.ndim) for sharding, aval in inputs],
        [hlo_sharding(sharding, aval.ndim) for sharding, aval in outputs],
    )


def constraints_of(dim: Dim) -> list[str]:
    """The constraints in a dynamic dimension's scope, in JAX's own spelling."""
    relations = {"GEQ": ">=", "EQ": "=="}
    return [f"{c.e1} {relations[c.cmp.name]} {c.e2}" for c in dim.scope._explicit_constraints]


@contextlib.contextmanager
def assuming_non_negative(sizes: Sequence[Dim]) -> Iterator[None]:
    """Let JAX assume that these dynamic sizes are at least 0.

    They must really be so, since what JAX concludes from that stays in its caches.
    """
    scope = sizes[0].scope
    given = list(scope._explicit_constraints)
    try:
        for size in sizes:
            scope._parse_and_process_explicit_constraint(f"{size} >= 0")
        scope._decision_initial_state = None
        scope._clear_caches()
        yield
    finally:
        scope._explicit_constraints, scope._decision_initial_state = given, None


def outer_shardings(jaxpr: Jaxpr) -> Params:
    """For a function that is one `jit` call, that call's shardings, as arguments for `jax.jit`."""
    if len(jaxpr.eqns) != 1 or (call := jaxpr.eqns[0]).primitive.name != "jit":
        return {}

    def of(
        own: Sequence[object], inner: Sequence[JaxObject], shardings: Sequence[object]
    ) -> list[object]:
        given = {id(v): s for v, s in zip(inner, shardings) if hlo_sharding(s, v.aval.ndim)}
        return [given.get(id(var)) for var in own]

    found = {
        "in_shardings": tuple(of(jaxpr.jaxpr.invars, call.invars, call.params["in_shardings"])),
        "out_shardings": of(jaxpr.jaxpr.outvars, call.outvars, call.params["out_shardings"]),
    }
    return {name: values for name, values in found.items() if any(s is not None for s in values)}


def evaluate_with(
    jaxpr: Jaxpr, consts: Sequence[ArrayLike], args: Sequence[ArrayLike]
) -> list[jax.Array]:
    """Evaluate a jaxpr with `consts` in place of its own constants."""
    return core.eval_jaxpr(jaxpr.jaxpr, consts, *args)


def needed_inputs(jaxpr: Jaxpr, wanted_outputs: Sequence[bool]) -> list[bool]:
    """For each input of the jaxpr, whether one of the wanted outputs depends on it."""
    jaxpr = plain_arrays_only(jaxpr)
    body = partial_eval.convert_constvars_jaxpr(jaxpr.jaxpr)
    needed = partial_eval.dce_jaxpr(body, list(wanted_outputs))[1]
    return needed[len(needed) - len(jaxpr.in_avals) :]


def raising_checks() -> contextlib.AbstractContextManager[None]:
    """Lets `checkify.check` compile without its transformation, and raise when it runs."""
    return cast(contextlib.AbstractContextManager[None], config.xla_runtime_errors(True))


def checkify_parts(error: JaxObject) -> Iterator[tuple[Tree, Tree, dict[int, str]]]:
    """For each kind of check: whether one failed, its code, and the message of each code."""
    templates = {
        code: structure.unflatten([0] * structure.num_leaves)
        for code, structure in error._metadata.items()
    }
    for effect, failed in error._pred.items():
        own = {code: x for code, x in templates.items() if isinstance(x, effect.error_type)}
        yield failed, error._code[effect], {code: _message(x) for code, x in own.items()}


def _message(template: JaxObject) -> str:
    if hasattr(template, "operand_shape"):
        return f"an index is out of bounds for an array of shape {template.operand_shape}"
    return getattr(template, "fmt_string", None) or str(template)


def forget_failed_effects() -> None:
    """Clear a failed check, which JAX would raise again at the next call and at exit."""
    dispatch.runtime_tokens.clear()
