"""The trees that a checkpoint may stand for, for a plain function that gives none to match.

Files lose structure: lists become numbered keys, and nesting becomes "a/b" or "a.b".
"""

import re
from collections.abc import Callable, Iterator

import jax
import numpy as np

from jax2tf.frontend.trees import Tree
from jax2tf.loading.files import UnnamedArrays
from jax2tf.loading.weights import TRAINING_STATE, WRAPPERS, SavedWeights, is_weight, split_key

# The changes made to the saved tree, in words, and the resulting tree.
Layout = tuple[list[str], Tree]

_SPLITTERS: dict[str, Callable[[str], list[str]]] = {
    "": lambda name: [name],
    "flat keys nested": lambda name: re.split(r"[/.]", name),
    "flat keys nested at each /": lambda name: name.split("/"),
    # Haiku's module names hold slashes.
    "flat keys nested at their last part": lambda name: re.split(r"[/.](?=[^/.]*$)", name),
}


def layouts(checkpoint: SavedWeights) -> Iterator[Layout]:
    """Yield the distinct layouts of a checkpoint, the likeliest first."""
    checkpoint.arrays()  # Raises if there are none, or none under the key.
    saved = checkpoint.tree
    if isinstance(saved, UnnamedArrays):
        saved = saved[0] if len(saved) == 1 else list(saved)
    splitters = list(_SPLITTERS.items())
    if isinstance(saved, dict) and all(map(is_weight, saved.values())):
        # Nesting comes first: it shows the optimiser's state, and puts "10" after "9".
        splitters.append(splitters.pop(0))
    seen = set()
    for splitting, split in splitters:
        if isinstance(saved, dict) and all(len(split(str(name))) == 1 for name in saved):
            splitting = ""
        for changes, part in _under_key(_nest(saved, split), split_key(checkpoint.root)):
            for candidate in (_with_lists(part), part):
                structure = jax.tree.structure(candidate)
                if structure not in seen and jax.tree.leaves(candidate):
                    seen.add(structure)
                    yield [change for change in (splitting, *changes) if change], candidate


def _nest(tree: Tree, split: Callable[[str], list[str]]) -> Tree:
    """Split flat keys into nested dicts. Anything but a weight becomes None, as does a clash."""
    if isinstance(tree, list | tuple):
        tree = dict(enumerate(tree))
    if not isinstance(tree, dict):
        leaf = np.asarray(tree) if isinstance(tree, int | float | complex) else tree
        return leaf if is_weight(leaf) else None
    nested: dict[str, Tree] = {}
    for name, child in tree.items():
        *parents, last = split(str(name))
        level = nested
        for parent in parents:
            level = level.setdefault(parent, {})
            if not isinstance(level, dict):
                return None
        if last in level:
            return None
        level[last] = _nest(child, split)
    return nested


def _select(tree: Tree, root: tuple[str, ...]) -> Tree:
    for name in root:
        tree = tree.get(name) if isinstance(tree, dict) else None
    return tree


def _under_key(whole: Tree, root: tuple[str, ...]) -> Iterator[Layout]:
    """Yield the layouts of the subtree at `root`, also with the batch statistics beside it."""
    if (tree := _select(whole, root)) is None:
        return
    yield from _unwrapped(tree, "")
    if isinstance(tree, dict) and "params" not in tree:
        yield ['a "params" level added'], {"params": tree}
    if root and (statistics := _select(whole, (*root[:-1], "batch_stats"))) is not None:
        variables = tree if isinstance(tree, dict) and "params" in tree else {"params": tree}
        yield ["the batch_stats beside that key"], {"batch_stats": statistics} | variables


def in_natural_order(tree: Tree) -> Tree:
    """Put "layer_2" before "layer_10" again, in dicts whose keys a file has sorted as text."""
    if isinstance(tree, list):
        return list(map(in_natural_order, tree))
    if not isinstance(tree, dict):
        return tree

    def natural(name: str) -> list[int | str]:
        return [int(x) if i % 2 else x for i, x in enumerate(re.split(r"(\d{1,18})", name))]

    names = sorted(tree, key=natural) if list(tree) == sorted(tree) else tree
    return {name: in_natural_order(tree[name]) for name in names}


def sorted_levels(tree: Tree) -> Iterator[dict[str, Tree]]:
    """Yield the dicts whose keys are sorted, and so may be in the file's order, not the user's."""
    if isinstance(tree, dict) and len(tree) > 1 and list(tree) == sorted(tree):
        yield tree
    if isinstance(tree, dict | list):
        for child in tree.values() if isinstance(tree, dict) else tree:
            yield from sorted_levels(child)


def _unwrapped(tree: Tree, level: str) -> Iterator[Layout]:
    """Yield the tree without training state, then what lies inside wrappers such as "params"."""
    changes = [f"only its {level.rstrip('/')}"] if level else []
    if not isinstance(tree, dict):
        yield changes, tree
        return
    # A function that sums over every leaf would accept the optimiser's state as weights.
    if "opt_state" in tree or {"step", "params"} <= tree.keys():
        if "params" in tree:
            yield from _unwrapped(tree["params"], f"{level}params/")
        variables = {name: tree[name] for name in ("params", "batch_stats") if name in tree}
        if variables:
            yield [f"only its {' and '.join(level + name for name in variables)}"], variables
        tree = {name: child for name, child in tree.items() if name not in TRAINING_STATE}
        changes = [*changes, "no optimiser state"]
    inner = [name for name in tree if name in WRAPPERS and name != "batch_stats"]
    if not any(isinstance(tree[name], dict) and "opt_state" in tree[name] for name in inner):
        yield changes, tree
    if "params" in inner or len(inner) == 1:
        name = "params" if "params" in inner else inner[0]
        yield from _unwrapped(tree[name], f"{level}{name}/")


def _with_lists(tree: Tree) -> Tree:
    """Turn dicts with the keys 0, 1, ... or arr_0, arr_1, ... into lists."""
    if not isinstance(tree, dict):
        return tree
    tree = {name: _with_lists(child) for name, child in tree.items()}
    for pattern in ("{}", "arr_{}"):
        names = [pattern.format(i) for i in range(len(tree))]
        if tree and set(names) == tree.keys():
            return [tree[name] for name in names]
    return tree
