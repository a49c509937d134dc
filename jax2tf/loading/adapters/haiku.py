"""The adapter for Haiku. With `transform_with_state`, params is the pair that `init` returns."""

import contextlib
import dataclasses
from collections.abc import Iterator, Mapping

import jax

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading import calling
from jax2tf.loading.adapters import base
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.request import INFERENCE_FLAGS, Request


def takes(model: LibraryObject, argument: str) -> bool:
    """Whether `apply` has "state" or "rng" before the arguments of the user's function."""
    return any(p.name == argument for p in calling.parameters_of(model.apply))


def original_function(model: LibraryObject) -> Function:
    return getattr(model.apply, "_original_fn", lambda *args, **kwargs: None)


class Haiku(base.Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        self._model, self._has_state = model, takes(model, "state")
        self._function = original_function(model)
        if saved := request.saved():

            def fill(request: Request) -> Tree:
                expected = jax.eval_shape(self._initialiser(request), *request.abstract_inputs())
                return dataclasses.replace(saved, note=request.note).fill(expected)

            groups = base.fill_or_explain(fill, request, saved)
        elif own_params is None:
            raise request.needs_weights("is a Haiku function, which holds no weights")
        elif not self._has_state:
            groups = {"params": own_params}
        elif isinstance(own_params, tuple | list) and len(own_params) == 2:
            groups = dict(zip(("params", "state"), own_params))
        elif isinstance(own_params, Mapping) and set(own_params) == {"params", "state"}:
            groups = dict(own_params)
        else:
            raise InputError(
                f"{request.name} has state; give its weights as a pair, (params, state)"
            )
        self.params = {k: x if k == "params" else base.to_cells(x) for k, x in groups.items()}

    def _initialiser(self, request: Request) -> Function:
        """`init`, in training mode, since only then does batch norm make its statistics."""
        names = {p.name for p in calling.parameters_of(self._function)} - set(request.inputs)
        training = {name: not value for name, value in INFERENCE_FLAGS.items() if name in names}
        request = dataclasses.replace(request, constants={**request.constants, **training})
        build_arguments = base.inference_arguments(request.name, self._function, request)

        def init(*inputs: Tree) -> dict[str, Tree]:
            args, kwargs = build_arguments(inputs)
            made = self._model.init(jax.random.key(0), *args, **kwargs)
            return dict(zip(("params", "state"), made)) if self._has_state else {"params": made}

        return init

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        weights = params["params"]
        yield (weights, base.from_cells(params["state"])) if self._has_state else weights

    def method(self, request: Request) -> Function:
        build_arguments = base.inference_arguments(request.name, self._function, request)
        model, no_key = self._model, [None] * takes(self._model, "rng")

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            if not self._has_state:
                return model.apply(params["params"], *no_key, *args, **kwargs)
            state = base.from_cells(params["state"])
            outputs, state = model.apply(params["params"], state, *no_key, *args, **kwargs)
            base.update_cells(params["state"], state)
            return outputs

        return apply
