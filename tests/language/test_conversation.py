"""Turns, streaming and sampling, on a model that recites a text and notes what it has read."""

import re

import numpy as np
import pytest
from tokenizers_for_tests import save_json, save_sentencepiece

from jax2tf import InputError
from jax2tf.backends.common.language import Card
from jax2tf.language.chat import Conversation, sampler
from jax2tf.language.generation import Decoder
from jax2tf.language.tokenizer_files import read_tokenizer

pytestmark = pytest.mark.any_jax


class Reciter:
    def __init__(self, tokenizer, text, context=128, **options):
        self.tokenizer, self.cache, self.reads = tokenizer, [], 0
        self.script = tokenizer.encode(text) + tokenizer.text.stop_tokens[:1]
        card = Card(
            context=context, vocab_size=384, prefill_lengths=[8, 32], cache={}, text=tokenizer.text
        )
        self.chat = Conversation(Decoder(self.run, card), tokenizer, choose=self.choose, **options)
        self.context = context

    def run(self, signature, tokens, positions):
        assert (
            positions[0] in (0, len(self.cache)) and positions[0] + len(positions) <= self.context
        )
        count = 1 + np.count_nonzero(positions[1:])
        self.cache[positions[0] :] = tokens[0, :count].tolist()
        self.reads += count
        return np.zeros(384)

    def choose(self, logits):
        return next(self.next)

    def answer(self, message):
        self.next = iter(self.script)
        return self.chat.answer(message)

    def ask(self, message):
        return "".join(self.answer(message))


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    return read_tokenizer(save_json(tmp_path_factory.mktemp("tokenizer")))


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


def test_text_comes_in_whole_characters(tokenizer):
    assert [*Reciter(tokenizer, "é😀日").answer("hi")] == ["é", "😀", "日"]


def test_sentencepiece_continues_with_its_spaces(tmp_path):
    model = Reciter(read_tokenizer(save_sentencepiece(tmp_path)), "of the Work 😀")
    assert model.ask("copies") == model.ask("parts") == " of the Work 😀"
    assert model.tokenizer.decode(model.cache) == "parts of the Work 😀"


def test_later_turns_read_only_what_is_new(tokenizer):
    model = Reciter(tokenizer, "Yes.")
    assert model.ask("One?") == model.ask("Two?") == "Yes."
    assert model.cache == tokenizer.prompt(turns("One?", "Yes.", "Two?")) + model.script[:-1]
    assert model.reads == len(model.cache) and model.chat.notes == []


def test_a_stopped_answer_is_remembered_as_far_as_it_got(tokenizer):
    model = Reciter(tokenizer, "é😀日")
    next(pieces := model.answer("One?"))
    pieces.close()
    model.ask("Two?")
    assert model.cache == tokenizer.prompt(turns("One?", "é", "Two?")) + model.script[:-1]


def test_dropped_turns_are_reported_and_the_system_message_stays(tokenizer):
    model, notes = Reciter(tokenizer, "Yes.", system="Be brief."), []
    for number in range(4):
        assert model.ask(f"Number {number}?") == "Yes."
        notes += model.chat.notes
    text = tokenizer.decode(model.cache)
    assert "forgotten" in notes[0] and "Be brief." in text and "Number 0" not in text


@pytest.mark.parametrize(("limit", "note"), [(None, "context of 128"), (5, "limit of 5")])
def test_an_answer_that_is_cut_off_says_so(tokenizer, limit, note):
    model = Reciter(tokenizer, "#" * 200, max_tokens=limit)
    assert len(model.ask("Go")) == (limit or 129 - len(tokenizer.prompt(turns("Go"))))
    assert "cut off" in model.chat.notes[0] and note in model.chat.notes[0]


def test_the_limit_of_a_message_is_the_real_one(tokenizer):
    model = Reciter(tokenizer, "Yes.")
    with pytest.raises(InputError, match="has 500 tokens") as error:
        model.ask("#" * 500)
    limit = int(re.search(r"room for (\d+)", str(error.value))[1])
    assert model.ask("#" * limit)
    with pytest.raises(InputError):
        model.ask("#" * (limit + 1))


@pytest.mark.parametrize(
    ("temperature", "top_k", "top_p", "weights"),
    [
        (1, 0, 1, [1, 4, 0, 3, 2]),
        (0.5, 0, 1, [1, 16, 0, 9, 4]),
        (1, 3, 1, [0, 4, 0, 3, 2]),
        (1, 9, 0.6, [0, 4, 0, 3, 0]),
        (0, 0, 1, [0, 1, 0, 0, 0]),
    ],
)
def test_sampling_has_the_asked_distribution(temperature, top_k, top_p, weights):
    logits = np.float32([0, np.log(4), -np.inf, np.log(3), np.log(2)]) + 500
    choose = sampler(temperature, top_k, top_p, seed=0)
    counts = np.bincount([choose(logits) for _ in range(2000)], minlength=5)
    np.testing.assert_allclose(counts / 2000, np.divide(weights, sum(weights)), atol=0.035)
    assert list(counts > 0) == [weight > 0 for weight in weights]
