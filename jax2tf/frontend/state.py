"""State that lives between calls: what the user passes, and what a module is found to change."""

from collections.abc import Collection, Mapping

import jax
import numpy as np

from jax2tf import dims
from jax2tf.errors import InputError, summary
from jax2tf.frontend import compat
from jax2tf.frontend.importer import physical, physical_array
from jax2tf.frontend.inputs import Feeds, NamedTrees, explicit_shardings
from jax2tf.frontend.overflow import check_range
from jax2tf.frontend.parameters import Parameters
from jax2tf.frontend.trees import Tree, check_distinct, legal_names

RESET_SIGNATURE = "reset"


def output_name(name: str) -> str:
    """The name of the output that holds the new value of the state called `name`."""
    return f"new_{name}"


class State:
    """The arrays that are kept between calls, whose flat `names` are the same in each signature.

    They are the leaves of the user's `state`, then the weights that a call was found to change.
    `found` maps the index of each such weight to its name as state. `initial` has the first values
    of those given as arrays. The others are `specs`, whose first values come from the caller.
    """

    def __init__(
        self,
        given: Tree = None,
        *,
        explicit: bool = False,
        parameters: Parameters | None = None,
        found: Collection[int] = (),
    ) -> None:
        self.given, self.explicit = given, explicit
        self.trees = NamedTrees({} if given is None else {"state": given}, "state")
        values = dict(self.trees.leaves)
        self.found: dict[int, str] = {}
        if parameters is not None:
            names = legal_names([f"state_{parameters.names[i]}" for i in found], "state")
            check_distinct([*values, *names], "parts of the state")
            self.found = dict(zip(found, names))
            values |= {name: parameters.arrays[index] for index, name in self.found.items()}
        self.names = list(values)
        self.specs = {name: values.pop(name) for name in self.names if _is_spec(values[name])}
        if self.specs and not explicit:
            raise InputError(
                f"{next(iter(self.specs))} is given as a spec, and an export can hold only state "
                "of a fixed size and a known initial value; set explicit_state=True and pass the "
                "state to each call, or give its value, such as jnp.zeros(shape)"
            )
        self.key_impls = {name: impl for name, x in values.items() if (impl := compat.key_impl(x))}
        self.shardings = explicit_shardings(values)
        self.initial: Feeds = {name: _initial_array(name, value) for name, value in values.items()}
        # Whether the export stores the state, as opposed to taking and returning it.
        self.held = bool(self.initial) and not explicit

    def nested(self, specs: Mapping[str, Tree]) -> dict[str, Tree]:
        """The user's state as the function's argument, by its name, with these `specs` in it."""
        return self.trees.nested(specs.get(name, x) for name, x in self.trees.leaves.items())

    def split(self, returned: Tree, signature: str) -> tuple[Tree, dict[str, Tree]]:
        """Split what a function returned into its outputs and its new state, by flat name."""
        if self.given is None:
            return returned, {}
        if not isinstance(returned, tuple | list) or len(returned) != 2:
            raise InputError(
                f"with state, {signature} has to return a pair, (outputs, new_state), "
                f"and it returns a {type(returned).__name__}"
            )
        try:
            return returned[0], self.trees.flat({"state": returned[1]})
        except ValueError as error:
            raise InputError(
                f"the new state of {signature} is nested otherwise than the initial one "
                f"({summary(error):.300}); return (outputs, new_state)"
            ) from None


def checked_update(name: str, old: Tree, value: Tree, signature: str) -> Tree:
    """Return the new value of a part of the state, if it has the old one's shape and dtype."""
    shape, dtype = physical(jax.typeof(old))
    if isinstance(value, int | float) and np.can_cast(type(value), dtype, "same_kind"):
        value = np.asarray(value, dtype)
    is_array = isinstance(value, jax.Array | np.ndarray | np.generic)
    new = dims.spec_text(*physical(jax.typeof(value))) if is_array else type(value).__name__
    if new != (wanted := dims.spec_text(shape, dtype)):
        raise InputError(
            f"{name} starts as {wanted}, and {signature} returns it as {new}; state keeps one "
            "shape and dtype, so start it as it ends, or cast the new value. An array that grows "
            "has to be an ordinary input and output"
        )
    return value


def _is_spec(value: object) -> bool:
    return isinstance(value, str) or (hasattr(value, "shape") and not hasattr(value, "__array__"))


def _initial_array(name: str, value: object) -> np.ndarray:
    if not isinstance(value, jax.Array | np.ndarray | np.generic | bool | int | float):
        raise InputError(
            f"state holds the initial arrays, and {name} is a {type(value).__name__}; "
            "give its value, such as jnp.zeros(shape), or a spec such as float32[b,64]"
        )
    if compat.key_impl(value):
        return np.asarray(physical_array(value, jax.typeof(value)))
    array = np.asarray(value)
    check_range(name, array)
    return array.astype(jax.dtypes.canonicalize_dtype(array.dtype), copy=False)
