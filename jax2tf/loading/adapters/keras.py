"""The adapter for Keras 3, on its JAX backend."""

import contextlib
from collections.abc import Iterator, Mapping, Sequence

import jax
from jax.tree_util import PyTreeDef

from jax2tf.errors import InputError, summary
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading import calling
from jax2tf.loading.adapters.base import Adapter, inference_arguments, method_call, to_cells
from jax2tf.loading.calling import LibraryObject
from jax2tf.loading.checkpoints import existing_path, on_disk
from jax2tf.loading.request import Request


class Keras(Adapter):
    def __init__(self, model: LibraryObject, own_params: Tree, request: Request) -> None:
        import keras

        if (backend := keras.backend.backend()) != "jax":
            raise InputError(
                f"{request.name} runs on Keras's {backend} backend; set KERAS_BACKEND=jax before "
                "Keras is imported"
            )
        if not model.built:
            raise InputError(f"{request.name} has no weights yet; build it, or call it once")
        self._model = model
        self._variables: dict[str, Tree] = {}
        for variable in model.variables:
            name = f"params/{variable.path}" if variable.trainable else variable.path
            if name in self._variables:
                name += f"_{len(self._variables)}"
            self._variables[name] = variable
        self.has_own_weights = own_params is None and request.checkpoint is None
        self.params = to_cells(self._weights(own_params, request))

    def _values(self) -> dict[str, Tree]:
        return {name: variable.value for name, variable in self._variables.items()}

    def _weights(self, own_params: Tree, request: Request) -> dict[str, Tree]:
        """Load the weights. Keras reads its own files into the model, which is then restored."""
        own = self._values()
        path = request.checkpoint and existing_path(request.checkpoint.path)
        try:
            if path and path.suffix.lower() in (".h5", ".keras"):
                with on_disk(path) as local:
                    self._model.load_weights(str(local))
            elif not path and isinstance(own_params, list | tuple):
                self._model.set_weights(own_params)
            elif saved := request.saved(own_params):
                weights = set(map(id, self._model.weights))
                names = {x.path: k for k, x in self._variables.items() if id(x) in weights}
                filled = saved.fill({"params": {path: own[k] for path, k in names.items()}})
                return own | {names[path]: x for path, x in filled["params"].items()}
            return self._values()
        except (ValueError, OSError) as error:
            if isinstance(error, InputError):
                raise
            raise InputError(f"the weights do not fit {request.name}: {summary(error)}") from error
        finally:
            for name, variable in self._variables.items():
                if variable.value is not own[name]:
                    variable.assign(own[name])

    @contextlib.contextmanager
    def bound(self, params: Tree) -> Iterator[object]:
        import keras

        given = [(variable, params[name].value) for name, variable in self._variables.items()]
        with keras.StatelessScope(given) as scope:
            before = list(map(scope.get_current_value, self._variables.values()))
            yield self._model
        for (name, variable), old in zip(self._variables.items(), before):
            if (new := scope.get_current_value(variable)) is not old:
                params[name].value = new

    def method(self, request: Request) -> Function:
        model, name, names = self._model, request.method or "__call__", list(request.inputs)
        nested = getattr(model, "input", None) if name == "__call__" else None
        if name != "__call__":
            build_arguments = method_call(model, request)[1]
        elif nested is not None and len(jax.tree.leaves(nested)) == len(names):
            build_arguments = _as_one_argument(nested, names, request.constants)
        else:
            label = f"{request.name}.call"
            build_arguments = inference_arguments(label, model.call, request.silent(), model)
            build_arguments = _with_constants_by_name(build_arguments, model.call)

        def apply(params: Tree, *inputs: Tree) -> Tree:
            args, kwargs = build_arguments(inputs)
            with self.bound(params):
                return getattr(model, name)(*args, **kwargs)

        return apply


def _with_constants_by_name(
    build_arguments: calling.BuildArguments, call: Function
) -> calling.BuildArguments:
    """Pass all but the first argument by keyword, since Keras takes only arrays by position."""
    parameters = calling.parameters_of(call)

    def rebuild(inputs: Sequence[Tree]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        args, kwargs = build_arguments(inputs)
        return args[:1], kwargs | {p.name: x for p, x in zip(parameters[1:], args[1:])}

    return build_arguments if calling.takes_varargs(parameters) else rebuild


def _as_one_argument(
    nested: Tree, names: list[str], constants: Mapping[str, object]
) -> calling.BuildArguments:
    """Nest the inputs as a functional model takes them: by its names if given, else in order."""
    leaves = jax.tree.leaves(nested)
    structure: PyTreeDef = jax.tree.structure(nested)
    own = sorted(nested) if isinstance(nested, dict) else [x.name for x in leaves]
    if set(own) != set(names) and isinstance(nested, dict) and len(names) > 1:
        raise InputError(f"the model's inputs are {own}, and {names} are given; use its names")
    order = [names.index(name) for name in own] if set(own) == set(names) else range(len(names))
    kwargs = {"training": False, **constants}
    return lambda inputs: ((structure.unflatten(inputs[i] for i in order),), kwargs)
