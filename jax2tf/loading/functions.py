"""Loading a plain function, by finding a layout of the checkpoint on which it traces."""

import inspect
from collections.abc import Mapping

from jax2tf.errors import InputError, listing, summary
from jax2tf.frontend import shape_hints
from jax2tf.frontend.trees import Function, Tree
from jax2tf.loading import calling
from jax2tf.loading.layouts import in_natural_order, layouts, sorted_levels
from jax2tf.loading.request import INFERENCE_FLAGS, Model, Request
from jax2tf.loading.weights import SavedWeights, describe_array

_WEIGHT_PARAMETERS = {"params", "variables", "weights"}


def from_function(function: Function, own_params: Tree, request: Request) -> Model:
    """Wrap a function as `fn(params, *inputs)`. `own_params` are weights that came with it."""
    if request.method:
        if not callable(getattr(function, request.method, None)):
            raise InputError(f"{request.name} has no method '{request.method}'; drop --method")
        function = getattr(function, request.method)
    parameters = calling.parameters_of(function)
    takes_params = request.checkpoint is not None or own_params is not None
    names = list(request.inputs)
    if takes_params:
        names.insert(0, _weights_parameter(parameters, request))
    else:
        _check_takes_no_weights(parameters, request)
    build_arguments = calling.argument_builder(request.name, parameters, names, request.constants)

    def apply(params: Tree, *inputs: Tree) -> Tree:
        args, kwargs = build_arguments((params, *inputs) if takes_params else inputs)
        return function(*args, **kwargs)

    if (saved := request.saved()) is None:
        return Model(apply, {} if own_params is None else own_params)
    if own_params is None:
        return Model(apply, find_layout(apply, saved, request))
    if isinstance(own_params, Mapping) and "params" in own_params:
        return Model(apply, saved.fill(own_params))
    return Model(apply, saved.fill({"params": own_params})["params"])


def _weights_parameter(parameters: list[inspect.Parameter], request: Request) -> str:
    """The name of the parameter for the weights: "params" or "variables", or else the first."""
    if calling.takes_varargs(parameters[:1]):
        return "the weights"
    names = calling.names_of(parameters)
    name = next(iter([n for n in names if n in ("params", "variables")] or names), None)
    has_room = len(names) > len(request.inputs) or len(names) < len(parameters)
    if name is None or name in request.inputs or name in request.constants or not has_room:
        raise InputError(
            f"{request.name} takes ({', '.join(names)}), which leaves no place for the weights; "
            "it is called as fn(params, *inputs)"
        )
    return name


def _check_takes_no_weights(parameters: list[inspect.Parameter], request: Request) -> None:
    absent = calling.required(parameters, {*request.constants, *request.inputs})
    if absent and absent[0] in _WEIGHT_PARAMETERS and absent[0] == parameters[0].name:
        raise request.needs_weights(f"takes '{absent[0]}'")
    needed = calling.required(parameters, {*request.constants, *INFERENCE_FLAGS})
    if len(needed) == len(request.inputs) + 1 and needed[0] not in request.inputs:
        raise InputError(
            f"{request.name} takes ({', '.join(needed)}), one more than is given; if {needed[0]} "
            "is its weights, add --params, and otherwise add an --input or a --kwarg"
        )


def find_layout(apply: Function, checkpoint: SavedWeights, request: Request) -> Tree:
    """Return the first layout of the checkpoint with which `apply` traces."""
    failures = []
    for changes, as_saved in layouts(checkpoint):
        model = Model(apply, in_natural_order(as_saved))
        if (error := model.tracing_error(request)) is None:
            if changes:
                request.note(f"{request.name} gets {checkpoint.label} with {'; '.join(changes)}")
            _note_order(model, as_saved, request)
            return model.params
        failures.append((error, model))
    # A layout that got past the look-ups has the error that the user needs to see.
    if failures:
        error, model = min(failures, key=lambda failure: _is_lookup_failure(failure[0]))
        request.check_input_shapes(shape_hints.sizes_in(error), model.trace)
    else:
        error = None
    held = listing(f"{'/'.join(k)} {describe_array(v)}" for k, v in checkpoint.arrays().items())
    cause = f": {summary(error)}" if error else ""
    raise InputError(
        f"{request.name} fails on {checkpoint.label}{cause}\nThe checkpoint holds {held}, and "
        f"the inputs are declared as {request.describe_inputs()}."
    ) from error


def _is_lookup_failure(error: Exception) -> bool:
    name = type(error).__name__
    return (
        isinstance(error, LookupError | AttributeError)
        or "NotFound" in name
        or "InvalidVariables" in name
        or any(kind in str(error) for kind in ("list indices", "'dict'", "'str'"))
    )


def _note_order(model: Model, as_saved: Tree, request: Request) -> None:
    """Warn if the function depends on the order of keys that safetensors or Orbax has sorted."""
    if not (levels := list(sorted_levels(as_saved))):
        return
    sorted_keys = {frozenset(level) for level in levels}

    def reversed_keys(tree: Tree) -> Tree:
        if not isinstance(tree, dict):
            return list(map(reversed_keys, tree)) if isinstance(tree, list) else tree
        names = reversed(tree) if frozenset(tree) in sorted_keys else tree
        return {name: reversed_keys(tree[name]) for name in names}

    other = Model(model.fn, reversed_keys(model.params))
    if other.tracing_error(request) or str(other.trace(request)) != str(model.trace(request)):
        request.note(
            f"{request.name} depends on the order of its weights' keys, which the file may have "
            f"sorted; it gets them as {listing(in_natural_order(levels[0]))}. If that is wrong, "
            "look the weights up by name"
        )
