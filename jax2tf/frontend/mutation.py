"""Finding what a call changes in its `params`: NNX modules and variables, refs, and cells."""

import dataclasses
import sys
import traceback
from collections.abc import Iterator, Mapping
from typing import NamedTuple

import jax
import numpy as np

from jax2tf.errors import InputError, listing
from jax2tf.frontend.trees import Tree, path_name


@jax.tree_util.register_dataclass
@dataclasses.dataclass(eq=False)
class Cell:
    """A mutable box for a weight, by which an adapter stores the new state that a call returns."""

    value: Tree


class NamedLeaf(NamedTuple):
    name: str
    value: Tree
    box: object  # The NNX variable or the cell that holds it, or None.
    is_mutable: bool


def is_nnx(node: object, kind: str) -> bool:
    """`isinstance(node, nnx.<kind>)`, without importing Flax."""
    return (nnx := sys.modules.get("flax.nnx")) is not None and isinstance(node, getattr(nnx, kind))


def _is_box(node: object) -> bool:
    return isinstance(node, Cell) or is_nnx(node, "Variable")


def _modules(tree: Tree) -> dict[tuple[object, ...], object]:
    """The outermost NNX modules in the tree, by path."""
    nodes = jax.tree.leaves_with_path(tree, is_leaf=lambda node: is_nnx(node, "Pytree"))
    return {path: node for path, node in nodes if is_nnx(node, "Pytree")}


def _nnx_nodes(tree: Tree) -> Iterator[tuple[list[str], object]]:
    """Yield (path, node) for every node of every NNX module in the tree."""
    for path, module in _modules(tree).items():
        for inner, node in sys.modules["flax.nnx"].iter_graph(module):
            yield [*(path_name([key]) for key in path), *map(str, inner)], node


def named_leaves(tree: Tree) -> Iterator[NamedLeaf]:
    """Yield the leaves in JAX's order, with their names and whether a call could change them."""
    modules = _modules(tree)
    for path, node in jax.tree.leaves_with_path(tree, is_leaf=_is_box):
        box = node if _is_box(node) else None
        in_module = any(path[:length] in modules for length in range(len(path)) if modules)
        for inner, value in jax.tree.leaves_with_path(node):
            is_mutable = in_module or box is not None or isinstance(value, jax.Ref)
            yield NamedLeaf(path_name(path + inner[1:]) or "params", value, box, is_mutable)


def snapshot(tree: Tree) -> dict[str, object]:
    """By name, the present value of all that a call could change and a later call could read."""
    values = {
        leaf.name: leaf.value[...] if isinstance(leaf.value, jax.Ref) else leaf.value
        for leaf in named_leaves(tree)
        if leaf.is_mutable and not is_nnx(leaf.box, "Intermediate")
    }
    for path, node in _nnx_nodes(tree):
        if is_nnx(node, "Pytree"):
            numbers = {k: v for k, v in vars(node).items() if isinstance(v, int | float)}
            values |= {"/".join([*path, key]): value for key, value in numbers.items()}
    return values


def changes(before: Mapping[str, object], after: Mapping[str, object]) -> dict[str, Tree]:
    """The arrays that differ between two snapshots, by name.

    Raises if anything else has changed, since only an array can be kept as state.
    """
    changed = {name: x for name, x in after.items() if x is not before.get(name)}
    if lost := [
        name
        for name, x in changed.items()
        if not isinstance(before.get(name), jax.Array | np.ndarray)
        and not (isinstance(x, int | float) and x == before.get(name))
    ]:
        raise InputError(
            f"the call sets {listing(lost)}, which was not an array before it and so cannot be "
            "kept between calls; make it in the constructor, as nnx.Variable(jnp.zeros(shape)), "
            "or sow it as an nnx.Intermediate if no later call reads it"
        )
    return {name: x for name, x in changed.items() if not isinstance(before[name], int | float)}


def closed_over_variable(error: BaseException) -> str | None:
    """If `error` is NNX refusing a change to a closed-over module, the name of the variable."""
    if type(error).__name__ != "TraceContextError":
        return None
    owners = [frame.f_locals.get("self") for frame, _ in traceback.walk_tb(error.__traceback__)]
    changed = next((x for x in reversed(owners) if is_nnx(x, "Variable")), None)
    for module in (x for x in owners if is_nnx(x, "Pytree")):
        for path, node in sys.modules["flax.nnx"].iter_graph(module):
            if node is changed:
                return "/".join([type(module).__name__, *map(str, path)])
    return next((type(x).__name__ for x in reversed(owners) if is_nnx(x, "Pytree")), "a variable")


def layers_in_training(tree: Tree) -> list[str]:
    """The NNX and Equinox layers that would drop out, or normalise by the batch."""
    found = [
        "/".join(path) or type(node).__name__
        for path, node in _nnx_nodes(tree)
        if is_nnx(node, "Module") and _is_training(node)
    ]
    if (eqx := sys.modules.get("equinox")) is not None:

        def is_training(node: object) -> bool:
            return isinstance(node, eqx.Module) and _is_training(node)

        layers = jax.tree.leaves_with_path(tree, is_leaf=is_training)
        found += [path_name(path) or type(x).__name__ for path, x in layers if is_training(x)]
    return found


def _is_training(layer: object) -> bool:
    rates = [vars(layer)[name] for name in ("rate", "dropout_rate", "p") if name in vars(layer)]
    flags = ("deterministic", "use_running_average", "inference")
    drops_nothing = any(isinstance(rate, int | float) and rate == 0 for rate in rates)
    return not drops_nothing and any(vars(layer).get(flag) is False for flag in flags)
