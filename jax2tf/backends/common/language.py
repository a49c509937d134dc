"""What a language model's export has besides graphs: a card, and a runner that holds its cache."""

import dataclasses
import json
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Self

import numpy as np

from jax2tf.errors import InputError

# The names of attachments.
CARD, TOKENIZER_JSON, SENTENCEPIECE = "language_model.json", "tokenizer.json", "tokenizer.model"
_VERSION = 1
# The messages of the conversation in `TextFormat.outline`.
QUESTION, ANSWER, NEXT_QUESTION = "(a question)", "(an answer)", "(the next question)"


@dataclasses.dataclass(frozen=True, kw_only=True)
class TextFormat:
    """How text and conversations become a model's tokens."""

    # The attachment that holds the tokenizer.
    tokenizer: str
    # The tokens that only a chat template may write, by their text.
    special_tokens: Mapping[str, int]
    # Precedes plain text. A chat template writes its own.
    start_token: int | None = None
    stop_tokens: Sequence[int] = ()
    chat_template: str | None = None
    # Such as `bos_token`.
    template_variables: Mapping[str, str] = dataclasses.field(default_factory=dict)
    # What the chat template makes of a short conversation.
    outline: str = ""

    def between_turns(self) -> str:
        """Returns what the template writes from the end of an answer to the next message."""
        return self.outline.rpartition(NEXT_QUESTION)[0].rpartition(ANSWER)[2]


@dataclasses.dataclass(frozen=True, kw_only=True)
class Card:
    """What a program has to know to generate with an export."""

    context: int
    vocab_size: int
    prefill_lengths: Sequence[int]
    # For each input that is part of the cache, the output with its next value.
    cache: Mapping[str, str]
    text: TextFormat

    def to_json(self) -> bytes:
        return json.dumps({"version": _VERSION, **dataclasses.asdict(self)}, indent=1).encode()

    @classmethod
    def from_attachments(cls, attachments: Mapping[str, bytes]) -> Self:
        try:
            fields = json.loads(attachments[CARD])
            if fields.pop("version") <= _VERSION:
                return cls(**fields | {"text": TextFormat(**fields["text"])})
        except (ValueError, LookupError, TypeError, AttributeError):
            raise InputError(f"the export's {CARD} is damaged; copy or export it again") from None
        raise InputError("the export is from a later release: pip install --upgrade jax2tf")


# Calls a signature on `tokens` [1, T] and `input_pos` [T], and keeps the new cache for the next
# call. Returns the logits [V], or None from a signature that has none.
Runner = Callable[[str, np.ndarray, np.ndarray], np.ndarray | None]
# Loads an export, given a folder for temporary files and a number of threads.
LoadRunner = Callable[[Path, Card, Path, int], Runner]
