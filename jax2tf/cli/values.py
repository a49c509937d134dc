"""Reading the values of flags: numbers, and repeated NAME=VALUE items."""

import argparse
import ast
import contextlib
import math
from collections.abc import Iterable

from jax2tf.errors import InputError

_MAX_LITERAL_LENGTH = 4096


class UsageError(InputError):
    """The command line itself is malformed."""


def non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) >= 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number of at least 0, such as 1e-3, not {text!r}")


def fraction(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 < float(text) <= 1:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number above 0 and at most 1, not {text!r}")


def whole_number(text: str, least: int = 0) -> int:
    if text.isdecimal() and int(text) >= least:
        return int(text)
    raise argparse.ArgumentTypeError(f"give a whole number of at least {least}, not {text!r}")


def positive_integer(text: str) -> int:
    return whole_number(text, 1)


def seconds(text: str) -> float:
    with contextlib.suppress(ValueError):
        if float(text) > 0:
            return float(text)
    raise argparse.ArgumentTypeError(f"give a number of seconds above 0, not {text!r}")


def named_ranges(items: Iterable[str]) -> dict[str, tuple[float, float]]:
    ranges = {}
    for name, text in named_texts("--range", items, "ids=1,999").items():
        try:
            low, high = map(float, text.strip("()[]").split(","))
        except ValueError:
            raise UsageError(
                f"--range {name} needs the lowest and the highest value, as in --range {name}=0,255"
            ) from None
        ranges[name] = low, high
    return ranges


def named_texts(flag: str, items: Iterable[str], example: str) -> dict[str, str]:
    """Reads repeated NAME=TEXT options."""
    named: dict[str, str] = {}
    for item in items:
        name, equals, text = (part.strip() for part in item.partition("="))
        if not (equals and name):
            raise UsageError(f"{flag} {item!r:.80} needs a name, as in {flag} '{example}'")
        if name in named:
            raise UsageError(f"{flag} {name} is given twice")
        named[name] = text
    return named


def named_literals(
    flag: str, items: Iterable[str], example: str = "train=False"
) -> dict[str, object]:
    """Reads repeated NAME=VALUE options, whose values are parsed and never evaluated."""
    texts = named_texts(flag, items, example)
    return {name: _literal(f"{flag} {name}", text) for name, text in texts.items()}


def _literal(option: str, text: str) -> object:
    if len(text) > _MAX_LITERAL_LENGTH:
        raise UsageError(f"{option} is longer than {_MAX_LITERAL_LENGTH} characters")
    # Left as a string, "false" would count as true.
    words = {"true": True, "false": False, "none": None, "null": None}
    words_and_numbers = {**words, "inf": math.inf, "-inf": -math.inf, "nan": math.nan}
    if text.lower() in words_and_numbers:
        return words_and_numbers[text.lower()]
    try:
        return ast.literal_eval(text)
    except (ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
        if text and not set(text) & set("()[]{}'\""):
            return text
    raise UsageError(
        f"{option}: cannot read {text!r:.80}; give a number, True, False, None, a word, "
        "a quoted string, or a tuple, list or dict of these"
    )
