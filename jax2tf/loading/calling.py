"""Matching named inputs and constants to the parameters of the user's callable."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter
from typing import Any  # noqa: TID251

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Function, Tree

# A model, or another object, of an optional library that has no types for us to name.
LibraryObject = Any
# From the inputs' values, the (args, kwargs) of a call.
BuildArguments = Callable[[Sequence[Tree]], tuple[tuple[Tree, ...], dict[str, Tree]]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Function) -> list[Parameter]:
    """The parameters of a function or of a class's constructor; (*args, **kwargs) if unknown."""
    try:
        return list(inspect.signature(_with_constructor(function)).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", _VARIADIC[0]), Parameter("kwargs", _VARIADIC[1])]


def _with_constructor(function: Function) -> Function:
    """Replace a class by its `__init__`, whose parameters NNX's metaclass would hide."""
    if isinstance(function, functools.partial):
        inner = _with_constructor(function.func)
        return functools.partial(inner, *function.args, **function.keywords)
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        return functools.partial(function.__init__, None)
    return function


def required(parameters: Sequence[Parameter], given: Collection[str] = ()) -> list[str]:
    """The names of the parameters that have no default and are not among `given`."""
    return [
        p.name
        for p in parameters
        if p.default is p.empty and p.kind not in _VARIADIC and p.name not in given
    ]


def names_of(parameters: Sequence[Parameter]) -> list[str]:
    """The parameters' names, without *args and **kwargs."""
    return [p.name for p in parameters if p.kind not in _VARIADIC]


def takes_varargs(parameters: Sequence[Parameter]) -> bool:
    return any(p.kind == Parameter.VAR_POSITIONAL for p in parameters)


def argument_builder(
    label: str,
    parameters: Sequence[Parameter],
    inputs: Sequence[str],
    constants: Mapping[str, object],
) -> BuildArguments:
    """Return a function from the inputs' values to (args, kwargs), or raise if they do not fit.

    An input named after a parameter goes to it; the others fill the remaining positions in order.
    """
    names = names_of(parameters)
    takes = f"{label} takes ({', '.join(names)})"
    _check_constants(takes, parameters, inputs, constants)

    positions = [p.name for p in parameters if p.kind in _POSITIONAL]
    vacant = [name for name in positions if name not in inputs and name not in constants]
    unplaced = [name for name in inputs if name not in names]
    slots = {name: name for name in inputs if name in names} | dict(zip(vacant, unplaced))
    surplus = unplaced[len(vacant) :]
    by_position = takes_varargs(parameters)
    if surplus and len(names) == len(parameters):
        raise InputError(f"{takes}, so there is no place for {', '.join(surplus)} in `inputs`")
    if absent := required(parameters, {*slots, *constants}):
        raise InputError(
            f"{takes}, and nothing is given for {', '.join(absent)}; "
            f"add an input, or for a constant, export a function that passes {absent[0]}=VALUE"
        )

    def build_arguments(values: Sequence[Tree]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
        given = dict(zip(inputs, values))
        kwargs = {slot: given[name] for slot, name in slots.items()} | dict(constants)
        # Positions are used where possible: vmap and static_argnums treat keywords differently.
        args = []
        for name in positions:
            if name not in kwargs:
                break
            args.append(kwargs.pop(name))
        if by_position:
            return (*args, *(given[name] for name in surplus)), kwargs
        return tuple(args), kwargs | {name: given[name] for name in surplus}

    return build_arguments


def _check_constants(
    takes: str, parameters: Sequence[Parameter], inputs: Sequence[str], constants: Collection[str]
) -> None:
    if both := sorted(set(inputs) & set(constants)):
        raise InputError(f"{', '.join(both)} is given both as --input and as --kwarg")
    unknown = [name for name in constants if name not in names_of(parameters)]
    if unknown and not any(p.kind == Parameter.VAR_KEYWORD for p in parameters):
        raise InputError(f"{takes}, so there is no place for --kwarg {', '.join(unknown)}")
