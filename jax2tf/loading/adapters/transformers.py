"""The adapter for the Flax models of `transformers`."""

from collections.abc import Mapping

from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading.adapters.base import Adapter, method_call
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.request import Request


class Transformers(Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        self._model, saved = model, request.saved(own_params)
        self.has_own_weights = saved is None
        if saved is None:
            self.params = model.params
            return
        shapes = model.params if saved.ignore_missing else model.params_shape_tree
        is_grouped = "params" in shapes
        self.params = saved.fill(shapes) if is_grouped else saved.fill({"params": shapes})["params"]

    def method(self, request: Request) -> Function:
        name, build_arguments = method_call(self._model, request)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            output = getattr(self._model, name)(*args, params=params, **kwargs)
            return dict(output.items()) if isinstance(output, Mapping) else output

        return apply
