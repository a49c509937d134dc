"""Rendering a chat template as Hugging Face does, in Jinja's sandbox: it comes from a file."""

import datetime
import functools
import json
import re
from collections.abc import Callable, Mapping, Sequence
from typing import NoReturn

from jax2tf.errors import InputError, summary

# Has a "role" and a "content".
Message = Mapping[str, str]


def render(template: str, variables: Mapping[str, str], messages: Sequence[Message]) -> str:
    """Returns the conversation as the model reads it, up to where its answer starts."""
    try:
        return _compiled(template)(messages=messages, add_generation_prompt=True, **variables)
    except Exception as error:  # A template's expressions can raise anything.
        raise InputError(f"the chat template failed: {summary(error)}") from error


def without_training_marks(template: str) -> str:
    """Returns the template with Hugging Face's own `generation` blocks as ordinary ones."""
    template = re.sub(r"(\{%[-+]?\s*)generation(\s*[-+]?%\})", r"\1if true\2", template)
    return re.sub(r"(\{%[-+]?\s*)endgeneration(\s*[-+]?%\})", r"\1endif\2", template)


@functools.cache
def _compiled(template: str) -> Callable[..., str]:
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    def refuse(message: str) -> NoReturn:
        raise ValueError(message)

    jinja = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
    )
    jinja.filters["tojson"] = functools.partial(json.dumps, ensure_ascii=False)
    names = {
        "raise_exception": refuse,
        "strftime_now": lambda pattern: datetime.datetime.now().strftime(pattern),
        "tools": None,
        "documents": None,
    }
    return jinja.from_string(template, names).render
