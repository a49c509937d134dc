"""The report as one page, which needs no other file and runs no script."""

import math
import os
from collections.abc import Iterable, Sequence
from html import escape
from pathlib import Path
from typing import Any

from jax2tf.backends.common import atomic, remote, scratch
from jax2tf.errors import ExportError, InputError
from jax2tf.exporting.report import Report, size_text

_START = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="jax2tf">'
)
_STYLE = """
:root { color-scheme: light dark; --line: #8884; --narrow: #2f6fdf; --wide: #e08a00 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 62rem; margin: 2rem auto; padding: 0 1rem }
h1 { font-size: 1.5rem; overflow-wrap: anywhere } h2 { font-size: 1.1rem; margin-top: 2rem }
.cards { display: flex; flex-wrap: wrap; gap: 1rem }
.cards div { flex: 1 1 10rem; border: 1px solid var(--line); border-radius: 10px; padding: 1em }
.cards b { display: block; font-size: 1.6rem }
table { border-collapse: collapse; width: 100%; font-size: 13px }
th, td { text-align: left; padding: .3rem .6rem; border-bottom: 1px solid var(--line) }
td { overflow-wrap: break-word; max-width: 20rem } pre { white-space: pre-wrap; font-size: 13px }
svg { width: 100% } svg text { font-size: 12px; fill: currentColor }
svg line { stroke: var(--line) }
.narrow { fill: var(--narrow); color: var(--narrow) }
.wide { fill: var(--wide); color: var(--wide) }
.spared { fill: var(--wide); opacity: .25 }
"""
_WIDTH, _HEIGHT, _MARGIN = 960, 240, 56


def checked_path(path: str | os.PathLike[str], export: Path, overwrite: bool) -> Path:
    page, export = (
        x if remote.is_remote(x) else x.resolve() for x in (remote.location(path), export)
    )
    if remote.is_remote(page) == remote.is_remote(export) and export in (page, *page.parents):
        raise InputError(f"the HTML report {page} would lie in the export; put it beside that")
    with remote.reaching(page):
        folders = [] if remote.is_remote(page) else filter(Path.exists, page.parents)
        if page.is_dir() or page in export.parents or not all(x.is_dir() for x in folders):
            raise InputError(f"cannot write the HTML report to {page}; name a file in a folder")
        _check_contents(page, overwrite)
    return page


def _check_contents(page: Path, overwrite: bool) -> None:
    if not page.exists():
        return
    with page.open("rb") as file:
        if file.read(len(_START)) != _START.encode():
            raise InputError(f"{page} is no report of ours, so it is left alone; choose another")
    if not overwrite:
        raise InputError(f"{page} holds a report; replace it with overwrite=True")


def write(report: Report, path: Path, overwrite: bool = False) -> None:
    """The export is in place by now, so a failure is only a warning, unless `path` was taken."""
    try:
        parent = None if remote.is_remote(path) else path.parent
        if parent:
            parent.mkdir(parents=True, exist_ok=True)
        with scratch.folder(parent, path.name) as folder, remote.reaching(path):
            (staged := folder / "page").write_text(_page(report), "utf-8", "replace")
            if not atomic.add(staged, path):
                _check_contents(path, overwrite)
                atomic.replace(staged, path)
    except InputError as error:
        raise InputError(f"{report.path} is exported, but without its page: {error}") from None
    except (OSError, ExportError) as error:
        report.warnings.append(f"the HTML report could not be written: {error}")


def _page(report: Report) -> str:
    facts, title = report.quantization, escape(report.path.name)
    cards = [(size_text(report.size_bytes), f"as {report.to}")]
    parts = []
    if facts:
        whole = facts["float_size_bytes"]
        cards.append((f"{whole / report.size_bytes:.1f} times", f"smaller than {size_text(whole)}"))
        if worst := max(facts["outputs"], key=lambda output: output["error"], default=None):
            budget = f", of a budget of {facts['budget']:.1%}" if facts["budget"] else ""
            cards.append(
                (f"{worst['error']:.2%}", f"error over the spread of {worst['name']}{budget}")
            )
            if (same := worst["top_class_agreement"]) is not None:
                cards.append((f"{same:.1%}", "have JAX's top class"))
        parts += _layers(facts["layers"]) if facts["layers"] else []
    shown = "".join(f"<div><b>{escape(big)}</b>{escape(small)}</div>" for big, small in cards)
    return (
        f'{_START}<meta name="viewport" content="width=device-width"><title>{title}</title>'
        f'<style>{_STYLE}</style><h1>{title}</h1><div class="cards">{shown}</div>{"".join(parts)}'
        f"<h2>Summary</h2><pre>{escape(str(report))}</pre></html>\n"
    )


def _row(tag: str, cells: Iterable[object]) -> str:
    return "<tr>" + "".join(f"<{tag}>{escape(str(cell))}</{tag}>" for cell in cells) + "</tr>"


def _layers(layers: Sequence[dict[str, Any]]) -> list[str]:
    rows = (
        (
            x["name"],
            x["precision"],
            f"{x['weights']:,}",
            f"{x['error']:.2%}",
            x["reason"],
            x["source"],
        )
        for x in sorted(layers, key=lambda layer: not layer["reason"])
    )
    return [
        "<h2>Error by layer</h2><p>What each layer adds to its own results, over their standard "
        'deviation, in the order in which they run: <b class="narrow">as asked</b>, or '
        '<b class="wide">kept wider</b>, with what that spared in a paler colour.</p>',
        _plot(layers),
        "<h2>Layers</h2><table>",
        _row("th", ["layer", "precision", "weights", "error", "kept wider, since", "source"]),
        *(_row("td", row) for row in rows),
        "</table>",
    ]


def _plot(layers: Sequence[dict[str, Any]]) -> str:
    """On a scale of four decades."""
    top = math.ceil(math.log10(min(max(1e-3, *(x["error_as_asked"] for x in layers)), 10)))

    def level(error: float) -> float:
        return 10 + _HEIGHT * min(max((top - math.log10(error + 1e-30)) / 4, 0), 0.995)

    marks = [
        f'<line x1="{_MARGIN}" x2="{_WIDTH}" y1="{level(x):.1f}" y2="{level(x):.1f}"/>'
        f'<text x="{_MARGIN - 6}" y="{level(x) + 4:.1f}" text-anchor="end">{100 * x:g}%</text>'
        for x in (10.0 ** (top - n) for n in range(5))
    ]
    step = min((_WIDTH - _MARGIN) / len(layers), 60)
    for place, layer in enumerate(layers):
        tip = escape(f"{layer['name']}: {layer['error']:.2%} in {layer['precision']}")
        kind = "wide" if layer["reason"] else "narrow"
        marks += [
            f'<rect class="{style}" x="{_MARGIN + place * step + 1:.1f}" y="{level(error):.1f}" '
            f'width="{0.8 * step:.1f}" height="{10 + _HEIGHT - level(error):.1f}">'
            f"<title>{tip}</title></rect>"
            for style, error in (("spared", layer["error_as_asked"]), (kind, layer["error"]))
        ]
    return (
        f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT + 20}" role="img" aria-label="Error by layer">'
        f"{''.join(marks)}</svg>"
    )
