"""Building HTML from text, which is always escaped."""

from collections.abc import Iterable, Sequence
from html import escape

import numpy as np


class Markup(str):
    """HTML that `element` has made, and so does not escape again."""


def element(tag: str, *children: str, **attributes: object) -> Markup:
    """Makes an element. An attribute's `_` becomes `-`, except at the end, as in `class_`."""
    listed = "".join(
        f' {name.rstrip("_").replace("_", "-")}="{escape(str(value))}"'
        for name, value in attributes.items()
    )
    inside = "".join(x if isinstance(x, Markup) else escape(x, quote=False) for x in children)
    return Markup(f"<{tag}{listed}>{inside}</{tag}>")


def bullets(texts: Iterable[str]) -> Markup:
    return element("ul", *(element("li", text) for text in texts))


def table(titles: Sequence[str], rows: Iterable[Sequence[str]]) -> Markup:
    """Makes a table, without the columns that are empty."""
    columns = [column for column in zip(titles, *rows) if any(column[1:])]
    lines = (
        element("tr", *(element("td" if place else "th", cell) for cell in line))
        for place, line in enumerate(zip(*columns))
    )
    return element("table", *lines)


def percent(share: float | None) -> str:
    """Formats a share with two decimals, or two significant digits if it is under 0.1%."""
    if share is None:
        return ""
    return np.format_float_positional(100 * share, 2, fractional=share >= 1e-3, trim="-") + "%"
