"""The commands that work on an existing export: `inspect` and `verify`. Neither imports JAX."""

import argparse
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
    if options.json:
        console.report(json.dumps(found.to_dict(), indent=2))
    elif options.code:
        marks = ("#" if x["language"] == "Python" else "//" for x in found.code)
        parts = (f"{mark} {code_title(x)}\n{x['code']}" for mark, x in zip(marks, found.code))
        console.report("\n\n".join(parts))
    else:
        console.report(str(found))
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
