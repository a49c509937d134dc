"""A plain function as `fn(params, *inputs)`, with a reading of the checkpoint that it accepts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax2tf.errors import InputError, listing, summary
from jax2tf.frontend import shape_errors
from jax2tf.frontend.trees import Tree
from jax2tf.loading import calling
from jax2tf.loading.layouts import in_natural_order, layouts, sorted_levels
from jax2tf.loading.request import (
    INFERENCE_FLAGS,
    Model,
    Request,
    blame_input,
    declared,
    needs_weights,
    trace_error,
    traced,
)
from jax2tf.loading.weights import Saved, describe_array

_WEIGHT_PARAMETERS = {"params", "variables", "weights"}


def from_function(function: Any, own_params: Tree, request: Request) -> Model:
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
    arrange = calling.arrangement(request.name, parameters, names, request.constants)

    def apply(params: Tree, *inputs: Tree) -> Tree:
        args, kwargs = arrange((params, *inputs) if takes_params else inputs)
        return function(*args, **kwargs)

    if (saved := request.saved()) is None:
        return Model(apply, {} if own_params is None else own_params)
    if own_params is None:
        return Model(apply, accepted_layout(apply, saved, request))
    if isinstance(own_params, Mapping) and "params" in own_params:
        return Model(apply, saved.fill(own_params))
    return Model(apply, saved.fill({"params": own_params})["params"])


def _weights_parameter(parameters: list[inspect.Parameter], request: Request) -> str:
    """The parameter called params or variables, or else the first."""
    if calling.takes_any_positional(parameters[:1]):
        return "the weights"
    names = [p.name for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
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
        raise needs_weights(request, f"takes '{absent[0]}'")
    needed = calling.required(parameters, {*request.constants, *INFERENCE_FLAGS})
    if len(needed) == len(request.inputs) + 1 and needed[0] not in request.inputs:
        raise InputError(
            f"{request.name} takes ({', '.join(needed)}), one more than is given; if {needed[0]} "
            "is its weights, add --params, and otherwise add an --input or a --kwarg"
        )


def accepted_layout(apply: Callable[..., Tree], checkpoint: Saved, request: Request) -> Tree:
    failures = []
    for changes, as_saved in layouts(checkpoint):
        model = Model(apply, in_natural_order(as_saved))
        if (error := trace_error(model, request)) is None:
            if changes:
                request.note(f"{request.name} gets {checkpoint.label} with {'; '.join(changes)}")
            _note_order(model, as_saved, request)
            return model.params
        failures.append((error, model))
    # A layout that got past the look-ups has the error that the user needs to see.
    if failures:
        error, model = min(failures, key=lambda failure: _is_lookup_failure(failure[0]))
        blame_input(request, shape_errors.sizes_in(error), lambda other: traced(model, other))
    else:
        error = None
    held = listing(f"{'/'.join(k)} {describe_array(v)}" for k, v in checkpoint.arrays().items())
    cause = f": {summary(error)}" if error else ""
    raise InputError(
        f"{request.name} fails on {checkpoint.label}{cause}\nThe checkpoint holds {held}, and "
        f"the inputs are declared as {declared(request)}."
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
    """safetensors and Orbax sort their keys, which changes a function that loops over them."""
    if not (levels := list(sorted_levels(as_saved))):
        return
    doubtful = {frozenset(level) for level in levels}

    def turned(tree: Tree) -> Tree:
        if not isinstance(tree, dict):
            return list(map(turned, tree)) if isinstance(tree, list) else tree
        names = reversed(tree) if frozenset(tree) in doubtful else tree
        return {name: turned(tree[name]) for name in names}

    other = Model(model.fn, turned(model.params))
    if trace_error(other, request) or str(traced(other, request)) != str(traced(model, request)):
        request.note(
            f"{request.name} depends on the order of its weights' keys, which the file may have "
            f"sorted; it gets them as {listing(in_natural_order(levels[0]))}. If that is wrong, "
            "look the weights up by name"
        )
