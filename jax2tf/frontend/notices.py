"""Warnings that arise deep in a conversion. During an export they reach its report too."""

import contextlib
import warnings
from collections.abc import Iterator
from contextvars import ContextVar

_COLLECTED: ContextVar[list[str] | None] = ContextVar("notices", default=None)


class ConversionWarning(UserWarning):
    """The converted function does less than the original, though its results are the same."""


def warn(text: str) -> None:
    """Issue a `ConversionWarning`; under `collecting`, only once for each text."""
    if (collected := _COLLECTED.get()) is not None:
        if text in collected:
            return
        collected.append(text)
    warnings.warn(text, ConversionWarning, stacklevel=2)


@contextlib.contextmanager
def collecting() -> Iterator[list[str]]:
    """Yield a list that fills with the texts passed to `warn`."""
    collected: list[str] = []
    token = _COLLECTED.set(collected)
    try:
        yield collected
    finally:
        _COLLECTED.reset(token)
