"""From a jaxpr to our graph. Calls are inlined, and typed keys become their uint32 data."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.errors import InconclusiveDimensionOperation
from jax.extend.core import JaxprEqn, Literal, Var
from jax.typing import ArrayLike

from jax2tf import dims, dtypes
from jax2tf.errors import InputError
from jax2tf.frontend import checks, compat, trace_errors
from jax2tf.frontend.compat_random import PRNGImpl
from jax2tf.frontend.kernel import kernel_p
from jax2tf.frontend.source import Source
from jax2tf.frontend.trees import Function, Tree
from jax2tf.ir.builder import Builder, TensorType, types_of
from jax2tf.ir.graph import Graph, Value, prune

# Primitives that only call a jaxpr.
CALLS = {
    *("jit", "call", "closed_call", "eval_jaxpr", "xla_metadata_call", "composite", "remat2"),
    *("remat_opt", "custom_jvp_call", "custom_vjp_call", "custom_vmap_call", "custom_partitioning"),
}
# Primitives that are imported by their structure, and need no rule or decomposition.
STRUCTURAL = {*CALLS, "cond", "while", "scan", "shard_map", "custom_linear_solve", "linear_call"}
# Hints about placement and accuracy, which do not change what a primitive means.
_HINTS = {"sharding", "out_sharding", "weak_type", "accuracy", "precision", "_input_dtype"}
_MAX_NESTING = 48
_KEY_CASTS = {"random_wrap", "random_unwrap", "random_clone"}


def called_jaxpr(equation: JaxprEqn) -> compat.Jaxpr:
    """The jaxpr that an equation of one of the `CALLS` calls."""
    keys = ("jaxpr", "call_jaxpr", "call", "fwd_jaxpr")
    return next(equation.params[key] for key in keys if key in equation.params)


def physical(aval: compat.Aval) -> TensorType:
    """The shape and dtype of the tensor that holds an array of this type."""
    if not hasattr(aval, "dtype"):
        return (), dtypes.BOOL  # A token, which carries no data.
    shape = tuple(int(dim) if isinstance(dim, np.integer) else dim for dim in aval.shape)
    if impl := compat.key_impl(aval):
        return (*shape, *impl.key_shape), dtypes.UINT32
    return shape, dtypes.BOOL if aval.dtype == jax.dtypes.float0 else np.dtype(aval.dtype)


def physical_array(data: Tree, aval: compat.Aval) -> Tree:
    """The array as the graph holds it: typed keys as their uint32 data, and float0 as False."""
    if compat.key_impl(aval):
        with jax.ensure_compile_time_eval():
            return jax.random.key_data(data)
    return np.zeros(aval.shape, bool) if aval.dtype == jax.dtypes.float0 else data


def meaningful_params(name: str, params: dict[str, object]) -> dict[str, object]:
    """An equation's parameters as rules and decompositions receive them."""
    keep = {"precision"} if name in ("dot_general", "conv_general_dilated") else set()
    return {
        key: _with_python_ints(value)
        for key, value in params.items()
        if key in keep or key not in _HINTS
    }


def _with_python_ints(value: object) -> object:
    """Replace NumPy's integers by Python's: JAX takes both as an axis, and TensorFlow may not."""
    if type(value) is tuple:
        return tuple(map(_with_python_ints, value))
    return int(value) if isinstance(value, np.integer) else value


def import_jaxpr(jaxpr: compat.Jaxpr) -> Graph:
    """Translate a jaxpr to a graph, in which each node has the user's source line."""
    builder = Builder()
    try:
        jaxpr = compat.plain_arrays_only(jaxpr)
    except InconclusiveDimensionOperation as error:  # JAX traces parts of jax.numpy only now.
        names = dims.variables(n for aval in jaxpr.in_avals for n in physical(aval)[0])
        raise trace_errors.needs_fixed_sizes(error, names) from error
    inputs = [builder.input(*physical(aval)) for aval in jaxpr.in_avals]
    return prune(builder.finish(inputs, inline_jaxpr(builder, jaxpr, inputs, locate=True)))


def trace(
    function: Function, operands: Sequence[Value], results: Sequence[Value] = ()
) -> compat.Jaxpr:
    """Trace one of our own functions on arrays like `operands`, whatever the user's settings.

    If JAX cannot prove that a product of the dynamic sizes of `operands` or `results` is at least
    0, it is told so and the function is traced again.
    """
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]

    def attempt() -> compat.Jaxpr:
        with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
            return compat.plain_arrays_only(jax.make_jaxpr(lambda *args: function(*args))(*specs))

    try:
        return attempt()
    except InconclusiveDimensionOperation:
        if not (counts := dims.unproven_sizes(x.shape for x in (*operands, *results))):
            raise
    with compat.assuming_non_negative(counts):
        return attempt()


class _Declined(Exception):
    pass


def trace_unless_declined(
    function: Function, operands: Sequence[Value], results: Sequence[Value]
) -> compat.Jaxpr | None:
    """Like `trace`, but return None if the function returns NotImplemented."""

    def declining(*arrays: jax.Array) -> Tree:
        if (returned := function(*arrays)) is NotImplemented:
            raise _Declined
        return returned

    try:
        return trace(declining, operands, results)
    except _Declined:
        return None


def inline_jaxpr(
    builder: Builder, jaxpr: compat.Jaxpr, arguments: Sequence[Value], *, locate: bool = False
) -> list[Value]:
    """Add a jaxpr's equations to `builder`, and return its outputs.

    With `locate`, each node gets its equation's source line; otherwise the builder's current one.
    """
    jaxpr = compat.closed(jaxpr)

    def constant(data: object, aval: compat.Aval) -> Value:
        if isinstance(data, jax.core.Tracer):
            raise jax.errors.TracerArrayConversionError(data)
        return builder.constant(physical_array(data, aval), physical(aval)[1], shared=True)

    def read(atom: Var | Literal) -> Value:
        return constant(atom.val, atom.aval) if isinstance(atom, Literal) else values[atom]

    body = jaxpr.jaxpr
    values = {var: constant(data, var.aval) for var, data in zip(body.constvars, jaxpr.consts)}
    values.update(zip([*body.constvars[len(jaxpr.consts) :], *body.invars], arguments, strict=True))
    caller = builder.source
    for equation in body.eqns:
        if locate:
            builder.source = Source.of(equation, caller if isinstance(caller, Source) else None)
        results = _import_equation(builder, equation, list(map(read, equation.invars)), locate)
        values.update(zip(equation.outvars, results, strict=True))
    builder.source = caller
    return list(map(read, body.outvars))


def _import_equation(
    b: Builder, equation: JaxprEqn, args: list[Value], locate: bool
) -> list[Value]:
    """Inline a call, or turn control flow into a node with regions, or add a plain node."""
    name, params = equation.primitive.name, equation.params
    results = [physical(var.aval) for var in equation.outvars]

    def call(jaxpr: compat.Jaxpr, operands: Sequence[Value]) -> list[Value]:
        return inline_jaxpr(b, jaxpr, operands, locate=locate)

    def region(jaxpr: compat.Jaxpr, captured: Sequence[Value]) -> Graph:
        if b.depth >= _MAX_NESTING:
            raise InputError(
                f"loops and branches are nested more than {_MAX_NESTING} deep at "
                f"{b.source}; write a chain of conditions as one lax.switch or jnp.select"
            )
        inputs = [physical(aval) for aval in jaxpr.in_avals[len(captured) :]]
        return b.region(
            inputs, lambda inner, own: inline_jaxpr(inner, jaxpr, [*captured, *own], locate=locate)
        )

    if equation.primitive is kernel_p:
        return b.add(params["name"], args, results, dict(params["params"]))
    if name == "jit":
        outputs = call(params["jaxpr"], _add_shardings(b, args, params["in_shardings"]))
        return _add_shardings(b, outputs, params["out_shardings"])
    if name in CALLS:
        return call(called_jaxpr(equation), args)
    if name == "sharding_constraint":
        return _add_shardings(b, args, [params["sharding"]])
    if name == "shard_map" and params["mesh"].size == 1:
        return call(params["jaxpr"], args)
    if name == "linear_call":
        return call(params["callee"], args)
    if name == "custom_linear_solve":
        lengths = params["const_lengths"]
        start = lengths.matvec + lengths.vecmat
        operands = args[start : start + lengths.solve] + args[sum(lengths) :]
        return call(params["jaxprs"].solve, operands)
    if name == "check":
        checks.import_checkify(b, params, args)
        return []
    if checks.is_equinox_check(equation):
        checks.import_equinox(b, equation, args)
        return call(params["branches"][0], args[1:])
    if name == "cond" and (platforms := params.get("branches_platforms")):
        # Every branch computes the same thing; the default one uses no platform's custom calls.
        default = [i for i, names in enumerate(platforms) if names is None]
        on_cpu = [i for i, names in enumerate(platforms) if names and "cpu" in names]
        return call(params["branches"][(on_cpu or default or [0])[0]], args[1:])
    if name == "cond":
        return b.add(name, args[:1], results, {}, [region(j, args[1:]) for j in params["branches"]])
    if name == "while":
        split, carried = params["cond_nconsts"], params["cond_nconsts"] + params["body_nconsts"]
        regions = [
            region(params["cond_jaxpr"], args[:split]),
            region(params["body_jaxpr"], args[split:carried]),
        ]
        if regions[0].outputs[0].shape:
            regions = _loop_until_all_finish(b, *regions)
        return b.add(name, args[carried:], results, {}, regions)
    if name == "scan":
        captured, carried = compat.scan_layout(equation)
        layout = {"length": params["length"], "reverse": params["reverse"], "num_carry": carried}
        body = region(params["jaxpr"], args[:captured])
        return b.add(name, args[captured:], results, layout, [body])
    if name == "call_hi_primitive":  # Inside a call that hid it from `plain_arrays_only`.
        alone = jax.make_jaxpr(_BoundPrimitive(equation))(*(var.aval for var in equation.invars))
        return inline_jaxpr(b, compat.plain_arrays_only(alone), args)
    return args if name in _KEY_CASTS else _import_primitive(b, equation, args, locate)


def _import_primitive(
    b: Builder, equation: JaxprEqn, args: list[Value], locate: bool
) -> list[Value]:
    """Add a primitive without inner structure as a node of its name."""
    name = equation.primitive.name
    params = meaningful_params(name, equation.params)
    impls = [compat.key_impl(var.aval) for var in equation.invars]
    if impl := next(filter(None, impls), None):
        if name.startswith(("random_", "raw_bits")):
            params["impl"] = impl
        elif equation.outvars:
            return inline_jaxpr(b, trace(_on_key_data(equation, impls), args), args, locate=locate)
    results = [physical(var.aval) for var in equation.outvars]
    effect = name == "rng_uniform" or (bool(equation.effects) and not _is_collective(params))
    return b.add(name, args, results, params, effect=effect, primitive=_BoundPrimitive(equation))


def _loop_until_all_finish(b: Builder, condition: Graph, body: Graph) -> list[Graph]:
    """The condition and body of a `while` under `vmap`, whose predicate is one for each example.

    The new loop runs while any example does, and finished examples keep their values.
    """

    def any_running(b: Builder, state: list[Value]) -> list[Value]:
        (running,) = b.inline(condition, state)
        return [b.op("reduce_or", running, shape=(), axes=tuple(range(running.ndim)))]

    def step(b: Builder, state: list[Value]) -> list[Value]:
        (running,) = b.inline(condition, state)
        masks = [b.reshape(running, running.shape + (1,) * (x.ndim - running.ndim)) for x in state]
        return [b.op("select", *choice) for choice in zip(masks, b.inline(body, state), state)]

    types = types_of(body.inputs)
    return [b.region(types, any_running), b.region(types, step)]


class _BoundPrimitive:
    """JAX's primitive with all of an equation's parameters, so that it can be applied again."""

    __slots__ = ("_key_impls", "params", "primitive")

    def __init__(self, equation: JaxprEqn) -> None:
        self.primitive, self.params = equation.primitive, equation.params
        self._key_impls = [compat.key_impl(var.aval) for var in equation.invars]

    def __call__(self, *args: ArrayLike) -> list[jax.Array]:
        return compat.bind(self.primitive, args, self.params)

    def on_data(self, *arrays: jax.Array) -> list[jax.Array]:
        """Apply it to arrays in which typed keys are their uint32 data."""
        pairs = zip(arrays, self._key_impls, strict=True)
        return self(*(jax.random.wrap_key_data(x, impl=impl) if impl else x for x, impl in pairs))


def _is_collective(params: dict[str, object]) -> bool:
    return "axis_name" in params or "axis_index_groups" in params or "axes" in params


def _add_shardings(b: Builder, values: list[Value], shardings: Sequence[object]) -> list[Value]:
    annotated = []
    for value, sharding in zip(values, shardings, strict=True):
        hlo = compat.hlo_sharding(sharding, value.ndim)
        annotated.append(value if hlo is None else b.op("sharding_constraint", value, sharding=hlo))
    return annotated


def _on_key_data(equation: JaxprEqn, impls: list[PRNGImpl | None]) -> Function:
    """An operation that moves or compares keys, as the same operation on each word of them."""
    name, params = equation.primitive.name, dict(equation.params)
    if params.get("fill_value") is not None:
        params["fill_value"] = np.iinfo(np.uint32).max

    def apply(*data: jax.Array) -> list[jax.Array]:
        results = jax.vmap(
            lambda *words: compat.bind(equation.primitive, words, params),
            in_axes=tuple(-1 if impl else None for impl in impls),
            out_axes=-1,
        )(*data)
        if name in ("eq", "ne"):
            return [(jnp.all if name == "eq" else jnp.any)(results[0], axis=-1)]
        return [
            result if compat.key_impl(var.aval) else result[..., 0]
            for result, var in zip(results, equation.outvars)
        ]

    return apply


def trace_flat(function: Function, specs: Sequence[Tree]) -> tuple[compat.Jaxpr, Tree]:
    """Trace `function(*specs)` afresh, and return its jaxpr with the shapes of its results."""
    # JAX would otherwise reuse an earlier trace, with what the function closed over back then.
    return jax.make_jaxpr(lambda *args: function(*args), return_shape=True)(*specs)
