"""Names and numbers in generated C++."""

import math
import re
import textwrap
from collections.abc import Iterable

import numpy as np

_WIDTH = 100


def identifiers(prefix: str, names: Iterable[str]) -> list[str]:
    """Valid and distinct names. The prefix keeps them apart from keywords and macros."""
    found: list[str] = []
    for name in names:
        candidate = stem = re.sub("[^A-Za-z0-9]+", "_", f"{prefix}_{name}").strip("_")
        count = 1
        while candidate in found:
            candidate = f"{stem}_{(count := count + 1)}"
        found.append(candidate)
    return found


def namespace(folder: str) -> str:
    """The namespace of an export. Its suffix keeps it apart from keywords and the C library."""
    stem = re.sub("^[^A-Za-z]+", "", identifiers("", [folder])[0])
    return f"{stem or 'exported'}_model"


def double(value: float) -> str:
    return repr(float(value)) if math.isfinite(value) else number(float(value))


def number(value: float) -> str:
    if not isinstance(value, float):
        return str(int(value))
    if not math.isfinite(value):
        return "NAN" if math.isnan(value) else "-" * (value < 0) + "INFINITY"
    return f"{np.format_float_scientific(np.float32(value), trim='0')}f"


def elements(array: np.ndarray) -> str:
    """The braces that initialise an array."""
    text = ", ".join(map(number, array.ravel().tolist()))
    if len(text) < _WIDTH // 2:
        return f"{{{text}}}"
    return "{\n" + textwrap.indent(textwrap.fill(text, _WIDTH - 6), " " * 6) + "}"


def byte_lines(data: bytes) -> str:
    rows = (data[start : start + 16] for start in range(0, len(data), 16))
    return "\n".join("    0x" + row.hex(" ").replace(" ", ", 0x") + "," for row in rows)
