"""Messages are written for Python. The command shows them with its flags in place of arguments.

`name=value`, `name` in backticks and a bare name with an underscore become the parser's flag of
that name. Text that came from the user, or from someone else's exception, stays as it is.
"""

from __future__ import annotations

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING

from jax2tf.cli.arguments import build_parser
from jax2tf.errors import Jax2TfError

if TYPE_CHECKING:
    from jax2tf.exporting.report import Report

_VALUE = r"""\{[^{}]*\}|"[^"]*"|'[^']*'|\[?\.\.\.\]?|[\w+-]+(?:\.\d+)?"""
_ARGUMENT = rf"(?P<tick>`?)(?P<name>[a-z][a-z_]*)(?:=(?P<value>{_VALUE})?)?(?P=tick)"
# What takes more than a change of name, and arguments that read as plain words.
_PHRASES = {
    r"params=jax2tf\.Checkpoint\(path, key=\.\.\.\)": "--params-key",
    r"params=jax2tf\.Checkpoint\(path, ignore_(\w+)=True\)": r"--ignore-\1-params",
    r"export a function that passes (\w+=\w+)": r"pass --kwarg \1",
    r"build the model with (\w+=\w+)": r"pass --build \1",
    r"the arguments that the model is built with": "--build",
    r"export one of its methods": "choose one with --method",
    r"examples=\[dict\(np\.load\((.+?)\)\)\]": r"--example \1",
    r"in order, each as dict\(np\.load\(file\)\)": "in order",
    r"as fn or as params": "as MODULE:NAME",
    r"([Gg]ive(?: it)?) examples": r"\1 --example files",
    r"([Gg]ive(?: it)?) example inputs": r"\1 --example inputs",
    r"([Rr]aise) the tolerance or the budget": r"\1 --tolerance or --budget",
    r"([Rr]aise) the tolerance": r"\1 --tolerance",
    r"a Recipe with a larger budget": "a larger --budget",
    r"a recipe's budget": "--budget",
    r"in the recipe": "in --quantize-weight",
    r"(add an?) (constraint|input)": r"\1 --\2",
    r"(without|even with) (trainable|overwrite)": r"\1 --\2",
    r"(needs|out of|in place of) buckets": r"\1 --bucket",
    r"buckets (names|gives)": r"--bucket \1",
    r"quantize (shrinks)": r"--quantize \1",
    r"quantize the model": "use --quantize",
    r"leave assume_finite on": "drop --no-assume-finite",
}


def for_command(text: str, verbatim: Iterable[str] = ()) -> str:
    """Returns `text` with flags for Python's arguments, except within any of `verbatim`."""
    kept = [m.span() for x in set(verbatim) if x for m in re.finditer(re.escape(x), text)]

    def reworded(found: re.Match[str]) -> str:
        if any(start <= found.start() and found.end() <= end for start, end in kept):
            return found[0]
        for phrase, replacement in _PHRASES.items():
            if whole := re.fullmatch(phrase, found[0]):
                return whole.expand(replacement)
        return _as_flag(found) or found[0]

    # Whole words only, so that nothing in a path or in quotes is taken for an argument.
    words = "|".join([*_PHRASES, _ARGUMENT])
    return re.sub(rf"(?<![^\s(])(?:{words})(?=[.,;:)]*(?:\s|$))", reworded, text)


def _as_flag(found: re.Match[str]) -> str | None:
    name, value = found["name"], found["value"]
    if found[0] == name and "_" not in name:
        return None
    on, off = (_flag(f"{prefix}{name.replace('_', '-')}") for prefix in ("--", "--no-"))
    if not (on or off):
        return None
    if value in ("True", "False"):
        wanted, opposite = (on, off) if value == "True" else (off, on)
        return wanted or f"no {opposite}"
    if value is None or "..." in value:
        return on or off
    # A dict is the flag once for each item, as in --bucket b=1,8.
    items = re.findall(r"""["']([^"']+)["']: ([\[(][^\])]*|[^,}]+)""", value)
    texts = [f"{key}={re.sub(r'[ ([]', '', x)}" for key, x in items] or [value.strip("\"'")]
    return " ".join(f"{on} {text}" for text in texts)


def _flag(spelling: str) -> str | None:
    """Returns the flag of this name, or of its singular, which repeated flags have."""
    return next((x for x in (spelling, spelling.removesuffix("s")) if x in flags()), None)


@functools.cache
def flags() -> frozenset[str]:
    """Returns the long options of the commands that export, and of `verify`."""
    (commands,) = (x.choices for x in build_parser()._actions if isinstance(x.choices, dict))
    names = (name for name in commands if "export" in name or name == "verify")
    every = (x for name in names for x in commands[name]._option_string_actions)
    return frozenset(x for x in every if x.startswith("--"))


def typed(arguments: Sequence[str]) -> list[str]:
    """Returns the user's own text: each argument, and both sides of a NAME=VALUE."""
    return [*arguments, *(side for each in arguments for side in each.split("=", 1))]


def quoted(error: BaseException | None) -> Iterator[str]:
    """Yields the lines of other libraries' exceptions behind this one, as messages quote them."""
    seen = set()
    while error is not None and id(error) not in seen:
        seen.add(id(error))
        if not isinstance(error, Jax2TfError):
            for line in str(error).splitlines():
                yield from (line.strip(), line[:200].strip(), line[:400].strip())
        error = error.__cause__ or error.__context__


def report_for_command(report: Report, verbatim: Sequence[str]) -> Report:
    def each(texts: Iterable[str]) -> list[str]:
        return [for_command(text, verbatim) for text in texts]

    if quantization := report.quantization:
        quantization = quantization.copy()
        quantization["advice"] = each(quantization["advice"])
    return dataclasses.replace(
        report,
        quantization=quantization,
        verification=for_command(report.verification, verbatim),
        warnings=each(report.warnings),
        limits={runtime: each(reasons) for runtime, reasons in report.limits.items()},
    )
