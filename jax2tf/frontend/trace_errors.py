"""Explaining why a function did not trace, in terms of what the user can change."""

from collections.abc import Mapping

import jax
from jax import errors

from jax2tf import dims
from jax2tf.errors import InputError, InputTypeError, Jax2TfError, listing, summary
from jax2tf.frontend import mutation, shape_hints
from jax2tf.frontend.trees import Tree, path_name

_NEEDS_VALUES = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerArrayConversionError,
    errors.TracerIntegerConversionError,
)
# The first has many divisors, for reshapes and splits.
_SIZES_TRIED = (48, 2)


def explain(
    error: Exception, signature: str, inputs: Mapping[str, Tree], traces: shape_hints.Traces
) -> InputError | None:
    """An error that names the cause of `error` and the way out; None if no cause is found."""
    if isinstance(error, Jax2TfError):
        return None
    if variable := mutation.closed_over_variable(error):
        return InputError(
            f"{signature} changes {variable}, in a module that it closes over; pass the module "
            "as fn or as params, and what it changes is kept as state. If it is still in "
            "training mode, call its eval()"
        )
    names = dims.variables(n for x in jax.tree.leaves(inputs) for n in x.shape)
    fixed = (_with_sizes(inputs, dict.fromkeys(names, size)) for size in _SIZES_TRIED)
    if isinstance(error, errors.InconclusiveDimensionOperation) or (
        names and any(map(traces, fixed))
    ):
        return needs_fixed_sizes(error, names)
    if isinstance(error, _NEEDS_VALUES):
        return InputTypeError(
            "the function needs the values of an array while it is traced, so jax.jit cannot run "
            "it either. Use jnp.where or jax.lax.cond for a branch, and give jnp.unique, "
            f"jnp.nonzero and the like a fixed size. As it is: {summary(error)}"
        )
    sizes = shape_hints.sizes_in(error)
    cause = shape_hints.suggest_shape(inputs, sizes, traces) or _inputs_with(sizes, inputs)
    return InputTypeError(f"{cause}. As it is: {summary(error)}") if cause else None


def _inputs_with(sizes: list[int], inputs: Mapping[str, Tree]) -> str | None:
    """A sentence that names the inputs with one of these sizes, if there are any."""
    found = [
        f"'{path_name(path, '_')}' is declared as {dims.spec_text(x.shape, x.dtype)}"
        for path, x in jax.tree.leaves_with_path(dict(inputs))
        if any(dims.is_static(n) and n > 1 and n in sizes for n in x.shape)
    ]
    return f"the model fails where the input {' and '.join(found)}" if found else None


def needs_fixed_sizes(error: Exception, names: list[str]) -> InputError:
    return InputTypeError(
        f"JAX cannot trace the function while the dimensions {listing(names)} are dynamic; give "
        "them fixed sizes in `inputs`, or one name where they are equal, or add a constraint. "
        f"As it is: {summary(error)}"
    )


def _with_sizes(inputs: Mapping[str, Tree], sizes: dict[str, int]) -> dict[str, Tree]:
    def fixed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([max(dims.evaluate(n, sizes), 0) for n in x.shape], x.dtype)

    return {name: jax.tree.map(fixed, tree) for name, tree in inputs.items()}
