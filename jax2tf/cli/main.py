"""The entry point: runs a command, and turns every way of failing into a message and a status."""

import argparse
import json
import pkgutil
import signal
import sys
import traceback
from collections.abc import Mapping, Sequence

from jax2tf.backends.common import interrupts
from jax2tf.cli import failures, wording
from jax2tf.cli.arguments import build_parser
from jax2tf.cli.console import Console, Terminated, open_console
from jax2tf.cli.values import UsageError


def main(argv: Sequence[str] | None = None) -> int:
    arguments = list(sys.argv[1:] if argv is None else argv)
    try:
        options = build_parser().parse_args(arguments)
    except UsageError as error:
        console = Console(sys.stdout, sys.stderr, quiet=True)
        _show(failures.describe(error), console, as_json="--json" in arguments)
        return 2

    with open_console(quiet=options.quiet, debug=options.debug) as console:
        console.typed = wording.typed(arguments)
        try:
            return _run(options, console)
        except (KeyboardInterrupt, Terminated) as stop:
            number = signal.SIGTERM if isinstance(stop, Terminated) else signal.SIGINT
            fields: dict[str, object]
            fields = {"type": "Interrupted", "message": f"stopped by {number.name}", "hint": None}
            status = 128 + number
        # The user's module may call sys.exit(0), which must not pass for a finished export.
        except (Exception, SystemExit) as error:
            if options.debug:
                console.message(traceback.format_exc())
            fields = failures.describe(error, getattr(options, "model_file", None), console.typed)
            status = 2 if isinstance(error, UsageError) else 1
        _show(fields, console, as_json=options.json)
        return status


def _run(options: argparse.Namespace, console: Console) -> int:
    """Run the command. Once the export is in place, no signal changes the exit status."""
    if options.command in ("chat", "page"):  # There Ctrl-C stops an answer, or the server.
        return pkgutil.resolve_name(options.run)(options, console)
    with interrupts.guarded() as guard:
        console.before_step = guard.check
        status = pkgutil.resolve_name(options.run)(options, console)
        if guard.committed and console.owns_process:
            guard.ignore_from_now()
        guard.late = None
    return status


def _show(fields: Mapping[str, object], console: Console, *, as_json: bool) -> None:
    console.message(failures.render(fields))
    if as_json:
        console.report(json.dumps({"error": fields}, indent=2))
