"""The adapter for Equinox. Its params may be the `eqx.nn.State` of a model's stateful layers."""

import contextlib
from collections.abc import Iterator, Sequence

import jax
import jax.numpy as jnp
import numpy as np

from jax2tf.errors import InputError
from jax2tf.frontend import shape_hints
from jax2tf.frontend.overflow import check_range
from jax2tf.frontend.trees import Function, Tree, path_name
from jax2tf.loading.adapters import base
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.files import UnnamedArrays
from jax2tf.loading.request import Model, Request
from jax2tf.loading.weights import SavedWeights, describe_array, fits, is_weight


class Equinox(base.Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        import equinox as eqx

        self._module, self._is_stateful = model, isinstance(own_params, eqx.nn.State)
        tree = (model, own_params) if self._is_stateful else model
        if request.checkpoint is None:
            base.note_training_mode(model, request)
        saved = request.saved(None if self._is_stateful else own_params)
        self.has_own_weights = saved is None
        if saved is not None:
            if isinstance(saved.tree, UnnamedArrays):
                loaded = _fill_in_order(tree, saved)
            else:
                loaded = saved.fill({"params": tree})["params"]
            tree = jax.tree.map_with_path(_in_own_dtype, loaded, tree)
        weights, self._rebuild = base.named_weights(eqx.nn.inference_mode(tree))
        self.params = base.to_cells(weights) if self._is_stateful else weights

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        yield self._rebuild(base.from_cells(params))

    def method(self, request: Request) -> Function:
        slot = object()
        supplied = {"key": None, "state": slot} if self._is_stateful else {"key": None}
        name, build_arguments = base.method_call(self._module, request, **supplied)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            if not self._is_stateful:
                return getattr(self._rebuild(params), name)(*args, **kwargs)
            model, state = self._rebuild(base.from_cells(params))
            args, kwargs = jax.tree.map(lambda x: state if x is slot else x, (args, kwargs))
            if not any(x is state for x in (*args, *kwargs.values())):
                kwargs["state"] = state
            outputs, *_, state = getattr(model, name)(*args, **kwargs)
            base.update_cells(params, base.named_weights((model, state))[0])
            return outputs

        model = Model(apply, self.params)
        if request.vmap or not (error := model.tracing_error(request)):
            return apply
        mapped = model.vmapped()
        if not (mapped_error := mapped.tracing_error(request)):
            request.note(f"{request.name} takes one example, so it is mapped over the first axis")
            return mapped.fn
        request.check_input_shapes(shape_hints.sizes_in(mapped_error), mapped.trace)
        request.check_input_shapes(shape_hints.sizes_in(error), model.trace)
        return apply


def _in_own_dtype(path: Sequence[object], new: Tree, old: Tree) -> Tree:
    """Cast a loaded weight to the model's dtype, since Equinox's layers do not promote."""
    if not is_weight(old) or isinstance(new, jax.ShapeDtypeStruct):
        return new
    check_range(f"the weight {path_name(path)}", new, np.dtype(old.dtype))
    return jnp.asarray(new, old.dtype)


def _fill_in_order(tree: Tree, source: SavedWeights) -> Tree:
    """Fill the tree from `eqx.tree_serialise_leaves`: every array and Python number, in order."""
    with_paths, structure = jax.tree.flatten_with_path(tree)
    leaves = [leaf for _, leaf in with_paths]
    saved = [
        i for i, x in enumerate(leaves) if is_weight(x) or isinstance(x, int | float | complex)
    ]
    if len(saved) != len(source.tree):
        raise InputError(
            f"{source.label} holds {len(source.tree)} values and the model has {len(saved)}; "
            "the file is truncated, or was saved from another model; check the arguments that the "
            "model is built with"
        )
    for index, array in zip(saved, source.tree):
        leaf = leaves[index]
        expected = leaf if is_weight(leaf) else jnp.asarray(leaf)
        if not fits(array, expected):
            raise InputError(
                f"{source.label} does not fit the model: {path_name(with_paths[index][0])} is "
                f"{describe_array(array)}, and the model expects {describe_array(expected)}"
            )
        leaves[index] = array if is_weight(leaf) else type(leaf)(array.item())
    return jax.tree.unflatten(structure, leaves)
