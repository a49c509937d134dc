"""How a format declares its own options.

Each field of a `FormatOptions` dataclass becomes a keyword of `export`, a row of the API reference
and a flag of the command.
"""

import dataclasses
from collections.abc import Callable, Iterator
from typing import NamedTuple, TypeVar

from jax2tf.errors import InputError

_T = TypeVar("_T")


class ItemFlag(NamedTuple):
    """The flag of an option that is a dict. It is repeated for each item: `--bucket b=1,8`."""

    name: str
    metavar: str
    example: str
    # From the Python literal after the equals sign to the item's value.
    convert: Callable[[object], object] = lambda value: value


class Option(NamedTuple):
    """One option of a format. It has a flag if it is a bool, or sets one of the last three."""

    name: str
    annotation: object
    default: object
    doc: str
    choices: tuple[object, ...]
    item_flag: ItemFlag | None
    # For a flag whose text is passed on as it is.
    metavar: str


def option(
    default: _T,
    doc: str,
    *,
    choices: tuple[object, ...] = (),
    item_flag: ItemFlag | None = None,
    metavar: str = "",
) -> _T:
    """Declares a field of `FormatOptions`. `choices`, with the default, are all its values."""
    metadata = {"doc": doc, "choices": choices, "item_flag": item_flag, "metavar": metavar}
    return dataclasses.field(default=default, metadata=metadata)


@dataclasses.dataclass(frozen=True, kw_only=True)
class FormatOptions:
    """The base of each format's options, and itself those of a format that has none."""

    @classmethod
    def declared(cls) -> Iterator[Option]:
        return (Option(x.name, x.type, x.default, **x.metadata) for x in dataclasses.fields(cls))

    def __post_init__(self) -> None:
        for each in self.declared():
            value, allowed = getattr(self, each.name), (*each.choices, each.default)
            # By type too, since 1 == True.
            if each.choices and not any(isinstance(value, type(x)) and value == x for x in allowed):
                *others, last = dict.fromkeys(map(repr, allowed))
                raise InputError(f"{each.name} is {', '.join(others)} or {last}, not {value!r}")
