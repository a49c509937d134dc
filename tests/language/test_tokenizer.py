"""Tokenizers as users have them, and conversations as Hugging Face encodes them."""

import json

import pytest
import sentencepiece
import tokenizers
from tokenizers_for_tests import CHATML, TURNS, save_json, save_sentencepiece

from jax2tf import InputError
from jax2tf.backends.common.language import Card
from jax2tf.language.tokenizer_files import read_tokenizer

pytestmark = pytest.mark.any_jax


def turns(*texts):
    return [{"role": ("user", "assistant")[i % 2], "content": x} for i, x in enumerate(texts)]


TALK = turns(" Is 1 < 2?\n", "Yes, the License says so.", "> a quote, and <b>tags</b> ")


def specials(tokenizer, tokens):
    texts = {token: text for text, token in tokenizer.text.special_tokens.items()}
    return [texts[token] for token in tokens if token in texts]


def as_transformers_does(loaded, messages=TALK):
    return loaded.apply_chat_template(messages, add_generation_prompt=True)


@pytest.mark.parametrize("kind", ["bytes", "unigram"])
def test_a_conversation_has_hugging_faces_tokens(tmp_path, kind):
    from transformers import PreTrainedTokenizerFast

    save_json(tmp_path, kind=kind, template="{{ bos_token }}" + CHATML)
    loaded = PreTrainedTokenizerFast.from_pretrained(tmp_path)
    for source in (tmp_path, tmp_path / "tokenizer.json", loaded):
        assert read_tokenizer(source).prompt(TALK) == as_transformers_does(loaded)


@pytest.mark.slow
def test_smollm2_from_hugging_faces_cache():
    from huggingface_hub import snapshot_download
    from transformers import AutoTokenizer

    folder = snapshot_download("HuggingFaceTB/SmolLM2-135M-Instruct", allow_patterns="*.json")
    tokenizer = read_tokenizer(f"{folder}/tokenizer.json")
    assert (tokenizer.text.start_token, tokenizer.text.stop_tokens) == (None, [2])
    assert tokenizer.prompt(TALK) == as_transformers_does(AutoTokenizer.from_pretrained(folder))


@pytest.mark.parametrize("kind", ["bytes", "unigram", "sentencepiece"])
def test_typed_special_tokens_stay_text(tmp_path, kind):
    if kind == "sentencepiece":
        tokenizer = read_tokenizer(save_sentencepiece(tmp_path), chat_template=TURNS)
    else:
        tokenizer = read_tokenizer(save_json(tmp_path, kind=kind))
    typed = "a" + "".join(tokenizer.text.special_tokens) + " b"
    tokens = tokenizer.prompt(turns(typed, typed, typed))
    assert specials(tokenizer, tokens) == specials(tokenizer, tokenizer.prompt(TALK)) != []
    assert tokenizer.decode(tokens).count(typed) == 3
    assert tokenizer.decode(tokenizer.encode(typed)) == typed


def test_no_special_token_is_made_across_a_seam(tmp_path):
    template = "<{% for m in messages %}{{ m.content | trim }}{% endfor %}|><|im_end|>"
    tokenizer = read_tokenizer(save_json(tmp_path, template=template))
    tokens = tokenizer.prompt(turns(" s> <file", "name> <|im_start "))
    assert specials(tokenizer, tokens) == ["<|im_end|>"]
    assert tokenizer.decode(tokens) == "<s> <filename> <|im_start|>"


def test_a_template_that_reads_a_messages_start_sees_it(tmp_path):
    template = "{{ 'command' if messages[0].content.startswith('/') else 'text' }}"
    tokenizer = read_tokenizer(save_json(tmp_path, template=template))
    assert tokenizer.decode(tokenizer.prompt(turns("/go"))) == "command"


def test_sentencepiece_gives_its_own_tokens(tmp_path):
    library = sentencepiece.SentencePieceProcessor(str(file := save_sentencepiece(tmp_path)))
    for source in (file, tmp_path, library):
        plain = read_tokenizer(source)
        assert plain.text.stop_tokens == [library.eos_id()]
        assert plain.prompt(turns("the Work")) == library.encode("the Work", add_bos=True)
    chat = read_tokenizer(file, chat_template=TURNS)
    assert chat.text.stop_tokens == [library.eos_id(), library.piece_to_id("<end_of_turn>")]
    text = "<start_of_turn>user\nthe Work<end_of_turn>\n<start_of_turn>assistant\n"
    want = library.encode(text, add_bos=True)
    assert chat.prompt(turns("the Work")) == want


def test_the_files_beside_a_link_are_read_as_windows_saves_them(tmp_path):
    blob = save_json(tmp_path / "blobs", template=None)
    settings = tokenizers.Tokenizer.from_file(str(blob))
    settings.enable_truncation(2)
    settings.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", None, [("<s>", 1)])
    blob.write_text(settings.to_str(), "utf-8-sig")
    (tmp_path / "tokenizer.json").symlink_to(blob)
    (tmp_path / "chat_template.jinja").write_text(CHATML, "utf-8-sig", newline="\r\n")
    (tmp_path / "generation_config.json").write_text('{"eos_token_id": [7, 8]}', "utf-16")
    tokenizer = read_tokenizer(tmp_path / "tokenizer.json")
    assert (tokenizer.text.start_token, tokenizer.text.stop_tokens) == (1, [7, 8, 3])
    assert tokenizer.prompt(TALK) == read_tokenizer(save_json(tmp_path / "clean")).prompt(TALK)


def test_keywords_override_the_files(tmp_path):
    file = save_json(tmp_path, eos_token="<|im_end|>")
    text = read_tokenizer(
        file, start_token="<s>", stop_tokens=["<filename>", 9], chat_template=None
    ).text
    assert (text.start_token, text.stop_tokens, text.chat_template) == (1, [4, 9], None)
    newline = read_tokenizer(file, stop_tokens="\n")
    assert newline.text.stop_tokens == newline.encode("\n")
    card = Card(context=8, vocab_size=384, prefill_lengths=[4], cache={"k": "k"}, text=text)
    assert Card.from_attachments(read_tokenizer(file).attachments(card)) == card


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"stop_tokens": ["the end"]}, "not one token"),
        ({"chat_template": "chatml"}, "Jinja template or its file"),
        ({"chat_template": "{% for %}"}, "TemplateSyntaxError"),
        ({"chat_template": "{{ raise_exception('no roles') }}"}, "no roles"),
        ({"chat_template": "{{ messages.__class__.__name__ }}"}, "SecurityError"),
    ],
)
def test_wrong_keywords_are_refused(tmp_path, options, message):
    with pytest.raises(InputError, match=message):
        read_tokenizer(save_json(tmp_path), **options)


@pytest.mark.parametrize("content", [None, "", "words", json.dumps({"model_max_length": 8})])
def test_what_is_no_tokenizer_is_refused(tmp_path, content):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(InputError, match="or a SentencePiece model"):
        read_tokenizer(tmp_path)
