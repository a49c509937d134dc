"""Part of a program, or all of it, as one StableHLO module that TensorFlow's XLA can compile."""

import functools
import re
from collections.abc import Callable, Iterator, Sequence
from typing import TypeAlias

import jax
import numpy as np
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jax2tf import dims, dtypes
from jax2tf.decompose import collectives, decompositions, nan_safe, with_params
from jax2tf.frontend import compat
from jax2tf.frontend.importer import meaningful_params, physical
from jax2tf.frontend.trees import Tree
from jax2tf.ir.builder import Builder, types_of
from jax2tf.ir.extensions import USERS_DECOMPOSITIONS
from jax2tf.ir.graph import Node, Value
from jax2tf.ir.target import Target

# A function of arrays, or a lowering rule.
JaxFunction: TypeAlias = Callable[..., Tree]
Specs: TypeAlias = Sequence[jax.ShapeDtypeStruct | jax.core.AbstractValue]

# JAX lowers these to LAPACK or cuSOLVER calls, for which TensorFlow's XLA has no handlers.
_LIBRARY_CALLS = """
    cholesky cholesky_update eig eigh geqp3 geqrf hessenberg householder_product lu
    lu_pivots_to_permutation ormqr qr schur spsolve svd symmetric_product triangular_solve
    tridiagonal tridiagonal_solve"""
# These have library calls too, beside a lowering that serves every platform.
_SPARSE = ("bcoo_", "bcsr_", "coo_", "csr_")
_EVERY_PLATFORM = ("cpu", "cuda", "rocm", "tpu")
_KNOWN_CUSTOM_CALL = re.compile(
    r"Sharding|SPMD\w+|xla\.sdy\..*|shape_assertion|(stablehlo|mhlo)\..*|ApproxTopK|tpu_custom_call"
    r"|annotate_device_placement|LayoutConstraint|__gpu\$xla\.gpu\.triton"
)


def _lower_by_decomposition(primitive: Primitive, target: Target) -> JaxFunction:
    """A lowering rule that lowers our decomposition of the primitive."""

    def decomposed(
        results: Sequence[ShapedArray], *args: jax.Array, **params: object
    ) -> list[jax.Array]:
        inputs, outputs = ([Value(*physical(x)) for x in side] for side in (args, results))
        node = Node(primitive.name, inputs, meaningful_params(primitive.name, params), outputs)
        for function in decompositions(node, target):
            with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
                values = with_params(function, node, target)(*args)
            if values is not NotImplemented:
                return jax.tree.leaves(values)
        raise NotImplementedError(f"{primitive.name} has no form that TensorFlow's XLA can run")

    def lower(ctx: mlir.LoweringRuleContext, *args: object, **params: object) -> object:
        function = functools.partial(decomposed, ctx.avals_out, **params)
        return mlir.lower_fun(function, multiple_results=True)(ctx, *args)

    return lower


def _overrides_for_program(
    jaxpr: compat.Jaxpr, target: Target
) -> Iterator[tuple[Primitive, JaxFunction]]:
    """Lowerings for the primitives of one program, where JAX's would not run in TensorFlow."""
    equations = list(compat.equations(jaxpr))
    meshes = [e.params["mesh"] for e in equations if e.primitive.name == "shard_map"]
    one_device = all(mesh.size == 1 for mesh in meshes)
    for primitive in dict.fromkeys(equation.primitive for equation in equations):
        is_collective = collectives.DECOMPOSITIONS[primitive.name]
        if USERS_DECOMPOSITIONS[primitive.name] or (one_device and is_collective):
            yield primitive, _lower_by_decomposition(primitive, target)
        elif primitive.name.startswith(_SPARSE) and (rule := compat.default_lowering(primitive)):
            yield primitive, rule


def _lower_keeping_nan(primitive: Primitive, function: JaxFunction) -> JaxFunction:
    """A lowering rule that uses `function` on floats, and JAX's own rule on other dtypes."""
    own = compat.default_lowering(primitive)
    assert own

    def without_calls(*args: jax.Array, **params: object) -> Tree:
        # A call would need the dynamic dimensions, which a window's reducer does not have.
        with jax.disable_jit():
            return function(*args, **params)

    guarded = mlir.lower_fun(without_calls, multiple_results=False)

    def lower(ctx: mlir.LoweringRuleContext, *args: object, **params: object) -> object:
        if dtypes.is_float(ctx.avals_out[0].dtype):
            return guarded(ctx, *args, **meaningful_params(primitive.name, params))
        return own(ctx, *args, **params)

    return lower


@functools.cache
def _overrides_for_target(target: Target) -> tuple[tuple[Primitive, JaxFunction], ...]:
    named = compat.primitives_by_name()
    library = [named[name] for name in _LIBRARY_CALLS.split() if name in named]
    return (
        *((primitive, _lower_by_decomposition(primitive, target)) for primitive in library),
        *((named[name], _lower_keeping_nan(named[name], f)) for name, f in nan_safe.FORMS.items()),
        (named["debug_print"], compat.lower_to_nothing),
    )


def export_module(
    function: JaxFunction,
    specs: Specs,
    target: Target,
    platforms: Sequence[str] | None = None,
    disabled_checks: Sequence[jax.export.DisabledSafetyCheck] = (),
) -> jax.export.Exported:
    """Export a function as StableHLO. Raises NotImplementedError if TensorFlow cannot run it."""
    jitted = function if isinstance(function, jax.stages.Wrapped) else jax.jit(function)
    overrides = (
        *_overrides_for_program(jitted.trace(*specs).jaxpr, target),
        *_overrides_for_target(target),
    )
    exported = jax.export.export(
        jitted,
        platforms=platforms,
        disabled_checks=disabled_checks,
        _override_lowering_rules=overrides,
    )(*specs)
    allowed = {check.is_custom_call() for check in disabled_checks}
    for name in compat.custom_call_targets(exported):
        if name not in allowed and not _KNOWN_CUSTOM_CALL.fullmatch(name):
            raise NotImplementedError(
                f"it lowers to the custom call '{name}', which TensorFlow cannot run; "
                "write it with other JAX operations"
            )
    return exported


def call_module(b: Builder, node: Node, target: Target) -> list[Value]:
    """Replace a node by a `call_module` node that holds JAX's own StableHLO for it."""
    function, inputs, outputs = node.primitive, node.inputs, node.outputs
    dynamic = [
        dim for value in (*inputs, *outputs) for dim in value.shape if not dims.is_static(dim)
    ]
    # The module reads each dynamic dimension from the shape of an empty extra operand.
    sizes = [
        jax.export.symbolic_shape(name, scope=dynamic[0].scope) for name in dims.variables(dynamic)
    ]
    operands = [*inputs, *(b.broadcast(b.constant(0, np.int32), (0, *size)) for size in sizes)]
    specs = [jax.ShapeDtypeStruct(value.shape, value.dtype) for value in operands]
    results = types_of(outputs)
    jitted = jax.jit(lambda *args: function(*args[: len(inputs)]))
    # Like the ops around it, the module runs anywhere if it can; else where JAX now runs.
    for platforms in (_EVERY_PLATFORM, None):
        try:
            exported = export_module(jitted, specs, target, platforms)
        except Exception as error:
            reason = str(error).strip().split("\n")[0]
        else:
            return b.add("call_module", operands, results, {"exported": exported})
    raise NotImplementedError(reason)
