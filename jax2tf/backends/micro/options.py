"""The options of `export` that only a TFLite Micro model has."""

import dataclasses
import re
from numbers import Integral

from jax2tf.backends.common.options import FormatOptions, option
from jax2tf.errors import InputError

_UNITS = {"": 1, "b": 1, "kb": 1000, "mb": 1000**2, "kib": 1024, "mib": 1024**2}
_SIZES = 'a number of bytes, or a size such as "64kB" or "256KiB"'


@dataclasses.dataclass(frozen=True, kw_only=True)
class MicroOptions(FormatOptions):
    max_flash: int | str | None = option(
        None, f"Fail if the model takes more flash: {_SIZES}.", metavar="SIZE"
    )
    max_ram: int | str | None = option(
        None, f"Fail if the tensor arena takes more RAM: {_SIZES}.", metavar="SIZE"
    )

    def __post_init__(self) -> None:
        self.caps()

    def caps(self) -> dict[str, int]:
        """The limits that are set, in bytes, by the kind of memory."""
        given = {"flash": self.max_flash, "ram": self.max_ram}
        return {kind: _in_bytes(kind, size) for kind, size in given.items() if size is not None}


def _in_bytes(kind: str, size: object) -> int:
    text = str(size).lower() if isinstance(size, Integral | float | str) else ""
    found = re.fullmatch(r"\s*(\d+(?:\.\d+)?)\s*([a-z]*)\s*", text, re.ASCII)
    if not found or found[2] not in _UNITS or float(found[1]) == 0:
        raise InputError(f"`max_{kind}` is {_SIZES}, not {size!r:.80}")
    return int(float(found[1]) * _UNITS[found[2]])
