"""Verifying a .litertlm file by chatting with it on Google's engine, in a child process."""

import itertools
import json
import pkgutil
from collections.abc import Iterable
from pathlib import Path
from typing import NamedTuple

import numpy as np

from jax2tf.backends import litertlm
from jax2tf.backends.common import scratch, timeouts
from jax2tf.backends.common.child_process import RuntimeProcess, python_command
from jax2tf.backends.common.language import NEXT_QUESTION, SENTENCEPIECE
from jax2tf.backends.litertlm import template
from jax2tf.errors import ExportError, InputError, VerificationError
from jax2tf.exporting.report import Report
from jax2tf.language import chat_template
from jax2tf.language.generation import Decoder, greedy
from jax2tf.language.tokenizer import Tokenizer

_MESSAGE = (
    "Tell me about the sea: where its salt comes from, why it has tides twice a day, what lives in "
    "its deepest parts, and how sailors found their way across it before they had any maps."
)
_ANSWER_LENGTH = 16
# Two logits that are closer than this, over the logits' spread, may swap by rounding.
_TIE, _QUANTISED_TIE = 2e-3, 0.15
_OTHER_TEMPLATE = "give a simpler `chat_template`, or export a .tflite file"


class Turn(NamedTuple):
    """A message, and the greedy answer that the engine should give."""

    message: str
    answer: list[int]
    # Whether a stop token follows.
    stops: bool
    # The number of tokens before the first near tie, if there is one.
    certain: int | None


def check_prefill_lengths(lengths: Iterable[int]) -> None:
    for length in lengths:
        if length > 10 and all(length % n for n in range(2, length)):
            raise InputError(
                f"LiteRT-LM takes a prime above 10 for a placeholder; in `prefill_lengths`, "
                f"use {length + 1} for {length}"
            )


def for_engine(tokenizer: Tokenizer) -> Tokenizer:
    """Returns a tokenizer in which the engine finds the template's special tokens.

    SentencePiece never reads a control symbol such as </s> from text, so those become user-defined.
    """
    if tokenizer.text.tokenizer != SENTENCEPIECE:
        return tokenizer
    # The class is generated as its module is imported.
    model = pkgutil.resolve_name("sentencepiece.sentencepiece_model_pb2:ModelProto")()
    model.ParseFromString(tokenizer.data)
    for piece in model.pieces:
        # The engine writes a leading start token by its id.
        if piece.type == piece.CONTROL and piece.piece in tokenizer.text.outline[1:]:
            piece.type = piece.USER_DEFINED
    return Tokenizer(model.SerializeToString(), tokenizer.text)


def _prompt(tokenizer: Tokenizer, message: str) -> list[int]:
    """Returns a first turn's tokens. The engine encodes what follows the start token by itself."""
    text, messages = tokenizer.text, [{"role": "user", "content": message}]
    if text.chat_template is None or (start := template.start_token(text)) is None:
        return tokenizer.prompt(messages)
    whole = chat_template.render(text.chat_template, text.template_variables, messages)
    return [
        start,
        *tokenizer.encode_template(whole.removeprefix(text.template_variables["bos_token"])),
    ]


def expected_turn(
    decoder: Decoder, tokenizer: Tokenizer, *, quantised: bool = False
) -> Turn | None:
    """Returns a turn as the decoder answers it, or None if the context has no room for one."""
    card, lengths = decoder.card, decoder.card.prefill_lengths
    count = min(_ANSWER_LENGTH, card.context // 4)
    # Long enough for a prefill of each length, where that leaves room to answer.
    most = len(_prompt(tokenizer, "")) + sum(lengths) + count
    most = min(most, card.context - max(count, min(lengths)))
    words = [*itertools.islice(itertools.cycle(_MESSAGE.split()), most)]
    for message in (" ".join(words[:n]) for n in range(len(words), 0, -1)):
        prompt = _prompt(tokenizer, message)
        if 0 < len(prompt) < most:
            break
    else:
        return None
    ties = []

    def choose(logits: np.ndarray) -> int:
        second, first = np.partition(logits, -2)[-2:]
        spread = np.subtract(*np.percentile(logits, [84, 16], method="nearest")) / 2
        ties.append(first - second <= (_QUANTISED_TIE if quantised else _TIE) * spread)
        return greedy(logits)

    answer: list[int] = []
    decoder.reset()
    for token in decoder.generate(prompt, choose):
        # The engine cannot write a token that only the model has.
        if token in card.text.stop_tokens or token >= tokenizer.size or len(answer) == count:
            break
        answer.append(token)
    stops = token in card.text.stop_tokens
    return Turn(message, answer, stops, ties.index(True) if any(ties) else None)


def verify(path: Path, tokenizer: Tokenizer, turn: Turn | None, report: Report) -> None:
    """Raises unless the engine reads and answers as expected, and adds that to the report."""
    if turn is None or not (turn.answer or turn.stops):
        why = "the model writes tokens that its tokenizer lacks" if turn else "no question fits"
        return report.warnings.append(f"the file was not tried on LiteRT-LM's engine: {why}")
    prompt, answer, texts, follow_up, follow_up_tokens = _talk(path, turn)
    text = tokenizer.text
    wanted = template.after_stop(text) + NEXT_QUESTION + text.outline.partition(NEXT_QUESTION)[2]
    marks = [
        [token for token in tokens if token in text.special_tokens.values()]
        for tokens in (follow_up_tokens, tokenizer.encode_template(wanted))
    ]
    if prompt != _prompt(tokenizer, turn.message) or follow_up != wanted or marks[0] != marks[1]:
        way_out = _OTHER_TEMPLATE
        if text.tokenizer == SENTENCEPIECE:
            way_out = "give a tokenizer.json, which has the tokens that were added to SentencePiece"
        raise VerificationError(
            f"LiteRT-LM's engine makes other tokens of a conversation than it should; {way_out}"
        )
    if _letters(answer) == _letters(texts[-1]):
        same = f"{len(turn.answer) + turn.stops} greedy tokens"
    elif turn.certain is not None and _letters(answer).startswith(_letters(texts[turn.certain])):
        same = f"{turn.certain} greedy tokens, up to a near tie"
    else:
        raise VerificationError(
            f"LiteRT-LM's engine answers {answer!r:.200}, and should answer {texts[-1]!r:.200}; "
            "export a .tflite file, which runs on LiteRT itself, and please report this"
        )
    report.verification += f"; a chat on LiteRT-LM's engine has the same {same}"


def _talk(path: Path, turn: Turn) -> tuple[list[int], str, list[str], str, list[int]]:
    command = python_command(Path(litertlm.__file__).with_name("worker.py"))
    advice = "if memory did not run out, export a .tflite file"
    count = len(turn.answer) + 2 * turn.stops  # With room to run past the stop token.
    request = {"message": turn.message, "expected": turn.answer, "count": count}
    with (
        scratch.folder(None, "engine") as folder,
        RuntimeProcess("LiteRT-LM's engine", [*command, str(folder)], advice) as engine,
    ):
        try:
            reply = engine.call(path, {}, timeouts.seconds_allowed(), **request)
        except ExportError as error:
            if "template" not in str(error):
                raise
            raise ExportError(f"{error}. It has only part of Jinja; {_OTHER_TEMPLATE}") from None
    return json.loads(reply.arrays["json"].tobytes())


def _letters(text: str) -> str:
    """Leaves out what depends on where a stream of tokens is cut: broken characters, and spaces."""
    return text.replace("\N{REPLACEMENT CHARACTER}", "").strip()
