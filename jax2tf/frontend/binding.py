"""How an export's named inputs reach the parameters of the user's function."""

import inspect
from collections.abc import Sequence

from jax2tf.errors import InputError
from jax2tf.frontend.trees import Function


def takes_keywords(fn: Function, inputs: Sequence[str], has_state: bool = False) -> bool:
    """Whether to pass the inputs to `fn` by keyword, as opposed to by position.

    Raises if neither works, or if by position an input would reach a parameter that has another
    input's name.
    """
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
    names = list(named.parameters)[len(first) :]
    in_order = names[: len(inputs)] == list(inputs) and not _bind_error(named, *first, *inputs)
    if set(inputs) <= set(names) and not in_order:
        keywords = dict.fromkeys(inputs)
        if not _bind_error(named, *first, **keywords) and not _bind_error(
            outer, *first, **keywords
        ):
            return True
    if reason := _bind_error(outer, *first, *inputs):
        raise InputError(
            f"export calls {call}, even if params is None, and the function does not take that: "
            f"{reason}. Wrap it in a lambda that does"
        )
    for name, parameter in zip(inputs, names):
        is_swapped = name != parameter and name in names[: len(inputs)]
        if is_swapped and _allow_keywords(named, name, parameter):
            raise InputError(
                f"in order, the input '{name}' would go to the function's parameter '{parameter}', "
                f"and not to its '{name}'; reorder the inputs, or name each after its parameter"
            )
    return False


def _bind_error(signature: inspect.Signature, /, *args: object, **kwargs: object) -> str:
    """Why a call with these arguments would not bind; empty if it would."""
    try:
        signature.bind(*args, **kwargs)
    except TypeError as error:
        return str(error)
    return ""


def _allow_keywords(signature: inspect.Signature, *names: str) -> bool:
    kinds = {signature.parameters[name].kind for name in names}
    return kinds == {inspect.Parameter.POSITIONAL_OR_KEYWORD}
