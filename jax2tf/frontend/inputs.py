"""A signature's inputs: pytrees to the user's function, and flat named arrays in a file."""

from collections.abc import Iterable, Mapping, Sequence
from types import MappingProxyType

import jax
import numpy as np
from jax.tree_util import PyTreeDef

from jax2tf.errors import InputError, summary
from jax2tf.frontend import compat
from jax2tf.frontend.importer import physical
from jax2tf.frontend.specs import check_input_name, parse_inputs
from jax2tf.frontend.trees import (
    Tree,
    check_depth,
    in_order_of,
    legal_names,
    path_name,
    written_order,
)
from jax2tf.ir.builder import TensorType

# Arrays by flat name: the inputs or the outputs of one call.
Feeds = dict[str, np.ndarray]


class NamedTrees:
    """Converts between named pytrees and their flat `leaves`.

    Leaves are named by their paths, joined by "_", and are in the order in which the user wrote
    them.
    """

    def __init__(self, trees: Mapping[str, Tree], what: str) -> None:
        check_depth(trees, what)
        self._trees = dict(trees)
        self._structure: PyTreeDef
        paths, self._structure = jax.tree.flatten_with_path(self._trees)
        self._order = written_order(self._trees)
        names = legal_names([path_name(paths[index][0], "_") for index in self._order], what)
        self.leaves = {name: paths[index][1] for name, index in zip(names, self._order)}
        self.arguments = list(self._trees)

    def nested(self, values: Iterable[object]) -> dict[str, Tree]:
        """Build the trees from one value for each of `leaves`."""
        by_index = dict(zip(self._order, values, strict=True))
        tree = self._structure.unflatten(by_index[index] for index in range(len(by_index)))
        return dict(in_order_of(self._trees, tree))

    def flat(self, trees: Mapping[str, Tree]) -> dict[str, Tree]:
        """Flatten `trees` by name. Raises ValueError if they are nested differently."""
        values = self._structure.flatten_up_to(dict(trees))
        return {name: values[index] for name, index in zip(self.leaves, self._order)}


class Inputs:
    """The `inputs` of a signature, parsed. `specs` and `types` are by flat name.

    Those end with the parts of the state that are given as specs. These share the inputs' dynamic
    dimensions, and like the inputs, they have no value until a caller gives one.
    """

    def __init__(
        self,
        given: Mapping[str, Tree],
        constraints: Sequence[str] = (),
        state_specs: Mapping[str, Tree] = MappingProxyType({}),
    ) -> None:
        if not isinstance(given, Mapping):
            raise InputError(
                'inputs must map names to specs, as in {"image": "float32[b,224,224,3]"}, '
                f"but is a {type(given).__name__}"
            )
        for name, tree in given.items():
            check_input_name(name)
            _refuse_bare_shape(name, tree)
        self.trees = NamedTrees(given, "inputs")
        self.leaves = leaves = {**self.trees.leaves, **state_specs}
        self.key_impls = {name: impl for name, x in leaves.items() if (impl := compat.key_impl(x))}
        self.shardings = explicit_shardings(leaves)
        keys = {name: jax.ShapeDtypeStruct(*physical(leaves[name])) for name in self.key_impls}
        self.specs = parse_inputs(leaves | keys, constraints)
        # Without x64, JAX computes in 32 bits whatever it is given.
        self.types: dict[str, TensorType] = {
            name: (spec.shape, np.dtype(jax.dtypes.canonicalize_dtype(spec.dtype)))
            for name, spec in self.specs.items()
        }

    def abstract_leaves(self) -> dict[str, jax.ShapeDtypeStruct]:
        """The types of the arrays that the function gets, by flat name."""
        return {
            name: jax.ShapeDtypeStruct(self.leaves[name].shape, self.leaves[name].dtype)
            if name in self.key_impls
            else jax.ShapeDtypeStruct(*result)
            for name, result in self.types.items()
        }

    def abstract(self) -> dict[str, Tree]:
        """The inputs as the function gets them, as trees of `ShapeDtypeStruct`s."""
        return self.trees.nested(map(self.abstract_leaves().get, self.trees.leaves))

    def flat_example(self, example: object) -> Mapping[str, Tree]:
        """Flatten an example, which may be nested as the inputs are or use their flat names."""
        if isinstance(example, Mapping) and set(example) in ({*self.types}, {*self.trees.leaves}):
            return example
        if not isinstance(example, Mapping) or set(example) != set(self.trees.arguments):
            found = list(example) if isinstance(example, Mapping) else type(example).__name__
            raise InputError(
                f"an example is a dict with the keys {self.trees.arguments}, not {found}"
            )
        try:
            return self.trees.flat(example)
        except ValueError as error:
            raise InputError(
                f"an example is nested otherwise than the inputs: {summary(error):.300}"
            ) from None


def explicit_shardings(values: Mapping[str, Tree]) -> dict[str, jax.NamedSharding]:
    """The shardings that are part of the arrays' types, which tracing may depend on."""
    found = {}
    for name, x in values.items():
        if isinstance(getattr(x, "sharding", None), jax.NamedSharding):
            spec = jax.typeof(x).sharding.spec
            if any(axis is not None for axis in spec):
                found[name] = jax.NamedSharding(x.sharding.mesh, spec)
    return found


def _refuse_bare_shape(name: str, tree: Tree) -> None:
    is_shape = type(tree) in (list, tuple) and all(n is None or type(n) is int for n in tree)
    if tree is None or is_shape:
        raise InputError(
            f"input '{name}': a {type(tree).__name__} is not a spec; give a string as in "
            "float32[b,224,224,3], an example array, or a dict, list or dataclass of these"
        )
