"""Unnamed dynamic dimensions of several inputs: independent, unless the model needs them equal."""

import dataclasses
import re
from collections.abc import Mapping

import jax
from jax.extend.core import Literal

from jax2tf import dims
from jax2tf.frontend import compat
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import trace_flat
from jax2tf.frontend.specs import InputSpec

# By an input and an axis, the name of that dimension.
Naming = Mapping[tuple[str, int], str]


def separated(entry: Entry) -> Entry:
    """The entry with as many of them apart as its function allows. Those left equal are checked."""
    shared, naming = _namings(entry)
    doubted = []
    while naming != shared and (complaint := _complaint(entry, naming)) is not None:
        first, *others = _named_in(complaint, naming) or [[]]
        before, naming = naming, _joined(naming, first) if first else shared
        # It named two axes, as an error in joining arrays does, and may have meant the other.
        doubted += [{p: x for p, x in before.items() if x in first}] if others else []
    for undone in doubted[::-1]:
        if _complaint(entry, trial := {**naming, **undone}) is None:
            naming = trial
    if naming == shared:
        return entry
    inputs = entry.own_inputs
    specs = _renamed(entry, naming)
    leaves = (
        x if dims.is_static(*specs[n].shape) else specs[n] for n, x in inputs.trees.leaves.items()
    )
    # The constraints are in the dimensions' scope by now.
    signature = dataclasses.replace(
        entry.signature, inputs=inputs.trees.nested(leaves), constraints=()
    )
    return Entry(entry.name, signature, entry.parameters, entry.state, watch=True)


def _namings(entry: Entry) -> tuple[Naming, Naming]:
    """With one name for each axis, and with one for each input too."""
    specs = entry.own_inputs.specs
    shared = {(n, axis): str(x.shape[axis]) for n, x in specs.items() for axis in x.unnamed}
    if not shared or any(not dims.is_static(*specs[n].shape) for n in entry.own_inputs.key_impls):
        return shared, shared
    # A constraint speaks of one size.
    constrained = re.findall(r"\w+", " ".join(compat.constraints_of(entry.dynamic_dims[0])))
    taken, apart = dims.variables(entry.dynamic_dims), dict[tuple[str, int], str]()
    for place, name in shared.items():
        if name not in constrained and name in apart.values():
            name = f"{name}_{place[0]}"
            while name in taken or name in apart.values():
                name += "_"
        apart[place] = name
    return shared, apart


def _renamed(entry: Entry, naming: Naming) -> dict[str, InputSpec]:
    scope = entry.dynamic_dims[0].scope
    named = {place: jax.export.symbolic_shape(x, scope=scope)[0] for place, x in naming.items()}
    return {
        name: dataclasses.replace(
            spec, shape=tuple(named.get((name, i), n) for i, n in enumerate(spec.shape)), unnamed=()
        )
        for name, spec in entry.own_inputs.specs.items()
    }


def _complaint(entry: Entry, naming: Naming) -> str | None:
    """None if the function does the same with these names; else its error, if it raises one."""
    shapes = {name: spec.shape for name, spec in _renamed(entry, naming).items()}
    inputs = [jax.ShapeDtypeStruct(shapes.get(n, x[0]), x[1]) for n, x in entry.inputs.items()]
    try:
        jaxpr, _ = trace_flat(entry.call, [inputs, entry.parameters.arrays])
    except Exception as error:  # A model may object to its inputs in any way.
        return str(error)
    # To Python two names are never equal, so it may have taken a path that is wrong if they are.
    return None if _steps(jaxpr) == _steps(entry.jaxpr) else ""


def _steps(jaxpr: compat.Jaxpr) -> list[object]:
    """What a function does, but for its shapes."""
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


def _named_in(complaint: str, naming: Naming) -> list[list[str]]:
    """For each axis of which it names several dimensions, those."""
    words = set(re.findall(r"\w+", complaint))
    by_axis = (
        list(dict.fromkeys(x for (_, i), x in naming.items() if i == axis and x in words))
        for axis in sorted({axis for _, axis in naming})
    )
    return [names for names in by_axis if len(names) > 1]


def _joined(naming: Naming, names: list[str]) -> Naming:
    return {place: names[0] if name in names else name for place, name in naming.items()}
