"""How an export's named inputs reach the parameters of the user's function."""

import inspect
from collections.abc import Callable, Sequence

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Tree


def takes_keywords(fn: Callable[..., Tree], inputs: Sequence[str], has_state: bool = False) -> bool:
    """Whether the inputs go by name, since each is named after a parameter; else, in order."""
    first = ["params", "state"][: 1 + has_state]
    call = f"fn({', '.join([*first, *inputs])})"
    if not callable(fn):
        raise InputError(f"export takes a function, to call as {call}, not {type(fn).__name__}")
    if hasattr(fn, "apply") and hasattr(fn, "init"):
        raise InputError(f"export takes a function, to call as {call}; pass the module's .apply")
    try:
        # A decorator such as jax.jit hides the names, and one that adds arguments, the count.
        named, outer = inspect.signature(fn), inspect.signature(fn, follow_wrapped=False)
    except ValueError:  # A built-in that does not tell its parameters.
        return False
    places = list(named.parameters)[len(first) :]
    in_order = places[: len(inputs)] == list(inputs) and not _misfit(named, *first, *inputs)
    if set(inputs) <= set(places) and not in_order:
        keywords = dict.fromkeys(inputs)
        if not _misfit(named, *first, **keywords) and not _misfit(outer, *first, **keywords):
            return True
    if reason := _misfit(outer, *first, *inputs):
        raise InputError(
            f"export calls {call}, even if params is None, and the function does not take that: "
            f"{reason}. Wrap it in a lambda that does"
        )
    for name, place in zip(inputs, places):
        if name != place and name in places[: len(inputs)] and _is_plain(named, name, place):
            raise InputError(
                f"in order, the input '{name}' would go to the function's parameter '{place}', "
                f"and not to its '{name}'; reorder the inputs, or name each after its parameter"
            )
    return False


def _misfit(signature: inspect.Signature, /, *args: object, **kwargs: object) -> str:
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def _is_plain(signature: inspect.Signature, *names: str) -> bool:
    kinds = {signature.parameters[name].kind for name in names}
    return kinds == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
