"""Writes docs/support.md from the results of tools/conformance.py.

python tools/conformance.py plain xla native tfjs tflite --output results.jsonl
python tools/support_table.py results.jsonl
"""

import argparse
import sys
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from conformance import TARGETS, VERDICTS, Result, read_results

_TITLES = {"tfjs": "TF.js", "tflite": "TFLite"}
_INTRODUCTION = """\
# What converts

Each cell counts the test cases inside the jax wheel that give JAX's answer, out of those tried.
A case that does not is *refused* (an `UnsupportedError` while converting), *wrong* (another value,
shape or dtype) or *crashed* (any other error). TF.js and TFLite are tried on the float32, int32
and bool cases with `assume_finite=False`, TF.js on both its cpu and its wasm backend.

Integers must be equal, and float32 within 1e-4, or 2e-3 for factorisations and iterative
functions. Results that are unique only up to sign, order or ties are compared by their invariants.

This page is generated, from runs on the CPU:

    python tools/conformance.py {targets} --output results.jsonl
    python tools/support_table.py results.jsonl
"""


def _table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [header, ["---"] * len(header), *rows]
    cells = ([str(cell).replace("|", "\\|") for cell in line] for line in lines)
    return "".join(f"| {' | '.join(line)} |\n" for line in cells)


def _cell(counts: Counter[str]) -> str:
    if not counts:
        return ""
    faults = [f", **{counts[kind]} {kind}**" for kind in ("wrong", "crashed") if counts[kind]]
    return f"{counts['ok']}/{counts.total()}{''.join(faults)}"


def page(results: Sequence[Result]) -> str:
    results = [result for result in results if result.verdict in VERDICTS]
    totals = {
        target: Counter(r.verdict for r in results if r.target == target) for target in TARGETS
    }
    titles = {target: _TITLES.get(target, target) for target in TARGETS if totals[target]}
    cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    refusals: dict[str, Counter[str]] = defaultdict(Counter)
    for result in results:
        cells[result.group, result.target][result.verdict] += 1
        if result.verdict == "refused":
            refusals[result.detail][result.group] += 1

    def total(target: str) -> list[object]:
        counts = totals[target]
        share = f"{counts['ok'] / counts.total():.1%}"
        versions = ", ".join(sorted({r.jax for r in results if r.target == target} - {""}))
        return [titles[target], *(counts[verdict] for verdict in VERDICTS), share, versions]

    groups = sorted({result.group for result in results})
    rows = [[f"`{group}`", *(_cell(cells[group, target]) for target in titles)] for group in groups]
    reasons = [
        [reason, ", ".join(f"`{group}` {count}" for group, count in sorted(counts.items()))]
        for reason, counts in sorted(refusals.items())
    ]
    sections = [
        _INTRODUCTION.format(targets=" ".join(titles)),
        "## Totals\n\n" + _table(["target", *VERDICTS, "share ok", "jax"], map(total, titles)),
        "## By primitive\n\n" + _table(["group", *titles.values()], rows),
    ]
    if reasons:
        sections.append("## What is refused\n\n" + _table(["reason", "cases"], reasons))
    return "\n".join(sections)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("results", nargs="+", type=Path)
    parser.add_argument(
        "--output", type=Path, default=Path(__file__).parents[1] / "docs/support.md"
    )
    options = parser.parse_args()
    try:
        results = read_results(options.results)
    except (OSError, TypeError, ValueError) as error:
        sys.exit(f"these are not results of tools/conformance.py: {error}")
    if not results:
        sys.exit("there are no results; run tools/conformance.py with --output first")
    options.output.write_text(page(results))


if __name__ == "__main__":
    main()
