"""Adding what the formats declare to the signature and the docstring of `export`."""

import inspect
import string
import textwrap
from collections.abc import Callable
from typing import ParamSpec, TypeVar

from jax2tf.backends import selection

_P = ParamSpec("_P")
_T = TypeVar("_T")


def with_format_options(function: Callable[_P, _T]) -> Callable[_P, _T]:
    """Shows each format's options in the place of `**format_options`, to `help` and the docs."""
    signature = inspect.signature(function)
    *parameters, _ = signature.parameters.values()
    doc = string.Template(inspect.cleandoc(function.__doc__ or "")).substitute(
        FORMATS=", ".join(f'"{name}"' for name in selection.formats_for()),
        QUANTIZATIONS=selection.quantization_choices(),
    )
    for name, option in selection.all_options().items():
        kind = inspect.Parameter.KEYWORD_ONLY
        parameters.append(
            inspect.Parameter(name, kind, default=option.default, annotation=option.annotation)
        )
        text = f"{name}: {selection.option_doc(name)}"
        doc += "\n" + textwrap.fill(text, 96, initial_indent="  ", subsequent_indent="    ")
    function.__doc__ = doc
    vars(function)["__signature__"] = signature.replace(parameters=parameters)
    return function
