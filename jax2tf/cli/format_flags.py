"""The flags that follow from the formats' own options."""

import argparse

from jax2tf.backends import selection
from jax2tf.backends.common.options import Option
from jax2tf.cli.values import named_literals


def add_to(command: argparse.ArgumentParser) -> None:
    add = command.add_argument_group("options of some formats").add_argument
    for name, option in selection.all_options().items():
        flag, doc = f"--{name.replace('_', '-')}", selection.option_doc(name).replace("%", "%%")
        if item := option.item_flag:
            doc += f" As in {item.example}; may be repeated."
            add(f"--{item.name}", dest=name, metavar=item.metavar, action="append", help=doc)
        elif choices := _choices(option):
            # Where True is a choice, the flag alone stands for it.
            nargs, alone = ("?", "true") if "true" in choices else (None, None)
            add(flag, choices=choices, type=str.lower, nargs=nargs, const=alone, help=doc)
        elif option.metavar:
            add(flag, metavar=option.metavar, help=doc)
        elif isinstance(option.default, bool):
            action = argparse.BooleanOptionalAction if option.default else "store_true"
            add(flag, action=action, default=None, help=doc)


def keywords(arguments: argparse.Namespace) -> dict[str, object]:
    """Returns the formats' flags that were given, as keywords of `export`."""
    found: dict[str, object] = {}
    for name, option in selection.all_options().items():
        if (given := getattr(arguments, name, None)) is None:
            continue
        if item := option.item_flag:
            items = named_literals(f"--{item.name}", given, item.example).items()
            found[name] = {key: item.convert(value) for key, value in items}
        else:
            found[name] = _choices(option).get(given, given)
    return found


def _choices(option: Option) -> dict[str, object]:
    """Returns an option's values, by their spelling on the command line."""
    values = (*option.choices, option.default) if option.choices else ()
    return {str(value).lower(): value for value in values if value is not None}
