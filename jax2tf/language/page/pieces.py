"""A SentencePiece model as a tokenizer.json, since its makers ship no JavaScript."""

import json
from collections.abc import Mapping

from jax2tf.errors import InputError

_NORMALISERS = ("identity", "nfkc", "nmt_nfkc")


def as_tokenizer_json(data: bytes, special_tokens: Mapping[str, int]) -> bytes:
    """Under "sentencepiece" is what that format cannot say, which sentencepiece.js applies."""
    from sentencepiece.sentencepiece_model_pb2 import ModelProto  # type: ignore[attr-defined]

    proto, kinds = ModelProto.FromString(data), ModelProto.SentencePiece
    trainer, rules, pieces = proto.trainer_spec, proto.normalizer_spec, proto.pieces
    normaliser = rules.name if rules.precompiled_charsmap else "identity"
    is_bpe = trainer.model_type == trainer.BPE
    is_usual = normaliser in _NORMALISERS and not trainer.treat_whitespace_as_suffix
    if not (is_usual and (is_bpe or trainer.model_type == trainer.UNIGRAM)):
        raise InputError(
            "the page reads only BPE and Unigram SentencePiece models, with NFKC or no "
            "normalisation; export the model with a tokenizer.json"
        )
    unknown = next(token for token, x in enumerate(pieces) if x.type == kinds.UNKNOWN)
    whole = {x.piece: token for token, x in enumerate(pieces) if x.type == kinds.USER_DEFINED}
    # BPE takes a user-defined symbol out first. For Unigram it is a piece of the best score, 0.
    usable = [kinds.NORMAL] if is_bpe else [kinds.NORMAL, kinds.USER_DEFINED]
    scores = [
        x.score if x.type in usable and x.piece not in special_tokens else None for x in pieces
    ]
    ranks = {x: n for n, x in enumerate(sorted({x for x in scores if x is not None}, reverse=True))}
    model: dict[str, object]
    if is_bpe:
        model = {"type": "BPE", "vocab": {x.piece: token for token, x in enumerate(pieces)}}
        model |= {"merges": [], "unk_token": pieces[unknown].piece}
        model |= {"byte_fallback": trainer.byte_fallback}
    else:
        vocab = [[x.piece, x.score] for x in pieces]
        model = {"type": "Unigram", "vocab": vocab, "unk_id": unknown}
    added = {**(whole if is_bpe else {}), **special_tokens}
    decoders: list[dict[str, object]] = [
        {"type": "Replace", "pattern": {"String": "▁"}, "content": " "},
        {"type": "ByteFallback"},
        {"type": "Fuse"},
        {"type": "Strip", "content": " ", "start": int(rules.add_dummy_prefix)},
        {"type": "Replace", "pattern": {"String": pieces[unknown].piece}, "content": " ⁇ "},
    ]
    file = dict.fromkeys(("normalizer", "pre_tokenizer", "post_processor")) | {
        "model": model,
        "added_tokens": [{"content": x, "id": i} for x, i in added.items()],
        "decoder": {"type": "Sequence", "decoders": decoders},
        "sentencepiece": {
            "normaliser": normaliser,
            "trims": rules.remove_extra_whitespaces,
            "prefix": " " * rules.add_dummy_prefix,
            "bytes": trainer.byte_fallback,
            "ranks": [None if x is None else ranks[x] for x in scores],
            "controls": [token for x, token in special_tokens.items() if x not in whole],
        },
    }
    return json.dumps(file).encode()
