"""Fits a checkpoint to the weights that a model expects, or says exactly how the two differ."""

import dataclasses
import functools
import re
from collections import Counter
from collections.abc import Collection, Iterator, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jax2tf.dims import spec_text
from jax2tf.errors import InputError, listing
from jax2tf.frontend.trees import Tree, in_order_of, path_name
from jax2tf.loading.checkpoints import Note
from jax2tf.loading.files import UnnamedArrays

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


def key_of(*parts: object) -> Key:
    """One spelling for a/b/0, a.b[0] and nested dicts, without the "value" that boxes add."""
    words = [word for part in parts for word in re.split(r"[/.\[\]'\"]", str(part)) if word]
    while words and words[-1] in ("value", "raw_value"):
        words.pop()
    return tuple(words)


def is_weight(leaf: object) -> bool:
    dtype = getattr(leaf, "dtype", None)
    return dtype is not None and (jnp.issubdtype(dtype, jnp.number) or dtype == np.bool_)


def describe_array(array: Weight) -> str:
    return spec_text(array.shape, array.dtype)


def leaves_with_names(tree: Tree, prefix: str = "") -> Iterator[tuple[str, Any]]:
    # Dicts are walked here because JAX sorts their keys, and a file may mix numbers and strings.
    if isinstance(tree, dict):
        for name, child in tree.items():
            yield from leaves_with_names(child, f"{prefix}{name}/")
    else:
        for path, leaf in jax.tree.leaves_with_path(tree):
            yield (prefix + path_name(path)).rstrip("/"), leaf


class CheckpointMismatchError(InputError):
    """`sizes` are those in which the saved weights and the model's differ."""

    sizes: Sequence[int] = ()


@dataclasses.dataclass(frozen=True)
class Saved:
    """A saved tree, and the user's wishes on how to read it."""

    tree: Tree
    label: str
    note: Note
    root: str = ""
    ignore_extra: bool = False
    ignore_missing: bool = False

    def arrays(self) -> dict[Key, Weight]:
        arrays = {}
        for name, leaf in leaves_with_names(self.tree):
            array = np.asarray(leaf) if isinstance(leaf, int | float | complex) else leaf
            if not is_weight(array):
                continue
            if key_of(name) in arrays:
                raise InputError(f"{self.label} holds {name} twice, under different spellings")
            arrays[key_of(name)] = array
        root = key_of(self.root)
        if not any(_is_under(key, root) for key in arrays):
            if not arrays:
                raise InputError(f"{self.label} holds no arrays")
            tops = listing(sorted({"/".join(key[: len(root)]) for key in arrays}))
            raise InputError(f"{self.label} has nothing under '{self.root}'; it has: {tops}")
        return arrays

    def fill(self, groups: Mapping[str, Tree], optional: Collection[str] = ()) -> dict[str, Tree]:
        """Replaces the weights in each group's tree with the checkpoint's.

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
        places: dict[str, Key] = {}
        for group, tree in groups.items():
            expected = {
                key_of(name): leaf for name, leaf in leaves_with_names(tree) if is_weight(leaf)
            }
            place = self._place(group, expected, arrays)
            if place is None and (group in optional or not expected):
                continue
            if place is None:
                place = self._likely_place(group, arrays)
            places[group] = place
            wanted |= {place + key: leaf for key, leaf in expected.items()}

        if self.ignore_missing and wanted.keys() & arrays.keys():
            if missing := ["/".join(key) for key in wanted if key not in arrays]:
                self.note(f"{self.label} lacks {listing(missing)}; keeping the model's own values")
            wanted = {key: leaf for key, leaf in wanted.items() if key in arrays}
        unused = [key for key in arrays if key not in wanted and "rngs" not in key]
        # Statistics may come from a whole state, beside the weights that were asked for.
        own = {key_of(name) for tree in groups.values() for name, _ in leaves_with_names(tree)}
        chosen = {at for at in places.values() if _is_under(at, key_of(self.root))}
        extra = [
            key
            for key in unused
            if any(
                _competes(key, at) and (at in chosen or (at and key[len(at) :] not in own))
                for at in places.values()
            )
        ]
        self._compare(wanted, arrays, [] if self.ignore_extra else extra, groups)
        if unused:
            used = listing(dict.fromkeys("/".join(at) or "the top level" for at in places.values()))
            left = listing(dict.fromkeys(_branch(key, wanted) for key in unused))
            self.note(f"from {self.label}, using {used} and leaving out {left}")
        return {
            group: _replace(tree, arrays, places.get(group, ()))
            for group, tree in groups.items()
            if group in places or group not in optional
        }

    def beside(self, groups: Mapping[str, Tree]) -> dict[str, Tree]:
        """As nested dicts, all that lies where these groups' weights do."""
        found: dict[str, Tree] = {}
        arrays = self.arrays()
        for group, tree in groups.items():
            expected = [key_of(name) for name, _ in leaves_with_names(tree)]
            place = self._place(group, expected, arrays)
            for key in (key for key in arrays if place is not None and _competes(key, place)):
                *parents, last = group, *key[len(place or ()) :]
                functools.reduce(lambda level, name: level.setdefault(name, {}), parents, found)[
                    last
                ] = arrays[key]
        return found

    def _place(
        self, group: str, expected: Collection[Key], arrays: dict[Key, Weight]
    ) -> Key | None:
        """The level of the checkpoint under which most of the expected keys are found."""
        root = key_of(self.root)
        # With the key "ema_params", the batch statistics are beside that key and not under it.
        for start in [root] if group == "params" else [root[:n] for n in range(len(root), -1, -1)]:
            scores = {
                level: sum(level + key in arrays for key in expected)
                for level in _levels(arrays, start, WRAPPERS | {group})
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

    def _likely_place(self, group: str, arrays: dict[Key, Weight]) -> Key:
        """Where a group that is wholly absent should have been, for the error message."""
        root = key_of(self.root)
        levels = [at for at in _levels(arrays, root, WRAPPERS) if at[-1:] == (group,)]
        return levels[-1] if levels else root if group == "params" else root + (group,)

    def _compare(
        self,
        wanted: dict[Key, Weight],
        arrays: dict[Key, Weight],
        extra: list[Key],
        groups: Mapping[str, Tree],
    ) -> None:
        differences = {
            "missing from the checkpoint": [
                f"{'/'.join(key)} {describe_array(leaf)}"
                for key, leaf in wanted.items()
                if key not in arrays
            ],
            "extra in the checkpoint": [
                f"{'/'.join(key)} {describe_array(arrays[key])}" for key in extra
            ],
            "different": [
                f"{'/'.join(key)} is {describe_array(arrays[key])}, "
                f"and the model expects {describe_array(leaf)}"
                for key, leaf in wanted.items()
                if key in arrays and not fits(arrays[key], leaf)
            ],
        }
        missing, _, different = differences.values()
        if not any(differences.values()):
            return
        lines = [f"{self.label} does not fit the model"]
        for title, items in differences.items():
            if items:
                lines.append(f"  {title} ({len(items)}):")
                lines += [f"    {item}" for item in items[:_MAX_LISTED]]
                lines += ["    ..."] * (len(items) > _MAX_LISTED)
        if missing and (elsewhere := _holders(groups.get("params"), arrays, wanted)):
            lines.append(f"The model's keys are under {listing(elsewhere)}; use {_WITH_KEY}.")
        elif (
            different
            and not missing
            and all(arrays[k].shape[1:] == x.shape for k, x in wanted.items())
        ):
            lines.append("It holds a copy for each device; save flax.jax_utils.unreplicate(state).")
        elif missing or different:
            lines.append(
                "Check the arguments that the model is built with, `inputs` and the checkpoint."
            )
            lines += [
                "To keep the model's own values of what is missing, pass "
                "params=jax2tf.Checkpoint(path, ignore_missing=True)."
            ] * (not different)
        else:
            lines.append(
                "If the model does not need these, pass "
                "params=jax2tf.Checkpoint(path, ignore_extra=True)."
            )
        error = CheckpointMismatchError("\n".join(lines))
        pairs = ((arrays[key].shape, x.shape) for key, x in wanted.items() if key in arrays)
        error.sizes = [
            k for saved, shape in pairs for n, m in zip(saved, shape) if n != m for k in (n, m)
        ]
        raise error


def fits(array: Weight, expected: Weight) -> bool:
    """Floats may differ in width, since weights are often saved narrower than they were made."""
    floats = [jnp.issubdtype(x.dtype, jnp.inexact) for x in (array, expected)]
    return tuple(array.shape) == tuple(expected.shape) and floats[0] == floats[1]


def _replace(tree: Tree, arrays: dict[Key, Weight], place: Key) -> Tree:
    def pick(path: KeyPath, leaf: object) -> object:
        return arrays.get(place + key_of(path_name(path)), leaf) if is_weight(leaf) else leaf

    return in_order_of(tree, jax.tree.map_with_path(pick, tree))


def _is_under(key: Key, level: Key) -> bool:
    return key[: len(level)] == level


def _competes(key: Key, level: Key) -> bool:
    """Whether an unused key lies among the model's own, and so hints at another architecture."""
    return _is_under(key, level) and not set(key[len(level) :][:1]) & TRAINING_STATE


def _branch(key: Key, wanted: Collection[Key]) -> str:
    """The shortest start of an unused key under which nothing is used."""
    for length in range(1, len(key)):
        if not any(_is_under(other, key[:length]) for other in wanted):
            return "/".join(key[:length])
    return "/".join(key)


def _levels(keys: Collection[Key], level: Key, wrappers: Collection[str]) -> Iterator[Key]:
    """Levels that may hold a whole model: those reached through wrappers and only children."""
    yield level
    below = [key for key in keys if len(key) > len(level) and _is_under(key, level)]
    children = {key[len(level)] for key in below} - TRAINING_STATE
    for child in sorted(children):
        if child in wrappers or len(children) == 1:
            yield from _levels(below, level + (child,), wrappers)


def _holders(tree: Tree, arrays: dict[Key, Weight], wanted: Collection[Key]) -> list[str]:
    """Other levels that have every key of the tree."""
    expected = {key_of(name) for name, leaf in leaves_with_names(tree) if is_weight(leaf)}
    counts = Counter(
        key[:cut]
        for key in arrays
        for cut in range(1, len(key))
        if key[cut:] in expected and key not in wanted and not TRAINING_STATE & set(key[:cut])
    )
    return ["/".join(level) for level, count in counts.items() if count == len(expected)]
