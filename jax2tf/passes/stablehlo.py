"""Part of a program, or all of it, as one StableHLO module that TensorFlow's XLA can compile."""

import functools
import re
from collections.abc import Callable, Sequence
from contextvars import ContextVar
from typing import Any

import jax
import numpy as np
from jax.interpreters import mlir

from jax2tf import dims, dtypes
from jax2tf.decompose import nan_safe
from jax2tf.frontend import compat
from jax2tf.frontend.importer import meaningful_params, physical
from jax2tf.ir.builder import Builder
from jax2tf.ir.graph import Node, Value
from jax2tf.registry import DECOMPOSITIONS
from jax2tf.targets import XLA

# JAX lowers these to LAPACK or cuSOLVER calls, for which TensorFlow's XLA has no handlers.
_LIBRARY_CALLS = """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu
    lu_pivots_to_permutation ormqr qr schur spsolve svd symmetric_product triangular_solve
    tridiagonal tridiagonal_solve"""
_KNOWN_CUSTOM_CALL = re.compile(
    r"Sharding|SPMD\w+|xla\.sdy\..*|shape_assertion|(stablehlo|mhlo)\..*|ApproxTopK|tpu_custom_call"
    r"|tf\.call_tf_function|annotate_device_placement|LayoutConstraint|__gpu\$xla\.gpu\.triton"
)


def _from_decomposition(primitive: Any) -> Callable[..., Any]:
    def meaning(*args: jax.Array, **params: Any) -> list[jax.Array]:
        params = meaningful_params(primitive.name, params)
        node = Node(primitive.name, [Value(*physical(x)) for x in args], params, [])
        for handler in DECOMPOSITIONS[primitive.name]:
            if handler.applies(node, XLA):
                with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                    results = handler.function(*args, **params)
                if results is not NotImplemented:
                    return jax.tree.leaves(results)
        raise NotImplementedError(f"{primitive.name} has no form that TensorFlow's XLA can run")

    return mlir.lower_fun(meaning, multiple_results=True)


def _keeping_nan(primitive: Any, function: Callable[..., Any]) -> Callable[..., Any]:
    guarded = mlir.lower_fun(function, multiple_results=False)

    def lower(ctx: Any, *args: Any, **params: Any) -> Any:
        if dtypes.is_float(ctx.avals_out[0].dtype):
            return guarded(ctx, *args, **meaningful_params(primitive.name, params))
        return compat.own_lowering(primitive)(ctx, *args, **params)  # type: ignore[misc]

    return lower


# Lowerings that the package's own primitives have inside an export.
EXPORT_LOWERINGS: dict[Any, Callable[..., Any]] = {}
# The TensorFlow functions that the module under construction calls, by index.
CALLED_FUNCTIONS: ContextVar[list[Any]] = ContextVar("called_functions")


@functools.cache
def _overrides() -> tuple[tuple[Any, Callable[..., Any]], ...]:
    named = compat.primitives_by_name()
    library = [named[name] for name in _LIBRARY_CALLS.split() if name in named]
    return (
        *((primitive, _from_decomposition(primitive)) for primitive in library),
        *((named[name], _keeping_nan(named[name], f)) for name, f in nan_safe.FORMS.items()),
        (named["debug_print"], compat.lower_to_nothing),
    )


def export_module(
    function: Callable[..., Any],
    specs: Sequence[Any],
    *,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[Any] = (),
) -> jax.export.Exported:
    """Raises NotImplementedError where the module would save, and then fail when called."""
    own_checks = [jax.export.DisabledSafetyCheck.custom_call("tf.call_tf_function")]
    exported = jax.export.export(
        function if hasattr(function, "lower") else jax.jit(function),  # type: ignore[arg-type]
        platforms=platforms,
        disabled_checks=[*disabled_checks, *own_checks],
        _override_lowering_rules=(*_overrides(), *EXPORT_LOWERINGS.items()),
    )(*specs)
    allowed = {check.is_custom_call() for check in disabled_checks}
    for name in compat.custom_call_targets(exported):
        if name not in allowed and not _KNOWN_CUSTOM_CALL.fullmatch(name):
            raise NotImplementedError(
                f"it lowers to the custom call '{name}', which TensorFlow cannot run; "
                "write it with other JAX operations"
            )
    return exported


def call_module(
    b: Builder, function: Callable[..., Any], inputs: Sequence[Value], outputs: Sequence[Value]
) -> list[Value]:
    """One equation as StableHLO."""
    free = [dim for value in (*inputs, *outputs) for dim in value.shape if not dims.is_static(dim)]
    # The module reads each free dimension from the shape of an empty extra operand.
    sizes = [jax.export.symbolic_shape(name, scope=free[0].scope) for name in dims.variables(free)]
    operands = [*inputs, *(b.broadcast(b.constant(0, np.int32), (0, *size)) for size in sizes)]
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
    try:
        exported = export_module(lambda *args: function(*args[: len(inputs)]), specs)
    except Exception as error:
        raise NotImplementedError(str(error).strip().split("\n")[0]) from error
    results = [(value.shape, value.dtype) for value in outputs]
    return b.add("call_module", operands, results, {"exported": exported})
