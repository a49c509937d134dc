"""Pytrees as users hold them: their containers, and the names and order of their leaves."""

import dataclasses
import re
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any  # noqa: TID251

import jax
from jax.experimental import checkify
from jax.tree_util import PyTreeDef

from jax2tf.errors import InputError

# A pytree, and a function of the user's or of JAX's that takes and returns them.
Tree = Any
Function = Callable[..., Tree]
_MAX_DEPTH = 100


def path_name(path: Sequence[object], separator: str = "/") -> str:
    return jax.tree_util.keystr(tuple(path), simple=True, separator=separator)


def plain_containers(tree: Tree) -> Tree:
    """Undo the wrappers that `tf.Module` puts around the dicts, lists and tuples assigned to it."""

    def is_wrapper(node: object) -> bool:
        module = type(node).__module__
        return module.startswith("tensorflow.") and module.endswith(".data_structures")

    def unwrap(node: Tree) -> Tree:
        if not is_wrapper(node):
            return node
        inner = getattr(node, "__wrapped__", None)
        if inner is None:
            inner = dict(node) if hasattr(node, "keys") else list(node)
        return plain_containers(inner)

    if not any(map(is_wrapper, jax.tree.leaves(tree, is_leaf=is_wrapper))):
        return tree  # With its dicts in their order.
    return jax.tree.map(unwrap, tree, is_leaf=is_wrapper)


def output_names(outputs: Tree) -> list[str]:
    """Name each leaf by its keys and fields; "output" for a lone array, "output_0" in a tuple."""
    keys = [path_name(path, "_") for path, _ in jax.tree_util.tree_leaves_with_path(outputs)]
    if not keys:
        raise InputError("the function returns no arrays, so there is nothing to export")
    names = [
        name if name[:1].isalpha() else f"output_{name}".rstrip("_")
        for name in legal_names(keys, "outputs", allowed=r"\w.\-/")
    ]
    check_distinct(names, "outputs")
    return names


def legal_names(keys: Sequence[str], what: str, allowed: str = r"\w") -> list[str]:
    """Replace illegal characters by "_", or by their code point where two names would clash."""
    illegal = re.compile(f"[^{allowed}]", re.ASCII)
    short = [illegal.sub("_", key) for key in keys]
    counts = Counter(name.strip("_") for name in short)
    names = [
        name if counts[name.strip("_")] == 1 else illegal.sub(lambda c: f"u{ord(c[0]):04x}", key)
        for key, name in zip(keys, short)
    ]
    check_distinct(names, what)
    return names


def check_distinct(names: Iterable[str], what: str) -> None:
    if twice := sorted(name for name, count in Counter(names).items() if count > 1):
        raise InputError(f"several {what} would be named {twice}; give them distinct keys")


def renamed_outputs(outputs: Tree) -> Iterator[tuple[str, str]]:
    """Yield (key, name) for each output whose key is not a legal name in a signature."""
    paths = (path for path, _ in jax.tree_util.tree_leaves_with_path(outputs))
    for path, name in zip(paths, output_names(outputs)):
        key = path_name(path, "_")
        is_position = not path or isinstance(path[0], jax.tree_util.SequenceKey)
        if name != (f"output_{key}".rstrip("_") if is_position else key):
            yield key, name


def _fields(node: Tree) -> dict[object, Tree] | None:
    """The children of a mapping or a dataclass, by name; None for any other node."""
    if isinstance(node, Mapping):
        return dict(node)
    if not dataclasses.is_dataclass(node) or isinstance(node, type):
        return None
    fields = [f.name for f in dataclasses.fields(node) if f.metadata.get("pytree_node", True)]
    return {name: getattr(node, name) for name in fields}


def _has_field_names(node: object) -> bool:
    return isinstance(node, Mapping) or dataclasses.is_dataclass(node)


def with_field_names(outputs: Tree) -> Tree:
    """Turn mappings and dataclasses into dicts, since some flatten without names or not at all.

    The error that a checkified function returns is not an output: it becomes a run-time check.
    """

    def as_dict(node: Tree) -> Tree:
        if isinstance(node, checkify.Error):
            return checkify.check_error(node)
        if (fields := _fields(node)) is None:
            return node
        check_distinct(map(str, fields), "outputs")
        return {str(key): with_field_names(child) for key, child in fields.items()}

    return jax.tree.map(as_dict, outputs, is_leaf=_has_field_names)


def _is_sorted_by_jax(node: object) -> bool:
    return type(node) in (dict, defaultdict) or type(node).__name__ == "FrozenDict"


def in_order_of(original: Tree, tree: Tree) -> Tree:
    """Return `tree` with its dicts' keys in `original`'s order, which JAX loses by sorting them."""

    def reordered(written: Tree, node: Tree) -> Tree:
        if not _is_sorted_by_jax(written):
            return node
        items = {key: in_order_of(written[key], node[key]) for key in written}
        if isinstance(node, defaultdict):
            return defaultdict(node.default_factory, items)
        return type(node)(items)

    return jax.tree.map(reordered, original, tree, is_leaf=_is_sorted_by_jax)


def written_order(tree: Tree) -> list[int]:
    """The indices of the flattened leaves, in the order in which the user wrote them."""

    def leaves(part: Tree) -> Iterator[int]:
        for node in jax.tree.leaves(part, is_leaf=_is_sorted_by_jax):
            yield from leaves(list(node.values())) if _is_sorted_by_jax(node) else [node]

    structure: PyTreeDef = jax.tree.structure(tree)
    return list(leaves(in_order_of(tree, structure.unflatten(range(structure.num_leaves)))))


def check_depth(tree: Tree, what: str) -> None:
    """Refuse a circular or very deep tree, without the recursion that it would overflow."""
    level = [tree]
    for _ in range(_MAX_DEPTH + 1):
        level = list({id(x): x for node in level for x in _children(node)}.values())
        if not level:
            return
    raise InputError(
        f"{what} is nested more than {_MAX_DEPTH} levels deep, or holds itself; flatten it"
    )


def _children(node: Tree) -> Iterable[Tree]:
    if isinstance(node, Mapping):
        return node.values()
    if jax.tree_util.all_leaves([node]):
        return ()
    return jax.tree_util.flatten_one_level(node)[0]
