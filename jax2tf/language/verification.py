"""Verifying by generating: conversations are recorded in JAX, and replayed on the export."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from jax2tf.backends.common import stored_cases
from jax2tf.backends.common.language import Card
from jax2tf.errors import VerificationError
from jax2tf.exporting.recording import by_budget
from jax2tf.exporting.report import Report
from jax2tf.exporting.verify.compare import Difference, largest
from jax2tf.language.agreement import check_finite
from jax2tf.language.cache_roles import CacheRoles
from jax2tf.language.generation import Decoder, greedy
from jax2tf.language.reference import Reference, logit_error
from jax2tf.language.tokenizer import Tokenizer

# The tokens generated in a row, and after each other prefill.
_ANSWER, _FEW = 24, 3
_MOST_CHUNKS_BETWEEN = 2
_QUESTION = "Why is the sky blue by day, and red when the sun sets?"


class Call(NamedTuple):
    """One call of the signature that takes `length` tokens, with the logits that it should give."""

    length: int
    start: int
    tokens: Sequence[int]
    logits: np.ndarray | None


def jax_decoder(reference: Reference, roles: CacheRoles, card: Card, block: int) -> Decoder:
    """The user's step behind an export's interface. It is never given padding."""
    cache, end = reference.step.initial, 0

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> np.ndarray | None:
        nonlocal cache, end
        start, count = int(positions[0]), 1 + int(np.count_nonzero(positions[1:]))
        if start != end:
            cache = roles.moved(cache, start) if start else reference.step.initial
        logits, cache = reference.read(cache, tokens[0, :count].tolist(), start, block)
        check_finite(logits, (end := start + count) - 1)
        return logits[-1] if signature == "decode" else None

    return Decoder(run, card)


def call(decoder: Decoder, tokens: Sequence[int], length: int) -> Call:
    return Call(length, decoder.position, tokens, decoder.call(tokens, length))


def record(in_jax: Decoder, reference: Reference) -> list[Call]:
    """Conversations that use each prefill length, with little padding and with much."""
    context, lengths = in_jax.card.context, sorted(in_jax.card.prefill_lengths)
    calls, longest = list[Call](), lengths[-1]

    def turn(length: int, padding: int, answer: int) -> None:
        if (count := length - padding) > 0:
            calls.append(call(in_jax, reference.random_tokens(count), length))
        (token,) = reference.random_tokens(1)
        for _ in range(min(answer, context - in_jax.position)):
            calls.append(call(in_jax, [token], 1))
            token = greedy(np.asarray(calls[-1].logits))

    # The first runs to the last position. It skips parts of a long context, whose rows stay empty
    # in both; so each answer overwrites its prefill's padding, which would else come into view.
    in_jax.reset()
    turns = min(context // longest, 2 + _MOST_CHUNKS_BETWEEN)
    for start in np.linspace(0, context - longest, turns).astype(int):
        in_jax.position = int(start)
        few = min(_FEW, longest // 3) or 1
        if start == context - longest:  # The padding of the second prefill passes the end.
            turn(longest, 2 * few, 0)
        turn(longest, few if in_jax.position == start else longest - few, few)
    # The others start over what that has left in the cache.
    in_jax.reset()
    turn(longest, longest - 2, _ANSWER)
    for length in lengths[:-1]:
        if in_jax.position + length >= context:
            in_jax.reset()
        turn(length, 0, _FEW)
    in_jax.reset()
    turn(1, 1, _FEW)
    return calls


def converse(in_jax: Decoder, tokenizer: Tokenizer, count: int) -> list[Call]:
    """After each prefill, `count` tokens of a question and its answer. Quantisation suits text."""
    prompt, calls = tokenizer.prompt([{"role": "user", "content": _QUESTION}]), []
    for length in in_jax.card.prefill_lengths or [1]:
        in_jax.reset()
        calls.append(call(in_jax, prompt[:-1][:length], length))
        for place in range(in_jax.position, in_jax.card.context)[
            : _FEW if count is True else count
        ]:
            token = prompt[place] if place < len(prompt) else greedy(np.asarray(calls[-1].logits))
            calls.append(call(in_jax, [token], 1))
    return calls


def as_test_cases(calls: Sequence[Call], card: Card, report: Report) -> list[stored_cases.Call]:
    """The calls as the signatures take them, with the limit that the export was held to."""
    alike, cases = [x.logits for x in calls if x.logits is not None], []

    def run(signature: str, tokens: np.ndarray, positions: np.ndarray) -> None:
        cases.append(
            stored_cases.Call(signature, {"tokens": tokens, "input_pos": positions}, {}, {})
        )

    decoder = Decoder(run, card)
    for each in calls:
        decoder.position = each.start
        decoder.call(each.tokens, each.length)
        if each.logits is not None:
            logits, limit = each.logits.reshape(1, 1, -1), report.tolerance or 0
            cases[-1].expected["logits"] = by_budget(logits, alike, limit, is_logits=True)
    return cases


def replay(
    decoder: Decoder, calls: Sequence[Call]
) -> Iterator[tuple[Call, np.ndarray, np.ndarray]]:
    """Makes the same calls. Yields those that have logits, with the decoder's and their own."""
    for each in calls:
        decoder.position = each.start
        got = decoder.call(each.tokens, each.length)
        if each.logits is not None:
            yield each, np.asarray(got), each.logits


def verify(decoder: Decoder, calls: Sequence[Call], tolerance: float, report: Report) -> None:
    """Raises unless all logits are JAX's, and records in the report what was found.

    The greedy token can then be another only where JAX's two best differ by a rounding error.
    """
    errors, ties = list[Difference](), 0
    for each, got, want in replay(decoder, calls):
        errors.append(error := logit_error(got, want))
        if error.relative > tolerance:
            place = next(i for i, x in enumerate(calls) if x is each)
            last = next(x for x in calls[place::-1] if x.length > 1 or not x.start)
            history = f"after prefill_{last.length}" if last.length > 1 else "with no prefill"
            raise VerificationError(
                f"at position {each.start:,}, {history}, the export's logits differ from JAX's by "
                f"{error.relative:.2g} (tolerance {tolerance:g}); its greedy token is "
                f"{greedy(got)}, and JAX's {greedy(want)}. If the step rounds coarsely, as into an "
                "int8 cache, raise `tolerance`; if not, please report this. Nothing was exported."
            )
        ties += greedy(got) != greedy(want)
    report.tolerance, (report.max_error, report.max_abs_error) = tolerance, largest(errors)
    report.verification = (
        f"{len(errors) - ties} greedy tokens are JAX's"
        + f" and {ties} more are tied with JAX's" * bool(ties)
        + f", after each prefill and up to position {max(x.start for x in calls):,}"
    )
