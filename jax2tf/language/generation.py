"""Generating with a language model's export, on the runtime of its format."""

import contextlib
import os
import pkgutil
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path

import numpy as np

from jax2tf.backends import selection
from jax2tf.backends.common import scratch, timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command
from jax2tf.backends.common.format import Format
from jax2tf.backends.common.language import CARD, Card, LoadRunner, Runner
from jax2tf.errors import InputError, summary
from jax2tf.language.tokenizer import Tokenizer
from jax2tf.language.tokenizer_files import check_installed

_CRASH_ADVICE = "if memory did not run out, the export may be damaged"


def greedy(logits: np.ndarray) -> int:
    return int(np.argmax(logits))


class Decoder:
    """A model that has read the tokens before `position` into its cache."""

    def __init__(self, runner: Runner, card: Card) -> None:
        self.run, self.card, self.position = runner, card, 0

    def reset(self) -> None:
        self.position = 0  # There the graph starts a new cache itself.

    def prefill(self, tokens: Sequence[int]) -> None:
        """Reads tokens, in as few calls as leave little padding."""
        self._check_room(len(tokens))
        while len(tokens):
            # A chunk that passed the end of the cache would be written further back.
            room = self.card.context - self.position
            fitting = [1, *(n for n in sorted(self.card.prefill_lengths) if n <= room)]
            # Each call reads all the weights, so the shortest chunk pays even for a few tokens.
            length = max(n for n in fitting if n <= 1.34 * len(tokens) or n in fitting[:2])
            length = length if len(tokens) > 2 else 1
            self.call(tokens[:length], length)
            tokens = tokens[length:]

    def decode(self, token: int) -> np.ndarray:
        """Reads one token, and returns the logits of the next."""
        self._check_room(1)
        logits = self.call([token], 1)
        assert logits is not None
        return logits

    def read(self, tokens: Sequence[int]) -> np.ndarray:
        """Reads tokens, and returns the logits of the next."""
        self.prefill(tokens[:-1])
        return self.decode(tokens[-1])

    def generate(
        self, prompt: Sequence[int], choose: Callable[[np.ndarray], int] = greedy
    ) -> Iterator[int]:
        """Reads the prompt, and yields tokens until the context is full. The last is not read."""
        yield (token := choose(self.read(prompt)))
        while self.position < self.card.context:
            yield (token := choose(self.decode(token)))

    def _check_room(self, count: int) -> None:
        if self.position + count > self.card.context:
            raise InputError(
                f"{self.position + count} tokens do not fit in a context of {self.card.context}"
            )

    def call(self, part: Sequence[int], length: int) -> np.ndarray | None:
        """Reads tokens in one call of the signature that takes `length`."""
        # Padding is token 0 at position 0, as in LiteRT-LM.
        tokens, positions = np.zeros((1, length), np.int32), np.zeros(length, np.int32)
        tokens[0, : len(part)] = part
        positions[: len(part)] = self.position + np.arange(len(part))
        logits = self.run("decode" if length == 1 else f"prefill_{length}", tokens, positions)
        self.position += len(part)
        return logits


def read_export(path: str | os.PathLike[str]) -> tuple[Format, Card, Tokenizer]:
    """Returns the format of a language model's export, its card and its tokenizer."""
    form, path = selection.find_export(path)
    attachments = form.attachments(path)
    if CARD not in attachments or form.runner is None:
        raise InputError(
            f"{path} is a {form.title}, but no language model: write it with "
            "jax2tf.export_language_model, or with the command export-language-model"
        )
    check_installed()
    card = Card.from_attachments(attachments)
    try:
        return form, card, Tokenizer(attachments[card.text.tokenizer], card.text)
    except Exception as error:  # The libraries raise plain exceptions.
        raise InputError(
            f"the tokenizer in {path} is damaged; copy or export it again ({summary(error)})"
        ) from None


def load_runner(path: Path, folder: Path, threads: int) -> Runner:
    form, path = selection.find_export(path)
    assert form.runner
    load: LoadRunner = pkgutil.resolve_name(form.runner)
    return load(path, Card.from_attachments(form.attachments(path)), folder, threads)


@contextlib.contextmanager
def open_model(
    path: str | os.PathLike[str], *, threads: int | None = None, isolated: bool = False
) -> Iterator[Decoder]:
    """Loads an export. If `isolated`, it runs in a child process, within the current time limit."""
    form, place = selection.find_export(path)
    card, threads = Card.from_attachments(form.attachments(place)), threads or os.cpu_count() or 1
    command = python_command(Path(__file__).with_name("worker.py"))
    name = f"the runtime of the {form.title}"
    with (
        scratch.folder(None, "runner") as folder,
        RuntimeProcess(name, [*command, str(folder), str(threads)], _CRASH_ADVICE) as process,
    ):

        def in_child(signature: str, tokens: np.ndarray, at: np.ndarray) -> np.ndarray | None:
            inputs = {"tokens": tokens, "input_pos": at}
            reply = process.call(place, inputs, timeouts.seconds_allowed(), signature=signature)
            return reply.arrays.get("logits")

        yield Decoder(in_child if isolated else load_runner(place, folder, threads), card)
