"""Models whose Python code takes another path at some size than in the trace."""

import jax

from jax2tf import dims
from jax2tf.errors import InputError
from jax2tf.frontend import compat
from jax2tf.frontend.edge_sizes import holding
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.importer import trace_flat
from jax2tf.frontend.random_inputs import Assignment, sizes_text


def explanation(entry: Entry, sizes: Assignment) -> str | None:
    """None if the code asked nothing that is true at these sizes."""
    if not (found := holding(entry, sizes)):
        return None
    asked = " and ".join(f"{x.left} with {x.right} at {x.source}" for x in found[:3])
    name = dims.variables([found[0].left, found[0].right])[0]
    return (
        f"The model's Python code compares {asked}. A dynamic dimension counts as unequal, so the "
        "graph holds only that path, and Python takes another one at this size. Branch with "
        f"jnp.where or lax.cond on jnp.asarray({name}), give {name} a fixed size in each "
        "signature, or add a constraint that rules this size out, such as "
        f"'{name} >= {sizes[name] + 1}'."
    )


def check_trace(entry: Entry, sizes: Assignment) -> None:
    """For sizes that were not run: raises if Python's operations there are not those next to it."""
    asked = holding(entry, sizes)[0]
    name = dims.variables([asked.left, asked.right])[0]
    usual = _operations(entry, sizes | {name: sizes[name] + 1})
    if usual is not None and _operations(entry, sizes) != usual:
        raise InputError(
            f"{entry.name} could not be verified with {sizes_text(sizes)}, and does other "
            f"operations there. {explanation(entry, sizes)} If both paths give one answer, give "
            "examples of that size."
        )


def _operations(entry: Entry, sizes: Assignment) -> list[str] | None:
    specs = [
        jax.ShapeDtypeStruct([dims.evaluate(dim, sizes) for dim in shape], dtype)
        for shape, dtype in entry.inputs.values()
    ]
    try:
        jaxpr, _ = trace_flat(entry.call, [specs, entry.parameters.arrays])
    except Exception:  # A model may object to a size in any way.
        return None
    return [equation.primitive.name for equation in compat.equations(jaxpr)]
