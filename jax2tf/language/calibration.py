"""The text that calibrates a quantised language model and measures it: the user's, or its own."""

import itertools
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf.errors import InputError
from jax2tf.language.generation import Decoder
from jax2tf.language.tokenizer import Tokenizer
from jax2tf.language.verification import Call, call

# Those that end like a sentence are asked through the chat template, and the others continued.
# Answers alone would fit the weights to one style.
_OPENINGS = (
    "Write a short story about a lighthouse keeper.",
    "Why did the Roman Empire fall?",
    "The following example shows how",
    "How do vaccines work?",
    "In 1923, the",
    "According to a report published on Tuesday,",
    "Write a Python function that tests whether a number is prime, and explain it.",
    "This chapter describes",
)
_PASSAGE, _FEWEST_TOKENS, _MOST_TOKENS = 128, 1024, 3072
_HELD_OUT_EVERY, _MOST_HELD_OUT = 4, 384


class Passages(NamedTuple):
    """Texts of one length, as tokens."""

    calibrating: list[list[int]]
    # Each of the others, as calls with the float32 model's logits.
    held_out: list[list[Call]]
    description: str


def checked_texts(examples: object) -> list[str]:
    texts = list(examples) if isinstance(examples, Iterable) else [examples]
    texts = [examples] if isinstance(examples, str) else texts
    if wrong := [text for text in texts if not isinstance(text, str)]:
        raise InputError(
            f"`examples` are texts like those that the model will read, not {wrong[0]!r:.60}"
        )
    return [text for text in texts if isinstance(text, str) and text.strip()]


def passage_length(context: int, block: int) -> int:
    return min(_PASSAGE, context) // block * block


def make_passages(
    decoder: Decoder, tokenizer: Tokenizer, texts: Sequence[str], length: int, *, calibrate: bool
) -> Passages:
    """Cuts the texts into passages. Where they are too few, the float32 `decoder` writes more."""
    given = _cut(tokenizer, texts, length)
    prompts = [
        tokenizer.prompt([{"role": "user", "content": text}])
        if text.endswith((".", "?"))
        else _cut(tokenizer, [text], length)[0]
        for text in _OPENINGS
    ]
    missing = max(_FEWEST_TOKENS // length - len(given), 0)
    # A long prompt loses its middle, since the ends hold the template's marks.
    most = length // 2
    prompts = [x if len(x) <= most else x[: most // 4] + x[most // 4 - most :] for x in prompts]
    openings = itertools.islice(itertools.cycle(prompts), missing)
    rng, calibrating, held_out = np.random.default_rng(0), list[list[int]](), list[list[Call]]()

    def sample(logits: np.ndarray) -> int:
        return int(np.argmax(logits + rng.gumbel(size=logits.shape)))

    sources = set()
    for number, tokens in enumerate([*given, *openings], 1):
        decoder.reset()
        if number % _HELD_OUT_EVERY == 2 and len(held_out) * length < _MOST_HELD_OUT:
            sources.add("the examples" if number <= len(given) else "the model's own text")
            # Every prefill length reads a part of the opening, so that each is measured.
            lengths, calls = sorted(decoder.card.prefill_lengths, reverse=True), []
            share = min(len(tokens) - 1, length // 4) // len(lengths)
            for size in lengths if share else ():
                if (start := decoder.position) + size <= decoder.card.context:
                    calls.append(call(decoder, tokens[start : start + min(share, size)], size))
            while (start := decoder.position) < length:
                new = tokens[start : start + 1] or [sample(np.asarray(calls[-1].logits))]
                calls.append(call(decoder, new, 1))
            held_out.append(calls)
        elif calibrate:
            written = itertools.islice(decoder.generate(tokens, sample), length - len(tokens))
            calibrating.append([*tokens, *written])
    count = sum(x.logits is not None for calls in held_out for x in calls)
    description = f"{count} tokens of {' and '.join(sorted(sources))}, held out from calibration"
    return Passages(calibrating, held_out, description)


def _cut(tokenizer: Tokenizer, texts: Sequence[str], length: int) -> list[list[int]]:
    """Passages from all over the texts. The last may be short."""
    first = [] if (token := tokenizer.text.start_token) is None else [token]
    tokens, size = tokenizer.encode("\n\n".join(texts)), length - len(first)
    starts = range(0, len(tokens), size)
    spread = starts[:: -(-len(starts) * length // _MOST_TOKENS) or 1]
    return [[*first, *tokens[start : start + size]] for start in spread]
