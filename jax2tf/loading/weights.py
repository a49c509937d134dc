"""Filling a model's tree of weights from a checkpoint, or saying exactly how the two differ."""

import dataclasses
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax2tf.dims import spec_text
from jax2tf.errors import InputError, listing
from jax2tf.frontend.trees import Tree, in_order_of, path_name
from jax2tf.loading.checkpoints import Note
from jax2tf.loading.files import UnnamedArrays

# The path of a weight; or, as a "level", a prefix of such paths.
Key = tuple[str, ...]
Weight = np.ndarray | jax.Array | jax.ShapeDtypeStruct

# Levels that people put around a model's weights, and what training leaves beside them.
WRAPPERS = frozenset(
    {"params", "variables", "weights", "model", "state", "train_state", "model_state", "target"}
    | {"optimizer", "default", "batch_stats", "other_variables", "rest"}
)
TRAINING_STATE = frozenset({"step", "epoch", "opt_state", "param_states", "dynamic_scale"})
_MAX_LISTED = 8
_WITH_KEY = "params=jax2tf.Checkpoint(path, key=...)"
_CHECK_THE_MODEL = "Check the arguments that the model is built with, `inputs` and the checkpoint."
_IGNORE_MISSING = (
    "To keep the model's own values of what is missing, pass "
    "params=jax2tf.Checkpoint(path, ignore_missing=True)."
)
_IGNORE_EXTRA = (
    "If the model does not need these, pass params=jax2tf.Checkpoint(path, ignore_extra=True)."
)


def split_key(*parts: object) -> Key:
    """Split a/b/0, a.b[0] and the like into the same parts, less the "value" that boxes add."""
    words = [word for part in parts for word in re.split(r"[/.\[\]'\"]", str(part)) if word]
    while words and words[-1] in ("value", "raw_value"):
        words.pop()
    return tuple(words)


def is_weight(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def describe_array(array: Weight) -> str:
    return spec_text(array.shape, array.dtype)


def leaves_with_names(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Tree]]:
    # Dicts are walked here because JAX sorts their keys, and a file may mix numbers and strings.
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from leaves_with_names(child, f"{prefix}{name}/")
    else:
        for path, leaf in jax.tree.leaves_with_path(tree):
            yield (prefix + path_name(path)).rstrip("/"), leaf


class CheckpointMismatchError(InputError):
    """A checkpoint does not fit a model. `sizes` are the dimensions in which they differ."""

    sizes: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class SavedWeights:
    """A saved tree, with the options of `Checkpoint` for reading it; `root` is its `key`."""

    tree: Tree
    label: str
    note: Note
    root: str = ""
    ignore_extra: bool = False
    ignore_missing: bool = False

    def arrays(self) -> dict[Key, Weight]:
        """The weights by key. Raises if there are none under `root`."""
        arrays = {}
        for name, leaf in leaves_with_names(self.tree):
            array = np.asarray(leaf) if isinstance(leaf, int | float | complex) else leaf
            if not is_weight(array):
                continue
            if split_key(name) in arrays:
                raise InputError(f"{self.label} holds {name} twice, under different spellings")
            arrays[split_key(name)] = array
        root = split_key(self.root)
        if not any(_is_under(key, root) for key in arrays):
            if not arrays:
                raise InputError(f"{self.label} holds no arrays")
            tops = listing(sorted({"/".join(key[: len(root)]) for key in arrays}))
            raise InputError(f"{self.label} has nothing under '{self.root}'; it has: {tops}")
        return arrays

    def fill(self, groups: Mapping[str, Tree], optional: Collection[str] = ()) -> dict[str, Tree]:
        """Replace the weights in each group's tree with the checkpoint's.

        Groups, such as "params" and "batch_stats", may be saved together or apart. An optional
        group of which the checkpoint has nothing is left out of the result.
        """
        if isinstance(self.tree, UnnamedArrays):
            raise InputError(
                f"{self.label} holds arrays without names, which fit only an Equinox module; "
                "save a dict of arrays as npz, safetensors or msgpack"
            )
        arrays = self.arrays()
        wanted: dict[Key, Weight] = {}
        levels: dict[str, Key] = {}
        for group, tree in groups.items():
            expected = _weights_by_key(tree)
            level = self._find_level(group, expected, arrays)
            if level is None and (group in optional or not expected):
                continue
            if level is None:
                level = self._likely_level(group, arrays)
            levels[group] = level
            wanted |= {level + key: leaf for key, leaf in expected.items()}

        if self.ignore_missing and wanted.keys() & arrays.keys():
            if missing := ["/".join(key) for key in wanted if key not in arrays]:
                self.note(f"{self.label} lacks {listing(missing)}; keeping the model's own values")
            wanted = {key: leaf for key, leaf in wanted.items() if key in arrays}
        unused = [key for key in arrays if key not in wanted and "rngs" not in key]
        # Statistics may come from a whole state, beside the weights that were asked for.
        own = {split_key(name) for tree in groups.values() for name, _ in leaves_with_names(tree)}
        chosen = {at for at in levels.values() if _is_under(at, split_key(self.root))}
        extra = [
            key
            for key in unused
            if any(
                _is_among_weights(key, at) and (at in chosen or (at and key[len(at) :] not in own))
                for at in levels.values()
            )
        ]
        self._check_match(wanted, arrays, [] if self.ignore_extra else extra, groups.get("params"))
        if unused:
            used = listing(dict.fromkeys("/".join(at) or "the top level" for at in levels.values()))
            left = listing(dict.fromkeys(_unused_prefix(key, wanted) for key in unused))
            self.note(f"from {self.label}, using {used} and leaving out {left}")
        return {
            group: _replace(tree, arrays, levels.get(group, ()))
            for group, tree in groups.items()
            if group in levels or group not in optional
        }

    def subtrees(self, groups: Mapping[str, Tree]) -> dict[str, Tree]:
        """For each group, all that is saved at its level, whether the model expects it or not."""
        found: dict[str, Tree] = {}
        arrays = self.arrays()
        for group, tree in groups.items():
            expected = [split_key(name) for name, _ in leaves_with_names(tree)]
            if (level := self._find_level(group, expected, arrays)) is None:
                continue
            for key in (key for key in arrays if _is_among_weights(key, level)):
                node, (*parents, last) = found, (group, *key[len(level) :])
                for name in parents:
                    node = node.setdefault(name, {})
                node[last] = arrays[key]
        return found

    def _find_level(
        self, group: str, expected: Collection[Key], arrays: dict[Key, Weight]
    ) -> Key | None:
        """The level of the checkpoint under which most of the expected keys are found."""
        root = split_key(self.root)
        # With the key "ema_params", the batch statistics are beside that key and not under it.
        for start in [root] if group == "params" else [root[:n] for n in range(len(root), -1, -1)]:
            scores = {
                level: sum(level + key in arrays for key in expected)
                for level in _candidate_levels(arrays, start, WRAPPERS | {group})
            }
            best = [level for level, score in scores.items() if score == max(scores.values()) > 0]
            if len(best) > 1:
                raise InputError(
                    f"{self.label} holds the model's {group} more than once: under "
                    f"{listing('/'.join(level) or 'the top level' for level in best)}; "
                    f"choose one with {_WITH_KEY}"
                )
            if best:
                return best[0]
        return None

    def _likely_level(self, group: str, arrays: dict[Key, Weight]) -> Key:
        """Where a group that is wholly absent should have been, for the error message."""
        root = split_key(self.root)
        levels = [at for at in _candidate_levels(arrays, root, WRAPPERS) if at[-1:] == (group,)]
        return levels[-1] if levels else root if group == "params" else root + (group,)

    def _check_match(
        self, wanted: dict[Key, Weight], arrays: dict[Key, Weight], extra: list[Key], params: Tree
    ) -> None:
        """Raise with the missing, extra and different weights, and advice, if there are any."""
        both = {key: (arrays[key], leaf) for key, leaf in wanted.items() if key in arrays}
        missing = [_describe(key, leaf) for key, leaf in wanted.items() if key not in arrays]
        different = [
            f"{'/'.join(key)} is {describe_array(x)}, and the model expects {describe_array(leaf)}"
            for key, (x, leaf) in both.items()
            if not fits(x, leaf)
        ]
        if not (missing or extra or different):
            return
        lines = [f"{self.label} does not fit the model"]
        for title, items in (
            ("missing from the checkpoint", missing),
            ("extra in the checkpoint", [_describe(key, arrays[key]) for key in extra]),
            ("different", different),
        ):
            if items:
                lines.append(f"  {title} ({len(items)}):")
                lines += [f"    {item}" for item in items[:_MAX_LISTED]]
                lines += ["    ..."] * (len(items) > _MAX_LISTED)
        if missing and (elsewhere := _other_levels_with(params, arrays, wanted)):
            lines.append(f"The model's keys are under {listing(elsewhere)}; use {_WITH_KEY}.")
        elif different and not missing and all(x.shape[1:] == y.shape for x, y in both.values()):
            lines.append("It holds a copy for each device; save flax.jax_utils.unreplicate(state).")
        elif missing or different:
            lines += [_CHECK_THE_MODEL] if different else [_CHECK_THE_MODEL, _IGNORE_MISSING]
        else:
            lines.append(_IGNORE_EXTRA)
        error = CheckpointMismatchError("\n".join(lines))
        sizes = (pair for x, leaf in both.values() for pair in zip(x.shape, leaf.shape))
        error.sizes = [size for n, m in sizes if n != m for size in (n, m)]
        raise error


def fits(array: Weight, expected: Weight) -> bool:
    """Whether the shapes match. Floats may differ in width, as they are often saved narrower."""
    floats = [jnp.issubdtype(x.dtype, jnp.inexact) for x in (array, expected)]
    return tuple(array.shape) == tuple(expected.shape) and floats[0] == floats[1]


def _describe(key: Key, array: Weight) -> str:
    return f"{'/'.join(key)} {describe_array(array)}"


def _weights_by_key(tree: Tree) -> dict[Key, Weight]:
    return {split_key(name): leaf for name, leaf in leaves_with_names(tree) if is_weight(leaf)}


def _replace(tree: Tree, arrays: dict[Key, Weight], level: Key) -> Tree:
    def pick(path: Sequence[object], leaf: object) -> object:
        return arrays.get(level + split_key(path_name(path)), leaf) if is_weight(leaf) else leaf

    return in_order_of(tree, jax.tree.map_with_path(pick, tree))


def _is_under(key: Key, level: Key) -> bool:
    return key[: len(level)] == level


def _is_among_weights(key: Key, level: Key) -> bool:
    """Whether an unused key lies among the model's own, and so hints at another architecture."""
    return _is_under(key, level) and not set(key[len(level) :][:1]) & TRAINING_STATE


def _unused_prefix(key: Key, wanted: Collection[Key]) -> str:
    """The shortest prefix of an unused key under which nothing is used."""
    for length in range(1, len(key)):
        if not any(_is_under(other, key[:length]) for other in wanted):
            return "/".join(key[:length])
    return "/".join(key)


def _candidate_levels(
    keys: Collection[Key], level: Key, wrappers: Collection[str]
) -> Iterator[Key]:
    """Yield the levels that may hold a whole model: those behind wrappers and only children."""
    yield level
    below = [key for key in keys if len(key) > len(level) and _is_under(key, level)]
    children = {key[len(level)] for key in below} - TRAINING_STATE
    for child in sorted(children):
        if child in wrappers or len(children) == 1:
            yield from _candidate_levels(below, level + (child,), wrappers)


def _other_levels_with(tree: Tree, arrays: dict[Key, Weight], wanted: Collection[Key]) -> list[str]:
    """The levels, other than the one in use, that have every key of `tree`."""
    expected = _weights_by_key(tree)
    counts = Counter(
        key[:cut]
        for key in arrays
        for cut in range(1, len(key))
        if key[cut:] in expected and key not in wanted and not TRAINING_STATE & set(key[:cut])
    )
    return ["/".join(level) for level, count in counts.items() if count == len(expected)]
