"""Haiku. With `transform_with_state`, params is the pair that `init` returns."""

import contextlib
import dataclasses
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree
from jax2tf.loading import calling
from jax2tf.loading.adapters.base import (
    Adapter,
    fitted,
    for_inference,
    in_cells,
    opened,
    write_back,
)
from jax2tf.loading.request import (
    INFERENCE_FLAGS,
    Request,
    abstract_inputs,
    needs_weights,
)


def takes(model: Any, argument: str) -> bool:
    """Whether `apply` has "state" or "rng" before the arguments of the user's function."""
    return any(p.name == argument for p in calling.parameters_of(model.apply))


def original_function(model: Any) -> Callable[..., Tree]:
    return getattr(model.apply, "_original_fn", lambda *args, **kwargs: None)


class Haiku(Adapter):
    def __init__(self, model: Any, own_params: Tree, request: Request) -> None:
        self._model, self._has_state = model, takes(model, "state")
        self._arrange = for_inference(request.name, original_function(model), None, request, {})
        self._first = request
        if saved := request.saved():

            def fill(request: Request) -> Tree:
                expected = jax.eval_shape(self._init, *abstract_inputs(request))
                return dataclasses.replace(saved, note=request.note).fill(expected)

            groups = fitted(fill, request, saved)
        elif own_params is None:
            raise needs_weights(request, "is a Haiku function, which holds no weights")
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
        self.params = {k: x if k == "params" else in_cells(x) for k, x in groups.items()}

    def _init(self, *inputs: Tree) -> dict[str, Tree]:
        # Batch norm can make its statistics only in training.
        function, first = original_function(self._model), self._first
        names = {p.name for p in calling.parameters_of(function)} - set(first.inputs)
        training = {name: not value for name, value in INFERENCE_FLAGS.items() if name in names}
        request = dataclasses.replace(first, constants={**first.constants, **training})
        args, kwargs = for_inference(first.name, function, None, request, {})(inputs)
        made = self._model.init(jax.random.key(0), *args, **kwargs)
        return dict(zip(("params", "state"), made)) if self._has_state else {"params": made}

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        yield (params["params"], opened(params["state"])) if self._has_state else params["params"]

    def method(self, request: Request) -> Callable[..., Tree]:
        model, arrange = self._model, self._arrange
        if request is not self._first:
            arrange = for_inference(request.name, original_function(model), None, request, {})
        no_key = [None] * takes(model, "rng")

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = arrange(inputs)
            if not self._has_state:
                return model.apply(params["params"], *no_key, *args, **kwargs)
            state = opened(params["state"])
            outputs, state = model.apply(params["params"], state, *no_key, *args, **kwargs)
            write_back(params["state"], state)
            return outputs

        return apply
