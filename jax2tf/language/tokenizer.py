"""From text and conversations to tokens and back, with a tokenizer.json or SentencePiece."""

import abc
import json
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence

from jax2tf.backends.common.language import CARD, SENTENCEPIECE, TOKENIZER_JSON, Card, TextFormat
from jax2tf.language import chat_template
from jax2tf.language.chat_template import Message

# Put into a special token's text, so that it is not read as one. No valid text has a surrogate.
_BREAK = "\udfff"


class Vocabulary(abc.ABC):
    """A tokenizer's file, loaded by its library."""

    file_name: str
    size: int
    unknown: int | None

    @abc.abstractmethod
    def id_of(self, piece: str) -> int | None: ...

    @abc.abstractmethod
    def piece(self, token: int) -> str: ...

    @abc.abstractmethod
    def encode(self, text: str, *, special: bool) -> list[int]:
        """Returns the tokens of a text. Without `special`, the library looks for none if it can."""

    @abc.abstractmethod
    def decode(self, tokens: list[int]) -> str: ...


class HuggingFaceVocabulary(Vocabulary):
    file_name = TOKENIZER_JSON

    def __init__(self, data: bytes, special_tokens: Mapping[str, int]) -> None:
        import tokenizers

        self.library = library = tokenizers.Tokenizer.from_buffer(data)
        added = library.get_added_tokens_decoder().values()
        library.add_special_tokens([x for x in added if x.content in special_tokens])
        self.size = max(library.get_vocab().values(), default=-1) + 1
        model = json.loads(data)["model"]
        self.unknown = model.get("unk_id", self.id_of(model.get("unk_token") or ""))

    def id_of(self, piece: str) -> int | None:
        return self.library.token_to_id(piece)

    def piece(self, token: int) -> str:
        return self.library.id_to_token(token) or ""

    def encode(self, text: str, *, special: bool) -> list[int]:
        self.library.encode_special_tokens = not special
        return self.library.encode(text, add_special_tokens=False).ids

    def decode(self, tokens: list[int]) -> str:
        return self.library.decode(tokens, skip_special_tokens=False)


class SentencePieceVocabulary(Vocabulary):
    file_name = SENTENCEPIECE

    def __init__(self, data: bytes, special_tokens: Mapping[str, int]) -> None:
        import sentencepiece

        self.library = sentencepiece.SentencePieceProcessor()
        self.library.load_from_serialized_proto(data)
        self.size, self.unknown = self.library.get_piece_size(), self.library.unk_id()

    def id_of(self, piece: str) -> int | None:
        return token if self.piece(token := self.library.piece_to_id(piece)) == piece else None

    def piece(self, token: int) -> str:
        return self.library.id_to_piece(token) if token < self.size else ""

    def encode(self, text: str, *, special: bool) -> list[int]:
        return self.library.encode(text)

    def decode(self, tokens: list[int]) -> str:
        return self.library.decode(tokens)


class Tokenizer:
    """A model's tokenizer, with its special tokens and its chat template."""

    def __init__(self, data: bytes, text: TextFormat) -> None:
        kind = (
            HuggingFaceVocabulary if text.tokenizer == TOKENIZER_JSON else SentencePieceVocabulary
        )
        self.data, self.text = data, text
        self._vocabulary = kind(data, text.special_tokens)
        self._special = frozenset(text.special_tokens.values())
        self.size = max([self._vocabulary.size, *(token + 1 for token in self._special)])
        longest_first = sorted(text.special_tokens, key=len, reverse=True)
        self._pattern = re.compile(f"({'|'.join(map(re.escape, longest_first)) or '(?!)'})")

    def attachments(self, card: Card) -> dict[str, bytes]:
        return {CARD: card.to_json(), self.text.tokenizer: self.data}

    def encode(self, text: str) -> list[int]:
        """Returns the tokens of plain text: no start token, and no special ones."""
        return [*self._as_text(_valid(text))]

    def decode(self, tokens: Iterable[int]) -> str:
        """Returns the text, without special tokens and those that only the model has."""
        size = self._vocabulary.size
        return self._vocabulary.decode(
            [int(x) for x in tokens if x < size and x not in self._special]
        )

    def prompt(self, messages: Sequence[Message]) -> list[int]:
        """Returns the tokens after which the model answers; without a template, it continues."""
        template, variables = self.text.chat_template, self.text.template_variables
        if template is None:
            start = [] if self.text.start_token is None else [self.text.start_token]
            return start + self.encode("".join(message["content"] for message in messages))
        within = [{**x, "content": self._broken(_valid(x["content"]))} for x in messages]
        text = chat_template.render(template, variables, within)
        # A special token could also be part template and part message. Breaks at a message's ends
        # prevent that, unless the template reads those ends and would write something else.
        ends = re.compile(r"(?s)\S(.*\S)?")
        around = [
            {**x, "content": ends.sub(rf"{_BREAK}\g<0>{_BREAK}", x["content"])} for x in within
        ]
        guarded = chat_template.render(template, variables, around)
        return self.encode_template(guarded if _joined(guarded) == _joined(text) else text)

    def encode_template(self, text: str) -> list[int]:
        """Returns the tokens of a text in which special tokens count as such."""
        parts, tokens = ["", *self._pattern.split(text), ""], []
        for before, run, after in zip(parts[::2], parts[1::2], parts[2::2]):
            tokens += self._between(before, _joined(run), after)
            tokens += [self.text.special_tokens[after]] if after else []
        return tokens

    def _broken(self, text: str) -> str:
        while self._pattern.search(text):  # They may overlap.
            text = self._pattern.sub(lambda found: _BREAK.join(found[0]), text)
        return text

    def _between(self, before: str, run: str, after: str) -> list[int]:
        """Encodes text with the special tokens on its sides, which may add or take away spaces."""
        before, after = (x if x and self._is_read(x) else "" for x in (before, after))
        tokens = self._vocabulary.encode(before + run + after, special=True)
        places = [place for place, token in enumerate(tokens) if token in self._special]
        if len(places) != bool(before) + bool(after):
            return [*self._as_text(run)]
        return tokens[places[0] + 1 if before else None : places[-1] if after else None]

    def _is_read(self, special: str) -> bool:
        """Whether the library finds this token in text. SentencePiece's control symbols are not."""
        return self.text.special_tokens[special] in self._vocabulary.encode(special, special=True)

    def _as_text(self, text: str) -> Iterator[int]:
        for token in self._vocabulary.encode(text, special=False):
            if token in self._special:  # It is also an ordinary piece of the vocabulary.
                yield from (
                    x for letter in self._vocabulary.piece(token) for x in self._spelt(letter)
                )
            else:
                yield token

    def _spelt(self, letter: str) -> list[int]:
        for pieces in ([letter], [f"<0x{byte:02X}>" for byte in letter.encode()]):
            found = [x for x in map(self._vocabulary.id_of, pieces) if x is not None]
            if len(found) == len(pieces):
                return found
        return [] if self._vocabulary.unknown is None else [self._vocabulary.unknown]


def _valid(text: str) -> str:
    return text.encode(errors="replace").decode()


def _joined(text: str) -> str:
    return text.replace(_BREAK, "")
