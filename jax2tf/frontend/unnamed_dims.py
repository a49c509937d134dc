"""Making the unnamed dynamic dimensions of different inputs independent, where the model allows.

With two inputs of `float32[None,4]`, both batch sizes start as one dimension. They are given
separate names, and merged again as far as the function then fails to trace. Those that stay merged
are checked to be equal at run time.
"""

import dataclasses
import re
from collections.abc import Mapping

import jax
from jax.extend.core import Literal

from jax2tf import dims
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.specs import InputSpec
from jax2tf.frontend.state import State

# The name of each unnamed dimension, by input and axis.
Naming = Mapping[tuple[str, int], str]


def separate_unnamed_dims(entry: Entry) -> Entry:
    """The entry, traced again with as many independent dimensions as its function allows."""
    shared, naming = _shared_and_separate(entry)
    maybe_needless = []
    while naming != shared and (error := _trace_error(entry, naming)) is not None:
        first, *others = _dims_mentioned(error, naming) or [[]]
        before, naming = naming, _merged(naming, first) if first else shared
        # An error from concatenating mentions several axes, and may have meant another one.
        maybe_needless += [{p: x for p, x in before.items() if x in first}] if others else []
    for undone in maybe_needless[::-1]:
        if _trace_error(entry, trial := {**naming, **undone}) is None:
            naming = trial
    if naming == shared:
        return entry
    inputs, state = entry.own_inputs, entry.state
    specs = {n: x for n, x in _renamed_specs(entry, naming).items() if not dims.is_static(*x.shape)}
    leaves = (specs.get(name, x) for name, x in inputs.trees.leaves.items())
    # The constraints are in the dimensions' scope by now.
    signature = dataclasses.replace(
        entry.signature, inputs=inputs.trees.nested(leaves), constraints=()
    )
    state = State(state.nested(specs).get("state"), explicit=state.explicit)
    return Entry(entry.name, signature, entry.parameters, state, track_changes=True)


def _shared_and_separate(entry: Entry) -> tuple[Naming, Naming]:
    """Two namings: one name for each axis number, and one for each input and axis."""
    specs = entry.own_inputs.specs
    shared = {(n, axis): str(x.shape[axis]) for n, x in specs.items() for axis in x.unnamed}
    if not shared or any(not dims.is_static(*specs[n].shape) for n in entry.own_inputs.key_impls):
        return shared, shared
    # A dimension that a constraint names stays shared.
    constrained = re.findall(r"\w+", " ".join(entry.constraints))
    taken, apart = dims.variables(entry.dynamic_dims), dict[tuple[str, int], str]()
    for key, name in shared.items():
        if name not in constrained and name in apart.values():
            name = f"{name}_{key[0]}"
            while name in taken or name in apart.values():
                name += "_"
        apart[key] = name
    return shared, apart


def _renamed_specs(entry: Entry, naming: Naming) -> dict[str, InputSpec]:
    scope = entry.dynamic_dims[0].scope
    named = {key: jax.export.symbolic_shape(x, scope=scope)[0] for key, x in naming.items()}
    return {
        name: dataclasses.replace(
            spec, shape=tuple(named.get((name, i), n) for i, n in enumerate(spec.shape)), unnamed=()
        )
        for name, spec in entry.own_inputs.specs.items()
    }


def _trace_error(entry: Entry, naming: Naming) -> str | None:
    """Trace under this naming. Return None if the jaxpr is the same, else the error, if any."""
    shapes = {name: spec.shape for name, spec in _renamed_specs(entry, naming).items()}
    inputs = [jax.ShapeDtypeStruct(shapes.get(n, x[0]), x[1]) for n, x in entry.inputs.items()]
    try:
        jaxpr, _ = entry.retrace(inputs)
    except Exception as error:  # A model may object to its inputs in any way.
        return str(error)
    # To Python two names are never equal, so it may have taken a path that is wrong if they are.
    return None if _structure(jaxpr) == _structure(entry.jaxpr) else ""


def _structure(jaxpr: compat.Jaxpr) -> list[object]:
    """A jaxpr's primitives, literals and wiring, without its shapes."""
    numbers: dict[object, int] = {}

    def label(atom: object) -> object:
        return (
            str(atom.val) if isinstance(atom, Literal) else numbers.setdefault(atom, len(numbers))
        )

    steps: list[object] = [list(map(label, jaxpr.jaxpr.invars))]
    for equation in jaxpr.eqns:
        steps.append((equation.primitive, list(map(label, (*equation.invars, *equation.outvars)))))
    steps.append(list(map(label, jaxpr.jaxpr.outvars)))
    return [*steps, [equation.primitive for equation in compat.equations(jaxpr)]]


def _dims_mentioned(error: str, naming: Naming) -> list[list[str]]:
    """The groups of two or more names, all of one axis number, that an error mentions."""
    words = set(re.findall(r"\w+", error))
    by_axis = (
        list(dict.fromkeys(x for (_, i), x in naming.items() if i == axis and x in words))
        for axis in sorted({axis for _, axis in naming})
    )
    return [names for names in by_axis if len(names) > 1]


def _merged(naming: Naming, names: list[str]) -> Naming:
    return {key: names[0] if name in names else name for key, name in naming.items()}
