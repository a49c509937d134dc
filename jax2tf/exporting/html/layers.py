"""The HTML report's plot and table of quantised layers."""

import math
import re
from collections.abc import Iterator, Sequence

from jax2tf.exporting.html.markup import Markup, element, percent, table
from jax2tf.exporting.report import LayerReport

STYLE = """
svg { width: 100% } svg text { font: 12px ui-monospace, monospace; fill: currentColor }
svg line { stroke: var(--line) }
.legend span { white-space: nowrap } .legend span::before { content: "■ "; color: var(--colour) }
svg rect { fill: var(--colour) }
.asked { --colour: #2f6fdf } .recipe { --colour: #12a37f }
.wider { --colour: #e08a00 } .avoided { --colour: #e08a0050 }
"""
# The class of a layer's bar, by who chose its precision.
_KINDS = {"precision": "asked", "recipe": "recipe", "budget": "wider", "limit": "wider"}
_LEGEND = {
    "asked": "as asked",
    "recipe": "set by the recipe",
    "wider": "kept wider",
    "avoided": "the error that this avoided",
}
# Heights are in pixels and widths are percentages, so that text keeps its size on a phone.
_LINE, _BAR, _GAP = 14, 7, 6
# A line of a name, broken after a slash if possible, that fits beside the error on a phone.
_NAME_LINE = re.compile(r".{1,32}$|.{1,31}/|.{1,32}")
_DECADES = 4


def plot(layers: Sequence[LayerReport], is_verified: bool) -> list[Markup]:
    """A caption, a legend, and a named bar for each layer."""
    caption = (
        "What each layer adds to its own output, over that output's standard deviation, in the "
        "order in which the layers run. The scale is logarithmic."
    )
    if not is_verified:
        caption += " These are estimates: the export was not verified."
    kinds = {kind for layer in layers for kind, _ in _bars(layer)}
    keys = (element("span", text, class_=kind) for kind, text in _LEGEND.items() if kind in kinds)
    legend = element("p", *(part for key in keys for part in (key, " ")), class_="legend")
    return [element("p", caption), legend, _svg(layers)]


def _bars(layer: LayerReport) -> Iterator[tuple[str, float]]:
    """Yields the class and the error of each bar in a layer's row, from back to front."""
    if layer["chosen_by"] == "budget":
        yield "avoided", layer["error_as_asked"]
    yield _KINDS[layer["chosen_by"]], layer["error"]


def _svg(layers: Sequence[LayerReport]) -> Markup:
    largest = max(1e-3, *(error for layer in layers for _, error in _bars(layer)))
    top = math.ceil(math.log10(min(largest, 10)))
    rows, y = [], _LINE + _GAP
    for layer in layers:
        lines = _NAME_LINE.findall(layer["name"])
        rows.append(_row(layer, lines, y, top))
        y += _LINE * len(lines) + _BAR + _GAP
    return element("svg", *_axis(top, y), *rows, height=y, aria_label="Error by layer")


def _length(error: float, top: int) -> str:
    """A bar's length on an axis that ends at 10**top. It never vanishes, so its colour shows."""
    share = 1 + (math.log10(error) - top) / _DECADES if error > 0 else 0
    return f"{min(max(share, 0.01), 1):.1%}"


def _axis(top: int, height: int) -> Iterator[Markup]:
    for step in range(_DECADES + 1):
        x, label = f"{step / _DECADES:.0%}", percent(10.0 ** (top - _DECADES + step))
        anchor = {0: "start", _DECADES: "end"}.get(step, "middle")
        yield element("text", label, x=x, y=_LINE - 3, text_anchor=anchor)
        yield element("line", x1=x, x2=x, y1=_LINE, y2=height)


def _row(layer: LayerReport, lines: Sequence[str], y: int, top: int) -> Markup:
    bar_y = y + _LINE * len(lines)
    name = (element("tspan", x, x=2, y=y + _LINE * n - 3) for n, x in enumerate(lines, 1))
    bars = (
        element("rect", class_=kind, y=bar_y, width=_length(error, top), height=_BAR)
        for kind, error in _bars(layer)
    )
    return element(
        "g",
        element("title", f"{layer['name']}: {_error(layer)} in {layer['precision']}"),
        element("text", *name),
        element("text", _error(layer), x="100%", y=bar_y - 3, text_anchor="end"),
        *bars,
    )


def _error(layer: LayerReport) -> str:
    return percent(layer["error"]) if layer["error"] else "exact"


def layer_table(layers: Sequence[LayerReport]) -> Markup:
    """A row for each layer, starting with those that do not have the precision that was asked."""

    def row(layer: LayerReport) -> list[str]:
        notes = [layer["source"]]
        if (kind := _KINDS[layer["chosen_by"]]) != "asked":
            notes.append(_LEGEND[kind] + (f": {layer['reason']}" if kind == "wider" else ""))
        name = element("div", layer["name"], *(element("small", note) for note in notes))
        weights = element("small", f"{layer['weights']:,} weights")
        return [name, element("div", layer["precision"], weights), _error(layer)]

    ordered = sorted(layers, key=lambda layer: layer["chosen_by"] == "precision")
    return table(["layer", "precision", "error"], map(row, ordered))
