"""Errors for a function that JAX cannot trace, at all or with dynamic dimensions."""

from collections.abc import Callable, Mapping

import jax
from jax import errors

from jax2tf import dims
from jax2tf.errors import InputError, InputTypeError, listing, summary
from jax2tf.frontend.trees import Tree

_NEEDS_VALUES = (
    errors.ConcretizationTypeError,
    errors.NonConcreteBooleanIndexError,
    errors.TracerArrayConversionError,
    errors.TracerIntegerConversionError,
)
# The first has many divisors, for reshapes and splits.
_SIZES_TRIED = (48, 2)


def explained(
    error: Exception, inputs: Mapping[str, Tree], fits: Callable[[dict[str, Tree]], bool]
) -> InputError | None:
    """Names the cause of JAX's `error`, if it is one of these. `fits` traces on other inputs."""
    names = dims.variables(n for x in jax.tree.leaves(inputs) for n in x.shape)
    if names and any(fits(_fixed(inputs, dict.fromkeys(names, n))) for n in _SIZES_TRIED):
        return of_dynamic_sizes(error, names)
    if isinstance(error, errors.InconclusiveDimensionOperation):
        return of_dynamic_sizes(error, names)
    if not isinstance(error, _NEEDS_VALUES):
        return None
    return InputTypeError(
        "the function needs the values of an array while it is traced, so jax.jit cannot run it "
        "either. Use jnp.where or jax.lax.cond for a branch, and give jnp.unique, jnp.nonzero and "
        f"the like a fixed size. As it is: {summary(error)}"
    )


def of_dynamic_sizes(error: Exception, names: list[str]) -> InputError:
    return InputTypeError(
        f"JAX cannot trace the function while the dimensions {listing(names)} are dynamic; give "
        "them fixed sizes in `inputs`, or one name where they are equal, or add a constraint. "
        f"As it is: {summary(error)}"
    )


def _fixed(inputs: Mapping[str, Tree], sizes: dict[str, int]) -> dict[str, Tree]:
    def fixed(x: jax.ShapeDtypeStruct) -> jax.ShapeDtypeStruct:
        return jax.ShapeDtypeStruct([max(dims.evaluate(n, sizes), 0) for n in x.shape], x.dtype)

    return {name: jax.tree.map(fixed, tree) for name, tree in inputs.items()}
