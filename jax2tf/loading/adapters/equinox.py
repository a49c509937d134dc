"""Equinox. An `eqx.nn.State` in place of params is that of the model's stateful layers."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.tree_util import KeyPath

from jax2tf.errors import InputError
from jax2tf.frontend import shape_errors
from jax2tf.frontend.trees import Tree, path_name
from jax2tf.frontend.values import check_range
from jax2tf.loading.adapters.base import (
    Adapter,
    in_cells,
    method_call,
    named_weights,
    opened,
    warn_of_training,
    write_back,
)
from jax2tf.loading.files import UnnamedArrays
from jax2tf.loading.request import (
    Model,
    Request,
    blame_input,
    trace_error,
    traced,
    vmapped,
)
from jax2tf.loading.weights import (
    Saved,
    describe_array,
    fits,
    is_weight,
)


class Equinox(Adapter):
    def __init__(self, model: Any, own_params: Tree, request: Request) -> None:
        import equinox as eqx

        self._module, self._is_stateful = model, isinstance(own_params, eqx.nn.State)
        tree = (model, own_params) if self._is_stateful else model
        if request.checkpoint is None:
            warn_of_training(model, request)
        saved = request.saved(None if self._is_stateful else own_params)
        self.has_own_weights = saved is None
        if saved is not None:
            is_unnamed = isinstance(saved.tree, UnnamedArrays)
            loaded = (
                _fill_in_order(tree, saved)
                if is_unnamed
                else saved.fill({"params": tree})["params"]
            )
            tree = jax.tree.map_with_path(_in_own_dtype, loaded, tree)
        weights, self._rebuild = named_weights(eqx.nn.inference_mode(tree))
        self.params = in_cells(weights) if self._is_stateful else weights

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        yield self._rebuild(opened(params))

    def method(self, request: Request) -> Callable[..., Tree]:
        slot = object()
        supplied = {"key": None, "state": slot} if self._is_stateful else {"key": None}
        name, arrange = method_call(self._module, request, **supplied)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = arrange(inputs)
            if not self._is_stateful:
                return getattr(self._rebuild(params), name)(*args, **kwargs)
            model, state = self._rebuild(opened(params))
            args, kwargs = jax.tree.map(lambda x: state if x is slot else x, (args, kwargs))
            if not any(x is state for x in (*args, *kwargs.values())):
                kwargs["state"] = state
            outputs, *_, state = getattr(model, name)(*args, **kwargs)
            write_back(params, named_weights((model, state))[0])
            return outputs

        model = Model(apply, self.params)
        if request.vmap or not (error := trace_error(model, request)):
            return apply
        if not (mapped_error := trace_error(vmapped(model), request)):
            request.note(f"{request.name} takes one example, so it is mapped over the first axis")
            return vmapped(model).fn
        for each, failure in ((vmapped(model), mapped_error), (model, error)):
            blame_input(request, shape_errors.sizes_in(failure), functools.partial(traced, each))
        return apply


def _in_own_dtype(path: KeyPath, new: Any, old: Any) -> Any:
    """Equinox's layers do not promote, so narrow weights would clash with the inputs."""
    if not is_weight(old) or isinstance(new, jax.ShapeDtypeStruct):
        return new
    check_range(f"the weight {path_name(path)}", new, np.dtype(old.dtype))
    return jnp.asarray(new, old.dtype)


def _fill_in_order(tree: Tree, source: Saved) -> Tree:
    """Reads what equinox.tree_serialise_leaves wrote: every array and Python number, in order."""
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
