"""A model's weights, as flat arrays with names."""

import sys
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import PyTreeDef
from jax.typing import ArrayLike

from jax2tf.errors import InputError
from jax2tf.frontend.importer import physical, physical_array
from jax2tf.frontend.mutation import NamedLeaf, is_nnx, named_leaves
from jax2tf.frontend.trees import Tree, check_depth, in_order_of, plain_containers


def _is_learned(leaf: NamedLeaf, is_flax: bool) -> bool:
    """Whether Flax would train it, rather than keep it as state."""
    if is_nnx(leaf.box, "Variable"):
        return is_nnx(leaf.box, "Param")
    collection = leaf.name.partition("/")[0]
    return collection == "params" if is_flax else collection != "batch_stats"


def _as_array(leaf: Tree) -> Tree:
    if isinstance(leaf, jax.Ref):
        return leaf[...]
    if isinstance(leaf, np.ndarray) and not leaf.dtype.isnative:
        return leaf.astype(leaf.dtype.newbyteorder("="))
    return leaf.numpy() if _is_tensor(leaf) else leaf


def _is_tensor(leaf: object) -> bool:
    return (tf := sys.modules.get("tensorflow")) is not None and tf.is_tensor(leaf)


class Parameters:
    """The arrays in a tree of parameters, flattened. Its other leaves are constants of the program.

    `names`, `arrays` and `learned` are parallel lists, and a weight's index refers to them.
    """

    def __init__(self, params: Tree) -> None:
        check_depth(params, "params")
        self.given = plain_containers(params)
        self._tree: PyTreeDef = jax.tree.structure(self.given)
        named = list(named_leaves(self.given))
        self._leaves = [_as_array(leaf.value) for leaf in named]
        if any(isinstance(leaf, jax.ShapeDtypeStruct) for leaf in self._leaves):
            raise InputError("params holds shapes without values; initialise or restore it first")
        self._array_indices = [
            i for i, leaf in enumerate(self._leaves) if isinstance(leaf, np.ndarray | jax.Array)
        ]
        self._refs = {i for i, leaf in enumerate(named) if isinstance(leaf.value, jax.Ref)}
        is_flax = any(leaf.name.partition("/")[0] == "params" for leaf in named)
        self.names = [named[i].name for i in self._array_indices]
        self.learned = [_is_learned(named[i], is_flax) for i in self._array_indices]
        self.arrays = [self._leaves[i] for i in self._array_indices]

    def with_arrays(self, arrays: Sequence[ArrayLike]) -> Tree:
        """Rebuild the tree around `arrays`. Dicts keep their order, which a loop may rely on."""
        replaced: dict[int, object] = dict(zip(self._array_indices, arrays, strict=True))
        replaced |= {i: jax.new_ref(replaced[i]) for i in self._refs}
        leaves = (replaced.get(i, leaf) for i, leaf in enumerate(self._leaves))
        return in_order_of(self.given, self._tree.unflatten(leaves))

    def arrays_of(self, params: Tree) -> list[jax.Array]:
        """The inverse of `with_arrays`."""
        leaves = self._tree.flatten_up_to(params)
        return [_as_array(leaves[i]) for i in self._array_indices]

    def trained_indices(self) -> list[int]:
        """The indices of the weights that have a gradient: the learned floats."""
        floats = [jnp.issubdtype(array.dtype, jnp.inexact) for array in self.arrays]
        return [index for index, learned in enumerate(self.learned) if learned and floats[index]]

    def host_arrays(self) -> list[np.ndarray]:
        """The weights as NumPy arrays, in the dtypes that the graph has."""
        avals = map(jax.typeof, self.arrays)
        return [
            np.asarray(physical_array(x, a), physical(a)[1]) for x, a in zip(self.arrays, avals)
        ]
