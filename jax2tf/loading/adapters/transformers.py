"""The Flax models of `transformers`."""

from collections.abc import Callable, Mapping
from typing import Any

from jax2tf.frontend.trees import Tree
from jax2tf.loading.adapters.base import Adapter, method_call
from jax2tf.loading.request import Request


class Transformers(Adapter):
    def __init__(self, model: Any, own_params: Tree, request: Request) -> None:
        self._model, saved = model, request.saved(own_params)
        self.has_own_weights = saved is None
        if saved is None:
            self.params = model.params
            return
        shapes = model.params if saved.ignore_missing else model.params_shape_tree
        is_grouped = "params" in shapes
        self.params = saved.fill(shapes) if is_grouped else saved.fill({"params": shapes})["params"]

    def method(self, request: Request) -> Callable[..., Tree]:
        name, arrange = method_call(self._model, request)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = arrange(inputs)
            output = getattr(self._model, name)(*args, params=params, **kwargs)
            return dict(output.items()) if isinstance(output, Mapping) else output

        return apply
