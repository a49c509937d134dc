"""A plain function as `fn(params, *inputs)`, with a reading of the checkpoint that it accepts."""

import inspect
from collections.abc import Callable, Mapping
from typing import Any

from jax2tf.cli import calling
from jax2tf.cli.failures import summary
from jax2tf.cli.layouts import layouts
from jax2tf.cli.request import (
    INFERENCE_FLAGS,
    Model,
    Request,
    needs_weights,
    trace_error,
)
from jax2tf.cli.weights import (
    Checkpoint,
    describe_array,
    listing,
)
from jax2tf.errors import InputError

_WEIGHT_PARAMETERS = {"params", "variables", "weights"}


def from_function(function: Any, own_params: Any, request: Request) -> Model:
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

    def apply(params: Any, *inputs: Any) -> Any:
        args, kwargs = arrange((params, *inputs) if takes_params else inputs)
        return function(*args, **kwargs)

    if request.checkpoint is None:
        return Model(apply, {} if own_params is None else own_params)
    if own_params is None:
        return _with_accepted_layout(apply, request.checkpoint, request)
    if isinstance(own_params, Mapping) and "params" in own_params:
        return Model(apply, request.checkpoint.fill(own_params))
    return Model(apply, request.checkpoint.fill({"params": own_params})["params"])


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


def _with_accepted_layout(
    apply: Callable[..., Any], checkpoint: Checkpoint, request: Request
) -> Model:
    errors = []
    for changes, params in layouts(checkpoint):
        error = trace_error(Model(apply, params), request)
        if error is None:
            if changes:
                request.note(f"{request.name} gets {checkpoint.label} with {'; '.join(changes)}")
            return Model(apply, params)
        errors.append(error)
    # A layout that got past the look-ups has the error that the user needs to see.
    error = min(errors, key=_is_lookup_failure, default=None)
    held = listing(f"{'/'.join(k)} {describe_array(v)}" for k, v in checkpoint.arrays().items())
    cause = f": {summary(error)}" if error else ""
    raise InputError(
        f"{request.name} fails on {checkpoint.label}{cause}\nThe checkpoint holds {held}."
    ) from error


def _is_lookup_failure(error: Exception) -> bool:
    name = type(error).__name__
    return (
        isinstance(error, LookupError | AttributeError)
        or "NotFound" in name
        or "InvalidVariables" in name
        or any(kind in str(error) for kind in ("list indices", "'dict'", "'str'"))
    )
