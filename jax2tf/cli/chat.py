"""`jax2tf chat`: talking to a language model's export in the terminal. JAX is not imported."""

import argparse
import contextlib
import importlib
import io
import os
import re
import select
import sys

from jax2tf.backends import selection
from jax2tf.backends.common import remote
from jax2tf.cli.console import Console
from jax2tf.errors import ExportError, InputError, summary
from jax2tf.language.chat import Conversation, sampler
from jax2tf.language.generation import open_model, read_export

# All but tab and newline. With these a model could retitle, clear or type into a terminal.
_CONTROL = re.compile("[\x00-\x08\x0b-\x1f\x7f-\x9f]")


def chat(options: argparse.Namespace, console: Console) -> int:
    if remote.is_remote(remote.location(options.path)):
        raise InputError(f"a model runs only from a disk; download {options.path} first")
    form, card, tokenizer = read_export(options.path)
    selection.check_installed(form)
    if options.system and card.text.chat_template is None:
        raise InputError("--system needs a chat template, and this export has none")
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="replace")
    choose = sampler(options.temperature, options.top_k, options.top_p, options.seed)
    with contextlib.ExitStack() as stack:
        try:
            decoder = stack.enter_context(open_model(options.path, threads=options.threads))
        except Exception as error:  # Each runtime has errors of its own.
            raise ExportError(
                f"cannot load {options.path}; if it is damaged, copy or export it again "
                f"({summary(error)})"
            ) from None
        conversation = Conversation(
            decoder, tokenizer, choose=choose, system=options.system, max_tokens=options.max_tokens
        )
        if card.text.chat_template is None:
            console.note("this model has no chat template, so it continues each line")
        if sys.stdin.isatty():
            _in_terminal(conversation, console)
        else:
            for line in sys.stdin:
                _answer(conversation, line, console)
    return 0


def _in_terminal(conversation: Conversation, console: Console) -> None:
    console.message("Ctrl-C stops an answer, and Ctrl-D leaves.")
    if console.owns_process:  # Line editing echoes on descriptor 1, which the console has taken.
        os.dup2(sys.stderr.fileno(), 1)
    with contextlib.suppress(ImportError):  # Windows edits lines itself.
        importlib.import_module("readline")
    while True:
        try:
            console.message("")
            _answer(conversation, _typed(), console)
        except EOFError:
            return console.message("")
        except KeyboardInterrupt:
            console.message(" (stopped; Ctrl-D leaves)")
        except InputError as error:
            console.message(f"error: {error}")


def _typed() -> str:
    """Returns a line from the terminal, or all the lines that were pasted together."""
    with contextlib.redirect_stdout(sys.__stdout__):
        lines = [input("> ")]
        while os.name == "posix" and select.select([sys.stdin], [], [], 0.02)[0]:
            lines.append(input("  "))
    return "\n".join(lines)


def _answer(conversation: Conversation, line: str, console: Console) -> None:
    if not (message := line.removeprefix("\ufeff").rstrip("\r\n")).strip():
        return
    try:
        with contextlib.closing(conversation.answer(message)) as pieces:
            for piece in pieces:
                console.report(_CONTROL.sub("", piece), end="")
        console.report("")
    finally:
        for note in conversation.notes:
            console.note(note)
