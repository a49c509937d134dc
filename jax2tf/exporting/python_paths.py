"""Explaining a model whose Python code takes another path at some size than in the trace."""

from jax2tf import dims
from jax2tf.frontend.edge_sizes import holding
from jax2tf.frontend.entry import Entry
from jax2tf.frontend.made_up import Assignment


def explanation(entry: Entry, sizes: Assignment) -> str | None:
    """None if the code asked nothing that is true at these sizes."""
    if not (found := holding(entry, sizes)):
        return None
    asked = " and ".join(f"{x.left} with {x.right} at {x.source}" for x in found[:3])
    name = dims.variables([found[0].left, found[0].right])[0]
    return (
        f"The model's Python code compares {asked}. A free dimension counts as unequal, so the "
        "graph holds only that path, and Python takes another one at this size. Branch with "
        f"jnp.where or lax.cond on jnp.asarray({name}), give {name} a fixed size in each "
        "signature, or add a constraint that rules this size out, such as "
        f"'{name} >= {sizes[name] + 1}'."
    )
