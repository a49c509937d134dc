"""Writes docs/support.md from the results of tools/functions.py and tools/conformance.py.

python tools/support_table.py functions.jsonl results.jsonl

A section of the page for which no results are given stays as it is.
"""

import argparse
import re
import sys
import textwrap
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from pathlib import Path

from conformance import EXACT, MODES, TARGETS
from sweep import FORMATS, MICRO, VERDICTS, Result, read_results

_TITLES = {"savedmodel": "SavedModel", "tfjs": "TF.js", "tflite": "TFLite", "onnx": "ONNX"}
_TITLES |= {MICRO: "Micro"}
_INTRODUCTION = """\
# What converts

Ask about your own model first. This lists for each format what cannot be converted, if anything:

```python
print(jax2tf.check(fn, params, inputs={"image": "float32[b,224,224,3]"}))
```

The tables below count test cases, run on the CPU. A case is *ok* if it gives JAX's answer, and
otherwise *refused* (an `UnsupportedError` or `InputError` that says what to do), *wrong* (another
value, shape or dtype) or *crashed* (any other error). TF.js runs on both its cpu and wasm backends.
"""
_REGENERATING = """\
## Regenerating this page

Run the command of a section, then this. Sections that have no results stay as they are.

    python tools/support_table.py results.jsonl
"""
_FUNCTIONS = """\
## Functions, with `export`'s defaults

One call of each public function of `jax.numpy`, `jax.nn`, `jax.scipy`, `jax.image` and
`jax.random` is exported and verified, with a dynamic dimension wherever JAX can trace one. The
file then runs on three other sets of inputs. Integers must be equal, and floats within 1e-3, or
near zero within 1e-5 of the largest value. Complex results are returned as their two parts, and
eigenvectors and singular vectors are compared up to sign.

    python tools/functions.py {targets} --output results.jsonl
"""
_DEFAULTS = """\
## Primitives, with `export`'s defaults

These are the test cases in the jax wheel. TF.js and TFLite get the float32, int32 and bool ones,
and ONNX those of bool, every integer dtype, float16, float32 and float64. Integers must be equal,
and float32 within 1e-4, or 2e-3 for factorisations and iterative functions. Results that are unique
only up to sign, order or ties are compared by their invariants. TF.js cannot read the sign of a
NaN, nor can ONNX before opset 26, so their `top_k` is wrong on a negative one: JAX ranks that last.

    python tools/conformance.py {targets} --output results.jsonl
"""
_FUNCTIONS_ON_MICRO = """\
## Functions, on TFLite Micro

A sample of the same calls, with fixed sizes.

    python tools/functions.py {targets} --static --sample 200 --output results.jsonl
"""
_ON_MICRO = """\
## Primitives, on TFLite Micro

The same float32, int32 and bool cases and tolerances, on the `tflite-micro` wheel. Micro cannot
read the sign of a NaN either.

    python tools/conformance.py {targets} --per-group 5 --output results.jsonl
"""
_OTHER_MODES = """\
## Primitives, with `convert` and with `assume_finite=False`

The same cases and tolerances, in the three modes of `convert`, and on TF.js and TFLite with
`assume_finite=False`.

    python tools/conformance.py {targets} --output results.jsonl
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


def _is_function(result: Result) -> bool:
    return result.group.startswith("jax.")


def _cases(results: Sequence[Result], on_any_target: int) -> str:
    """Says which of the cases were run on one target."""
    if _is_function(results[0]):
        tried = f"{len(results)} of {on_any_target}" if len(results) < on_any_target else "all"
        return f"{tried}; {sum(r.mode == 'dynamic' for r in results)} with a dynamic dimension"
    samples = sorted({f"`{r.mode}`" for r in results if r.mode})
    return f"a sample: {', '.join(samples)}" if samples else "all"


def _by_reason(
    title: str,
    results: Iterable[Result],
) -> list[str]:
    reasons = defaultdict(list)
    for result in results:
        reasons[result.detail].append(result)
    rows = [[reason, _names(members)] for reason, members in sorted(reasons.items())]
    return [f"### {title}\n\n" + _table(["reason", "cases"], rows)] if rows else []


def _names(results: list[Result]) -> str:
    if _is_function(results[0]):
        return ", ".join(sorted({f"`{r.name.removeprefix('jax.')}`" for r in results}))
    counts = Counter(result.group for result in results)
    return ", ".join(f"`{group}` {count}" for group, count in sorted(counts.items()))


def _by_group(tried: Sequence[Result], titles: dict[str, str]) -> list[str]:
    """A table of the modules or primitives that have a case that is not ok, then the others."""
    cells: dict[tuple[str, str], Counter[str]] = defaultdict(Counter)
    for result in tried:
        cells[result.group, result.target][result.verdict] += 1
    failing = sorted({result.group for result in tried if result.verdict != "ok"})
    passing = sorted({result.group for result in tried}.difference(failing))
    unit = "module" if _is_function(tried[0]) else "primitive"
    parts = [f"### By {unit}\n"]
    if failing:
        rows = [[f"`{x}`", *(_cell(cells[x, target]) for target in titles)] for x in failing]
        parts.append(_table([unit, *titles.values()], rows))
    if passing:
        names = ", ".join(f"`{group}`" for group in passing)
        parts.append(textwrap.fill(f"Every case that was tried is ok for {names}.", 100) + "\n")
    return parts


def _section(text: str, results: Sequence[Result]) -> str:
    tried = [result for result in results if result.verdict in VERDICTS]
    by_target = {t: own for t in TARGETS if (own := [r for r in tried if r.target == t])}
    titles = {t: _TITLES.get(t.removesuffix("-exact"), t) for t in by_target}

    def total(target: str) -> list[object]:
        own = by_target[target]
        counts = Counter(result.verdict for result in own)
        share = f"{counts['ok'] / counts.total():.1%}"
        versions = ", ".join(sorted({result.jax for result in own} - {""}))
        cases = _cases(own, len({result.name for result in tried}))
        return [titles[target], *(counts[each] for each in VERDICTS), share, versions, cases]

    left_out = (r for r in results if r.verdict == "skipped" and _is_function(r))
    parts = [
        text.format(targets=" ".join(titles)),
        _table(["target", *VERDICTS, "share ok", "jax", "cases"], map(total, titles)),
        *_by_group(tried, titles),
        *_by_reason("What is refused", (r for r in tried if r.verdict == "refused")),
        *_by_reason("What is not tried", left_out),
    ]
    return "\n".join(parts)


def page(results: Sequence[Result], earlier: str = "") -> str:
    """The page's text. A section that has no results is taken from the `earlier` page."""
    kept = {text.splitlines()[0]: text for text in re.split(r"\n(?=## )", earlier) if text}
    primitives = [result for result in results if not _is_function(result)]
    sections = {
        _FUNCTIONS: [x for x in results if _is_function(x) and x.target != MICRO],
        _DEFAULTS: [result for result in primitives if result.target in FORMATS],
        _FUNCTIONS_ON_MICRO: [x for x in results if _is_function(x) and x.target == MICRO],
        _ON_MICRO: [result for result in primitives if result.target == MICRO],
        _OTHER_MODES: [result for result in primitives if result.target in (*MODES, *EXACT)],
    }
    texts = (
        _section(text, own) if own else kept.get(text.splitlines()[0])
        for text, own in sections.items()
    )
    return "\n".join([_INTRODUCTION, *filter(None, texts), _REGENERATING])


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
        sys.exit(f"these are not results of tools/functions.py or tools/conformance.py: {error}")
    if not results:
        sys.exit("there are no results; run tools/conformance.py with --output first")
    earlier = options.output.read_text() if options.output.exists() else ""
    options.output.write_text(page(results, earlier))


if __name__ == "__main__":
    main()
