"""The adapter for Flax NNX."""

import contextlib
from collections.abc import Iterator, Mapping

from jax2tf.frontend import mutation
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading.adapters import base
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.request import Request

_GROUPS = ("rngs", "scratch", "params", "batch_stats", "other_variables")


def _split(module: LibraryObject) -> tuple[LibraryObject, dict[str, Tree]]:
    """Split a module into its graph and its variables, by group."""
    from flax import nnx

    scratch = (nnx.Cache, nnx.Intermediate)
    graph, *states = nnx.split(module, nnx.RngState, scratch, nnx.Param, nnx.BatchStat, ...)
    return graph, dict(zip(_GROUPS, states))


def _flat_name(group: str, name: str) -> str:
    return f"{group}/{name}" if group in ("params", "batch_stats") else name


class Nnx(base.Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        from flax import nnx

        if isinstance(own_params, nnx.Module):
            own_params = nnx.state(own_params)
        if request.checkpoint is None:  # A model that is built to be filled was never trained.
            base.note_training_mode(model, request)
        self._module = nnx.clone(model)
        self._module.eval()
        self._graph, states = _split(self._module)
        weights, self._rebuilders = {}, {}
        for group, state in states.items():
            weights[group], self._rebuilders[group] = base.named_weights(state)
        if saved := request.saved(own_params):
            groups = ("params", "batch_stats", "other_variables", "scratch")
            # Weights in memory update the model, as `nnx.update` does, and it has the rest.
            optional = groups[1:] if request.checkpoint is None else groups[-1:]
            weights |= saved.fill({group: weights[group] for group in groups}, optional)
        self.has_own_weights = not saved and bool(weights["params"])
        self._names = {group: list(found) for group, found in weights.items()}
        self.params = base.to_cells(_flatten(weights))

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        from flax import nnx

        states = (
            self._rebuilders[group]({name: params[_flat_name(group, name)].value for name in names})
            for group, names in self._names.items()
        )
        module = nnx.merge(self._graph, *states)
        before = mutation.snapshot(module)
        yield module
        if mutation.changes(before, mutation.snapshot(module)):
            after = {group: base.named_weights(x)[0] for group, x in _split(module)[1].items()}
            base.update_cells(params, _flatten(after))

    def method(self, request: Request) -> Function:
        name, build_arguments = base.method_call(self._module, request)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            with self.bound(params) as module:
                return getattr(module, name)(*args, **kwargs)

        return apply


def _flatten(weights: Mapping[str, Mapping[str, Tree]]) -> dict[str, Tree]:
    return {_flat_name(group, k): x for group, found in weights.items() for k, x in found.items()}
