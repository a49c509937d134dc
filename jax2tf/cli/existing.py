"""The commands that work on an existing export: `inspect` and `verify`. Neither imports JAX."""

import argparse
import contextlib
import json

from jax2tf.cli.console import Console
from jax2tf.errors import InputError, listing
from jax2tf.existing import inspection, replay
from jax2tf.exporting.report import code_title


def inspect(options: argparse.Namespace, console: Console) -> int:
    found = inspection.inspect(options.path)
    if options.code not in (None, "all"):
        languages = listing(x["language"] for x in found.code) or "no language"
        found.code = [x for x in found.code if x["language"].lower() == options.code]
        if not found.code:
            raise InputError(
                f"no runtime for {options.code} takes this model's format, shapes and dtypes; "
                f"there is code for {languages}"
            )
    text = json.dumps(found.to_dict(), indent=2) if options.json else str(found)
    if options.code and not options.json:
        marks = ("#" if x["language"] == "Python" else "//" for x in found.code)
        text = "\n\n".join(f"{m} {code_title(x)}\n{x['code']}" for m, x in zip(marks, found.code))
    with contextlib.suppress(BrokenPipeError):  # As under `| head`.
        console.report(text)
    return 0


def verify(options: argparse.Namespace, console: Console) -> int:
    passed = replay.verify(
        options.path,
        cases=options.cases,
        allow_changed=options.allow_changed,
        time_limit=options.time_limit,
        progress=console.progress,
    )
    console.report(json.dumps(passed.to_dict(), indent=2) if options.json else str(passed))
    return 0
