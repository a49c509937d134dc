"""Native mode: a graph of one node, which holds the whole function as StableHLO."""

from collections.abc import Sequence
from dataclasses import dataclass

import jax
from jax.extend.core import JaxprEqn

from jax2tf.backends.tensorflow.stablehlo import JaxFunction, Specs, export_module
from jax2tf.backends.tensorflow.targets import XLA
from jax2tf.errors import Obstacle, UnsupportedError
from jax2tf.frontend import compat, notices
from jax2tf.frontend.importer import physical, physical_array
from jax2tf.frontend.source import Source
from jax2tf.frontend.unsupported import UNSUPPORTED_PRIMITIVES
from jax2tf.ir.builder import Builder
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS
from jax2tf.ir.graph import Graph
from jax2tf.ir.ops import CALL_TF

_NAME = "native serialization"


@dataclass(frozen=True)
class NativeOptions:
    platforms: tuple[str, ...] | None
    disabled_checks: tuple[jax.export.DisabledSafetyCheck, ...]

    def export(self, function: JaxFunction, specs: Specs) -> jax.export.Exported:
        return export_module(function, specs, XLA, self.platforms, self.disabled_checks)


def calls_tensorflow(jaxpr: compat.Jaxpr) -> bool:
    """Whether the function uses `call_tf`, whose ops and variables StableHLO cannot hold."""
    return any(equation.primitive.name == CALL_TF for equation in compat.equations(jaxpr))


def _source(path: Sequence[JaxprEqn]) -> str:
    source = None
    for equation in path:
        source = Source.of(equation, source)
    return str(source)


def _obstacles(jaxpr: compat.Jaxpr, options: NativeOptions) -> list[Obstacle]:
    allowed = {check.is_custom_call() for check in options.disabled_checks}
    return [
        Obstacle(name, _source(path), UNSUPPORTED_PRIMITIVES[name])
        for path in compat.paths(jaxpr)
        if (name := path[-1].primitive.name) in UNSUPPORTED_PRIMITIVES
        and not USERS_DECOMPOSITIONS[name]
        and path[-1].params.get("target_name", "") not in allowed
    ]


def _find_obstacle(jaxpr: compat.Jaxpr, options: NativeOptions, error: Exception) -> Obstacle:
    """Find the equation that cannot be exported, by trying one of each primitive alone."""
    reason = str(error).strip().split("\n")[0]
    for name, path in {p[-1].primitive.name: p for p in compat.paths(jaxpr)}.items():
        equation = path[-1]
        if any("jaxpr" in key or key == "branches" for key in equation.params):
            continue
        try:
            options.export(
                lambda *args, e=equation: compat.bind(e.primitive, args, e.params),
                [var.aval for var in equation.invars],
            )
        except Exception as own:
            if str(own).strip().split("\n")[0] == reason:
                return Obstacle(name, _source(path), reason)
    return Obstacle("the function", "", reason)


def native_graph(jaxpr: compat.Jaxpr, options: NativeOptions) -> Graph:
    """A graph of one `call_module` node. Raises UnsupportedError if JAX cannot export it."""
    jaxpr = compat.plain_arrays_only(jaxpr)
    if obstacles := _obstacles(jaxpr, options):
        raise UnsupportedError(_NAME, obstacles)
    for path in compat.paths(jaxpr):
        if path[-1].primitive.name == "debug_print":
            message = f"jax.debug.print at {_source(path)} is left out: StableHLO cannot print"
            notices.warn(message)

    def on_tensors(*data: jax.Array) -> list[jax.Array]:
        args = [
            jax.random.wrap_key_data(x, impl=impl) if (impl := compat.key_impl(aval)) else x
            for x, aval in zip(data, jaxpr.in_avals)
        ]
        return list(map(physical_array, compat.evaluate(jaxpr, *args), jaxpr.out_avals))

    builder = Builder()
    inputs = [builder.input(*physical(aval)) for aval in jaxpr.in_avals]
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in inputs]
    try:
        exported = options.export(jax.jit(on_tensors, **compat.outer_shardings(jaxpr)), specs)
    except (NotImplementedError, ValueError) as error:
        raise UnsupportedError(_NAME, [_find_obstacle(jaxpr, options, error)]) from error
    params = {"exported": exported}
    outputs = builder.add("call_module", inputs, map(physical, jaxpr.out_avals), params)
    return builder.finish(inputs, outputs)
