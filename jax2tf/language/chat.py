"""Talking with a language model: sampling, streaming text, and keeping within the context."""

import itertools
from collections.abc import Callable, Generator

import numpy as np

from jax2tf.errors import ExportError, InputError
from jax2tf.language.chat_template import Message
from jax2tf.language.generation import Decoder, greedy
from jax2tf.language.tokenizer import Tokenizer

# Earlier turns are dropped until an answer has this many tokens, or a quarter of the context.
_ROOM_TO_ANSWER = 512


def sampler(
    temperature: float, top_k: int, top_p: float, seed: int | None
) -> Callable[[np.ndarray], int]:
    """Returns a function that draws a token from logits. A `top_k` of 0 is no limit."""
    rng = np.random.default_rng(seed)

    def choose(logits: np.ndarray) -> int:
        if not np.isfinite(best := logits.max()):
            raise ExportError("the model's logits are not finite; copy or export it again")
        if temperature == 0:
            return greedy(logits)
        count = min(top_k or logits.size, logits.size)
        tokens = np.argpartition(logits, -count)[-count:]
        tokens = tokens[np.argsort(-logits[tokens])]
        sums = np.cumsum(np.exp((logits[tokens].astype(np.float64) - best) / temperature))
        kept = sums[np.searchsorted(sums, top_p * sums[-1])]
        return int(tokens[np.searchsorted(sums, rng.random() * kept)])

    return choose


class Conversation:
    """Turns with one model. Without a chat template, each message is continued by itself."""

    def __init__(
        self,
        decoder: Decoder,
        tokenizer: Tokenizer,
        *,
        choose: Callable[[np.ndarray], int] = greedy,
        system: str | None = None,
        max_tokens: int | None = None,
    ) -> None:
        self._decoder, self._tokenizer, self._choose = decoder, tokenizer, choose
        self._context = decoder.card.context
        self._max_tokens = max_tokens or self._context
        self._system = [{"role": "system", "content": system}] if system else []
        self._turns: list[Message] = []
        # The tokens that the cache is known to hold.
        self._held: list[int] = []
        # What the user has to be told of the last answer.
        self.notes: list[str] = []

    def answer(self, message: str) -> Generator[str, None, None]:
        """Yields the answer piece by piece. One that is stopped is remembered as far as it got."""
        self.notes = []
        turns, prompt = self._fitted({"role": "user", "content": message})
        is_chat = self._tokenizer.text.chat_template is not None
        # SentencePiece drops the space before a first word, which a continuation needs.
        before = [] if is_chat else prompt
        skipped, tokens, shown = len(self._tokenizer.decode(before)), list[int](), ""
        try:
            for token in itertools.chain(self._generate(prompt), [None]):
                tokens += [] if token is None else [token]
                text = self._tokenizer.decode(before + tokens)[skipped:]
                # A character may have more bytes to come.
                text = text if token is None else text.rstrip("\N{REPLACEMENT CHARACTER}")
                if piece := text[len(shown) :]:
                    shown += piece
                    yield piece
        finally:
            if is_chat:
                self._turns = [*turns, {"role": "assistant", "content": shown}]

    def _fitted(self, message: Message) -> tuple[list[Message], list[int]]:
        """Returns the latest turns that leave room for an answer, and their tokens."""
        room = min(self._max_tokens, self._context // 4, _ROOM_TO_ANSWER)
        for first in range(0, len(self._turns) + 1, 2):
            turns = [*self._turns[first:], message]
            if len(prompt := self._tokenizer.prompt(self._system + turns)) + room <= self._context:
                break
        if (excess := len(prompt) - self._context) > 0:
            count = len(self._tokenizer.encode(message["content"]))
            raise InputError(
                f"this message has {count} tokens, and the context of {self._context} has room "
                f"for {max(count - excess, 0)}; shorten it, or export with a longer cache"
            )
        if not prompt:
            raise InputError("the tokenizer makes no tokens of this message; write another")
        if first:
            dropped = "the oldest turn is" if first == 2 else f"the {first // 2} oldest turns are"
            self.notes.append(f"{dropped} forgotten, to fit the context of {self._context} tokens")
        return turns, prompt

    def _generate(self, prompt: list[int]) -> Generator[int, None, None]:
        # A recurrent state cannot go back, so the cache serves only a prompt that extends it.
        held, self._held = self._held, []
        if not held or prompt[:-1][: len(held)] != held:
            self._decoder.reset()
        tokens = [*prompt]
        for token in self._decoder.generate(prompt[self._decoder.position :], self._choose):
            if token in self._tokenizer.text.stop_tokens:
                break
            if len(tokens) - len(prompt) == self._max_tokens:
                self.notes.append(
                    f"the answer is cut off at the limit of {self._max_tokens} tokens"
                )
                break
            tokens.append(token)
            yield token
        else:
            self.notes.append(
                f"the answer is cut off: the context of {self._context} tokens is full"
            )
        self._held = tokens[: self._decoder.position]
