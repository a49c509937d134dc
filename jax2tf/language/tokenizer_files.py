"""Reading a user's tokenizer, and what the files beside it say of special tokens and chatting."""

import dataclasses
import json
import numbers
import os
import re
import tempfile
from collections.abc import Iterable, Sequence
from pathlib import Path

from jax2tf.backends.common.format import is_installed
from jax2tf.backends.common.language import (
    ANSWER,
    NEXT_QUESTION,
    QUESTION,
    SENTENCEPIECE,
    TOKENIZER_JSON,
    TextFormat,
)
from jax2tf.errors import InputError, MissingDependencyError, summary
from jax2tf.language import chat_template as templates
from jax2tf.language.tokenizer import (
    HuggingFaceVocabulary,
    SentencePieceVocabulary,
    Tokenizer,
    Vocabulary,
)

Token = int | str
AUTO = "auto"
_FILE_NAMES = (TOKENIZER_JSON, SENTENCEPIECE, "spiece.model", "sentencepiece.bpe.model")
# For a tokenizer.json that comes alone.
_USUAL_ENDS = r"</s>|<eos>|\[EOS\]|<end_of_turn>|<\|(endoftext|end_of_text|im_end|eot_id|end)\|>"
_SYMBOL = r"<.+>|\[.+\]"
_WANTED = "give a tokenizer.json or a SentencePiece model, its folder, or a loaded AutoTokenizer"
_BOM = b"\xef\xbb\xbf"


def read_tokenizer(
    source: object,
    *,
    start_token: Token | None = AUTO,
    stop_tokens: Token | Sequence[Token] | None = AUTO,
    chat_template: str | os.PathLike[str] | None = AUTO,
) -> Tokenizer:
    """Returns the tokenizer in a file, a folder or an object. What is "auto" is read beside it."""
    check_installed()
    with tempfile.TemporaryDirectory() as scratch:
        file = _file_of(source, Path(scratch))
        # Not resolved: in Hugging Face's cache the files are links into a folder of hashes.
        folder = file.parent
        config = _json(folder / "special_tokens_map.json") | _json(folder / "tokenizer_config.json")
        template = _template(folder, config) if chat_template == AUTO else _given(chat_template)
        template = templates.without_training_marks(template) if template else None
        data, vocabulary, added = _load(file, config)

    def id_of(token: object, option: str) -> int:
        found = added.get(token, vocabulary.id_of(token)) if isinstance(token, str) else token
        if found is None and len(tokens := vocabulary.encode(str(token), special=True)) == 1:
            found = tokens[0]  # Such as a newline, which the vocabulary spells in its own way.
        if isinstance(found, numbers.Integral) and int(found) >= 0:
            return int(found)
        raise InputError(
            f"{token!r} is not one token of {file.name}; set `{option}` to the text or id of one"
        )

    variables = _named_tokens(config, vocabulary)
    is_start_given = start_token not in (AUTO, None)
    if start_token == AUTO:
        start_token = _start_token(config, vocabulary, variables)
    start = None if start_token is None else id_of(start_token, "start_token")
    stops = _listed(stop_tokens)
    if stops == [AUTO]:
        stops = _configured_stops(folder) + _listed(variables.get("eos_token"))
        stops = stops or [x for x in added if re.fullmatch(_USUAL_ENDS, x)]
    stop_ids = [id_of(token, "stop_tokens") for token in stops]
    for name, token in (("bos_token", start), ("eos_token", next(iter(stop_ids), None))):
        if token is not None and (
            name not in variables or (name == "bos_token" and is_start_given)
        ):
            variables[name] = vocabulary.piece(token)

    outline = _outline(template, variables)
    if template and is_start_given and not outline.startswith(variables["bos_token"]):
        outline = _outline(template := "{{ bos_token }}" + template, variables)
    # Some models leave their roles' tokens unmarked. Templates look for reasoning in an answer.
    in_use = re.sub("</?think>", "", outline) + " ".join(variables.values())
    special = _special_tokens(vocabulary, added, config, {start, *stop_ids}, in_use)
    text = TextFormat(
        tokenizer=vocabulary.file_name,
        special_tokens=special,
        start_token=start,
        chat_template=template,
        template_variables=variables,
        outline=outline,
    )
    if _listed(stop_tokens) == [AUTO]:  # Many configs lack the token that ends a turn.
        stop_ids += [special[x] for x in special if text.between_turns().lstrip().startswith(x)]
    return Tokenizer(data, dataclasses.replace(text, stop_tokens=[*dict.fromkeys(stop_ids)]))


def check_installed() -> None:
    if not all(map(is_installed, ("jinja2", "sentencepiece", "tokenizers"))):
        raise MissingDependencyError(
            "this needs the `language` extra: pip install jinja2 sentencepiece tokenizers"
        )


def _file_of(source: object, scratch: Path) -> Path:
    """Returns the tokenizer's file. One that is already loaded is saved in `scratch`."""
    if isinstance(source, str | os.PathLike):
        path = Path(source).expanduser()
    elif hasattr(source, "save_pretrained"):
        source.save_pretrained(path := scratch)
    elif hasattr(source, "to_str"):
        (path := scratch / TOKENIZER_JSON).write_bytes(source.to_str().encode())
    elif hasattr(source, "serialized_model_proto"):
        (path := scratch / SENTENCEPIECE).write_bytes(source.serialized_model_proto())
    else:
        raise InputError(f"`tokenizer` cannot be a {type(source).__name__}; {_WANTED}")
    for file in [path, *(path / name for name in _FILE_NAMES), *sorted(path.glob("*.model"))]:
        if file.is_file():
            return file
    raise InputError(f"there is no tokenizer at {path}; {_WANTED}")


def _load(file: Path, config: dict[str, object]) -> tuple[bytes, Vocabulary, dict[str, int]]:
    """Returns the file's contents, its vocabulary, and the tokens that were added to that."""
    data, declared = file.read_bytes(), _declared(config)
    try:
        if not re.match(rb'\s*\{\s*"', data.removeprefix(_BOM)):
            return data, SentencePieceVocabulary(data, {}), {x: i for i, (x, _) in declared.items()}
        vocabulary = HuggingFaceVocabulary(data.removeprefix(_BOM), {})
    except Exception as error:  # The libraries raise plain exceptions.
        raise InputError(
            f"cannot read the tokenizer {file}; {_WANTED} ({summary(error)})"
        ) from None
    library = vocabulary.library
    # Settings left from training would cut or pad a prompt.
    library.no_truncation()
    library.no_padding()
    # As transformers does, for tokens that only tokenizer_config.json lists.
    known = library.get_added_tokens_decoder()
    library.add_tokens([text for token, (text, _) in declared.items() if token not in known])
    added = {x.content: token for token, x in sorted(library.get_added_tokens_decoder().items())}
    return library.to_str().encode(), vocabulary, added


def _declared(config: dict[str, object]) -> dict[int, tuple[str, bool]]:
    """Returns the added tokens of a tokenizer_config.json, each with whether it is special."""
    listed = config.get("added_tokens_decoder")
    items = listed.items() if isinstance(listed, dict) else ()
    return dict(sorted((int(token), (x["content"], bool(x.get("special")))) for token, x in items))


def _special_tokens(
    vocabulary: Vocabulary,
    added: dict[str, int],
    config: dict[str, object],
    marked: set[int | None],
    in_use: str,
) -> dict[str, int]:
    """Returns the added tokens that are marked as special, or whose text is `in_use`."""
    marked = marked | {token for token, (_, is_special) in _declared(config).items() if is_special}
    marked |= {
        added.get(_content(x) or "") for x in _listed(config.get("additional_special_tokens"))
    }
    if isinstance(vocabulary, HuggingFaceVocabulary):
        marked |= {i for i, x in vocabulary.library.get_added_tokens_decoder().items() if x.special}
    elif isinstance(vocabulary, SentencePieceVocabulary):
        marked |= {i for i in range(vocabulary.size) if vocabulary.library.is_control(i)}
        # The library does not say which symbols are user-defined, but their form does.
        pieces = enumerate(map(vocabulary.piece, range(vocabulary.size)))
        added = {x: i for i, x in pieces if i in marked or re.fullmatch(_SYMBOL, x)} | added
    marked |= {token for x, token in added.items() if x in in_use and re.fullmatch(_SYMBOL, x)}
    return {
        text: token
        for text, token in added.items()
        if token in marked and token != vocabulary.unknown and text.strip()[1:]
    }


def _outline(template: str | None, variables: dict[str, str]) -> str:
    turns = [("user", QUESTION), ("assistant", ANSWER), ("user", NEXT_QUESTION)]
    messages = [{"role": role, "content": content} for role, content in turns]
    return templates.render(template, variables, messages) if template else ""


def _named_tokens(config: dict[str, object], vocabulary: Vocabulary) -> dict[str, str]:
    """Returns the text of `bos_token`, `eos_token` and the like."""
    found = {k: text for k, x in config.items() if k.endswith("_token") and (text := _content(x))}
    if isinstance(vocabulary, SentencePieceVocabulary):
        own = {"bos_token": vocabulary.library.bos_id(), "eos_token": vocabulary.library.eos_id()}
        return {name: vocabulary.piece(token) for name, token in own.items() if token >= 0} | found
    return found


def _configured_stops(folder: Path) -> list[object]:
    for name in ("generation_config.json", "config.json"):
        if found := _listed(_json(folder / name).get("eos_token_id")):
            return [token for token in found if token != -1]
    return []


def _start_token(
    config: dict[str, object], vocabulary: Vocabulary, variables: dict[str, str]
) -> Token | None:
    if config.get("add_bos_token") is None and isinstance(vocabulary, HuggingFaceVocabulary):
        encoding = vocabulary.library.encode("a")
        return encoding.ids[0] if encoding.special_tokens_mask[:1] == [1] else None
    return None if config.get("add_bos_token") is False else variables.get("bos_token")


def _template(folder: Path, config: dict[str, object]) -> str | None:
    if (file := folder / "chat_template.jinja").is_file():
        return _text(file)
    found = config.get("chat_template") or _json(folder / "chat_template.json").get("chat_template")
    if isinstance(found, list):
        return next((x["template"] for x in found if x["name"] == "default"), None)
    return found if isinstance(found, str) else None


def _given(template: str | os.PathLike[str] | None) -> str | None:
    if template is None or (isinstance(template, str) and re.search(r"\{[{%]", template)):
        return template
    if isinstance(template, str | os.PathLike) and os.path.isfile(template):
        return _text(Path(template))
    raise InputError(f"`chat_template` is a Jinja template or its file, not {template!r:.80}")


def _text(file: Path) -> str:
    try:
        return file.read_text(encoding="utf-8-sig")
    except UnicodeError:
        raise InputError(f"cannot read {file}; save it as UTF-8") from None


def _json(file: Path) -> dict[str, object]:
    try:
        return {**json.loads(file.read_bytes())} if file.is_file() else {}
    except (ValueError, TypeError) as error:
        raise InputError(f"cannot read {file} ({error}); mend it, or move it away") from None


def _content(token: object) -> str | None:
    """Returns the text of a token, which a config gives alone or with its settings."""
    text = token.get("content") if isinstance(token, dict) else token
    return text if isinstance(text, str) else None


def _listed(items: object) -> list[object]:
    if isinstance(items, Iterable) and not isinstance(items, str):
        return [*items]
    return [] if items is None else [items]
