"""Passes the named inputs and the constants to the user's callable."""

import functools
import inspect
from collections.abc import Callable, Collection, Mapping, Sequence
from inspect import Parameter

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree

Arrange = Callable[[Sequence[Tree]], tuple[tuple[Tree, ...], dict[str, Tree]]]

_POSITIONAL = (Parameter.POSITIONAL_ONLY, Parameter.POSITIONAL_OR_KEYWORD)
_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def parameters_of(function: Callable[..., Tree]) -> list[Parameter]:
    try:
        return list(inspect.signature(_with_constructor(function)).parameters.values())
    except (TypeError, ValueError):
        return [Parameter("args", _VARIADIC[0]), Parameter("kwargs", _VARIADIC[1])]


def _with_constructor(function: Callable[..., Tree]) -> Callable[..., Tree]:
    """NNX's metaclass hides a class's arguments behind (*args, **kwargs)."""
    if isinstance(function, functools.partial):
        inner = _with_constructor(function.func)
        return functools.partial(inner, *function.args, **function.keywords)
    if inspect.isclass(function) and inspect.isfunction(function.__init__):
        return functools.partial(function.__init__, None)
    return function


def required(parameters: Sequence[Parameter], given: Collection[str] = ()) -> list[str]:
    return [
        p.name
        for p in parameters
        if p.default is p.empty and p.kind not in _VARIADIC and p.name not in given
    ]


def takes_any_positional(parameters: Sequence[Parameter]) -> bool:
    return any(p.kind == Parameter.VAR_POSITIONAL for p in parameters)


def arrangement(
    label: str,
    parameters: Sequence[Parameter],
    inputs: Sequence[str],
    constants: Mapping[str, object],
) -> Arrange:
    """Returns a function from the inputs' values to (args, kwargs).

    An input named after a parameter goes to it; the others fill the free positions in order.
    """
    names = [p.name for p in parameters if p.kind not in _VARIADIC]
    takes = f"{label} takes ({', '.join(names)})"
    _check_constants(takes, parameters, inputs, constants)

    positions = [p.name for p in parameters if p.kind in _POSITIONAL]
    free = [name for name in positions if name not in inputs and name not in constants]
    unplaced = [name for name in inputs if name not in names]
    slots = {name: name for name in inputs if name in names} | dict(zip(free, unplaced))
    surplus = unplaced[len(free) :]
    by_position = takes_any_positional(parameters)
    if surplus and not by_position and not any(p.kind in _VARIADIC for p in parameters):
        raise InputError(f"{takes}, so there is no place for {', '.join(surplus)} in `inputs`")
    if absent := required(parameters, {*slots, *constants}):
        raise InputError(
            f"{takes}, and nothing is given for {', '.join(absent)}; "
            f"add an input, or for a constant, export a function that passes {absent[0]}=VALUE"
        )

    def arrange(values: Sequence[Tree]) -> tuple[tuple[Tree, ...], dict[str, Tree]]:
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

    return arrange


def _check_constants(
    takes: str, parameters: Sequence[Parameter], inputs: Sequence[str], constants: Collection[str]
) -> None:
    if both := sorted(set(inputs) & set(constants)):
        raise InputError(f"{', '.join(both)} is given both as --input and as --kwarg")
    names = [p.name for p in parameters if p.kind not in _VARIADIC]
    unknown = [name for name in constants if name not in names]
    if unknown and not any(p.kind == Parameter.VAR_KEYWORD for p in parameters):
        raise InputError(f"{takes}, so there is no place for --kwarg {', '.join(unknown)}")
