"""`jax2tf page`: writing a language model's chat page, and serving it."""

import argparse
import contextlib

from jax2tf.backends.common import remote, scratch
from jax2tf.cli.console import Console
from jax2tf.cli.values import UsageError
from jax2tf.language.page.server import PageServer
from jax2tf.language.page.site import is_page, write_chat_page


def page(options: argparse.Namespace, console: Console) -> int:
    names = ("output", "system", "temperature", "overwrite")
    given = {name: value for name in names if (value := getattr(options, name)) is not None}
    is_written = is_page(folder := remote.location(options.path))
    if is_written and given:
        raise UsageError(
            f"{folder} is a finished page, which --{next(iter(given))} cannot change; "
            "give the export instead"
        )
    output = given.pop("output", None)
    with contextlib.ExitStack() as stack:
        if not is_written:
            temporary = stack.enter_context(scratch.folder(None, "page"))
            folder = remote.location(output) if output else temporary / "site"
        server = None
        if options.port is not None or not output:
            server = stack.enter_context(PageServer(folder, options.port or 0))
        if not is_written:
            console.progress("Writing the page")
            write_chat_page(options.path, folder, **given)
        if server is None:
            console.report(f"Wrote {folder}. Put it on a web server, or: jax2tf page {folder}")
            return 0
        with contextlib.suppress(KeyboardInterrupt):
            console.report(f"Open {server.url} and ask. Ctrl-C stops.")
            server.serve_forever()
    return 0
