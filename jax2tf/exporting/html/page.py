"""The report as one HTML page, which needs no other file and runs no script.

Every error and share on it is a percentage. All text from the report goes through `element`.
"""

from collections.abc import Iterator, Sequence

from jax2tf.exporting.html import layers
from jax2tf.exporting.html.markup import Markup, bullets, element, percent, table
from jax2tf.exporting.report import (
    OutputReport,
    Quantization,
    Report,
    code_title,
    content_lines,
    size_text,
)

# By this start, a later export knows the file for a report that it may replace.
PREAMBLE = (
    '<!doctype html><html lang="en"><meta charset="utf-8"><meta name="generator" content="jax2tf">'
)
_STYLE = """
:root { color-scheme: light dark; --line: #8884 }
body { font: 15px/1.5 system-ui, sans-serif; max-width: 52rem; margin: 2rem auto; padding: 0 1rem;
  overflow-wrap: anywhere }
h1 { font-size: 1.5rem } h2 { font-size: 1.1rem; margin-top: 2rem } ul { padding-left: 1.2rem }
small { display: block; font-size: 12px; opacity: .75 }
.cards { display: grid; grid-template-columns: repeat(auto-fit, minmax(9rem, 1fr)); gap: .6rem }
.cards div { border: 1px solid var(--line); border-radius: 10px; padding: .7rem; font-size: 13px }
.cards b { display: block; font-size: 1.25rem }
pre { font-size: 12px; overflow-x: auto; padding: .5rem; border: 1px solid var(--line) }
summary { cursor: pointer }
table { border-collapse: collapse; width: 100%; font-size: 13px }
tr { border-bottom: 1px solid var(--line) }
th, td { text-align: left; vertical-align: top; padding: .3rem }
th:first-child { min-width: 6rem }
th + th, td + td { text-align: right; overflow-wrap: normal }
"""

# A figure, and what it is.
Card = tuple[str, str]


def render(report: Report) -> str:
    cards = (element("div", element("b", figure), text) for figure, text in _cards(report))
    sections = (
        element("section", element("h2", title), *body) for title, body in _sections(report)
    )
    return (
        f'{PREAMBLE}<meta name="viewport" content="width=device-width, initial-scale=1">'
        f"{element('title', report.path.name)}<style>{_STYLE}{layers.STYLE}</style>"
        f"{element('h1', report.path.name)}{element('div', *cards, class_='cards')}"
        f"{''.join(sections)}</html>\n"
    )


def _cards(report: Report) -> Iterator[Card]:
    facts = report.quantization
    needs = f"; needs {report.min_runtime} or later" if report.min_runtime else ""
    yield size_text(report.size_bytes), f"as {report.to}{needs}"
    if facts:
        yield _size_card(report.size_bytes, facts["float_size_bytes"])
    if not report.verified:
        yield "Not verified", "no error was measured"
    elif facts and facts["outputs"]:
        yield from _output_cards(facts)
    elif report.max_error is not None and report.tolerance is not None:
        yield percent(report.max_error), f"largest error; {percent(report.tolerance)} is allowed"


def _size_card(size: int, float_size: int) -> Card:
    change, other = round(size / float_size - 1, 3), f"the {size_text(float_size)} float export"
    if not change:
        return "Same size", f"as {other}"
    return f"{percent(abs(change))} {'larger' if change > 0 else 'smaller'}", f"than {other}"


def _output_cards(facts: Quantization) -> Iterator[Card]:
    outputs = facts["outputs"]
    worst = max(outputs, key=lambda output: output["error"])
    budget = f"; the budget is {percent(facts['budget'])}" if facts["budget"] else ""
    yield percent(worst["error"]), f"error in {_name(worst, outputs)}{budget}"
    for output in outputs:
        if (share := _top_class_agreement(output, outputs)) is not None:
            yield percent(share), f"of the rows of {_name(output, outputs)} have JAX's top class"


def _name(output: OutputReport, outputs: Sequence[OutputReport]) -> str:
    """An output's name, with its signature if there are several."""
    several = len({each["signature"] for each in outputs}) > 1
    return f"“{output['name']}”" + (f" of {output['signature']}" if several else "")


def _top_class_agreement(output: OutputReport, outputs: Sequence[OutputReport]) -> float | None:
    """The share of rows with JAX's argmax, if the output is logits or the model's only one."""
    return output["top_class_agreement"] if output["logits"] or len(outputs) == 1 else None


def _sections(report: Report) -> Iterator[tuple[str, list[Markup]]]:
    """Yields titles and contents, with what the user has to act on first."""
    facts = report.quantization
    if facts and facts["advice"]:
        yield "What would make it smaller", [bullets(facts["advice"])]
    if report.warnings:
        yield "Warnings", [bullets(report.warnings)]
    yield "Verification", list(_verification(report))
    if facts and facts["coverage"]:
        yield "Beyond the examples", [_coverage(facts)]
    if facts and facts["layers"]:
        yield "Error by layer", layers.plot(facts["layers"], report.verified)
        yield "Layers", [layers.layer_table(facts["layers"])]
    yield "The file", [bullets([f"path: {report.path}", *content_lines(report)])]
    if report.code:
        parts = (element("summary", code_title(x)) + element("pre", x["code"]) for x in report.code)
        yield "Loading it", [element("details", Markup(part)) for part in parts]
    for runtime, reasons in report.limits.items():
        basis = f" ({report.limits_basis[runtime]})" if runtime in report.limits_basis else ""
        yield runtime + basis, [bullets(reasons or ["no obstacle"])]


def _verification(report: Report) -> Iterator[Markup]:
    start = "Verified" if report.verified else "Not verified:"
    yield element("p", f"{start} {report.verification}")
    if report.gaps:
        yield bullets(f"not covered: {gap}" for gap in report.gaps)
    if report.verified and (facts := report.quantization) and facts["outputs"]:
        yield element(
            "p",
            "An output's error is the root mean square of its difference from JAX, over its "
            "standard deviation; for logits, a shift of a whole row does not count.",
        )
        yield _outputs(facts["outputs"])


def _outputs(outputs: Sequence[OutputReport]) -> Markup:
    def row(output: OutputReport) -> list[str]:
        divergence = "" if (nats := output["divergence"]) is None else f"{nats:.2g} nats"
        share = _top_class_agreement(output, outputs)
        return [_name(output, outputs), percent(output["error"]), divergence, percent(share)]

    return table(["output", "error", "KL divergence", "JAX's top class"], map(row, outputs))


def _coverage(facts: Quantization) -> Markup:
    rows = ([x["case"], x["handling"], percent(x["error"])] for x in facts["coverage"])
    return table(["case", "handling", "error"], rows)
