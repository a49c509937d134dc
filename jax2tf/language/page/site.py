"""`write_chat_page`."""

import base64
import contextlib
import dataclasses
import hashlib
import json
import math
import os
import re
import shutil
from numbers import Real
from pathlib import Path

from jax2tf.backends.common import atomic, remote, scratch
from jax2tf.backends.common.destination import size_on_disk
from jax2tf.backends.common.format import Format
from jax2tf.backends.common.language import TOKENIZER_JSON, Card
from jax2tf.backends.litertlm import container
from jax2tf.backends.onnx import origin
from jax2tf.backends.selection import find_export
from jax2tf.errors import ExportError, InputError
from jax2tf.language.generation import read_export
from jax2tf.language.page.libraries import copy_libraries
from jax2tf.language.page.pieces import as_tokenizer_json
from jax2tf.language.tokenizer import Tokenizer

CHECKSUMS = "checksums.json"
# By the format: the script that runs it, and its runtime.
_LITERT, _ONNX = ("litert", "LiteRT.js"), ("onnx", "ONNX Runtime Web")
_RUNTIMES = {"tflite": _LITERT, "litertlm": _LITERT, "onnx": _ONNX}
# WebAssembly's 2 GiB hold the file, and a packed copy of its weights.
_MAX_BYTES = 2**30
_SAMPLES = [
    "Hello, world! It's 12,345.67 km to the café.",
    "I don't know; isn't that FAR?",
    "  def f(x):\n\treturn x**2  \n\n\n# 你好, Привет 🙂\u00a0\ufb01n",
]


def write_chat_page(
    export: str | os.PathLike[str],
    folder: str | os.PathLike[str],
    *,
    system: str | None = None,
    temperature: float = 0.7,
    overwrite: bool = False,
) -> Path:
    """Write a static site on which a language model chats in the browser, and return its folder.

    Args:
      export: A ".tflite" or ".litertlm" file or an ONNX folder from `export_language_model`.
      folder: A new or empty folder. It changes only once the site is whole.
      system: The system message of every conversation.
      temperature: Of sampling, among the 40 likeliest tokens with a top-p of 0.95; 0 is greedy.
      overwrite: Replace an earlier page at `folder`, unless one of its files was changed or added.
    """
    if not (isinstance(temperature, Real) and 0 <= float(temperature) < math.inf):
        raise InputError(f"`temperature` is a number from 0 up, not {temperature!r}")
    if any(remote.is_remote(remote.location(x)) for x in (export, folder)):
        raise InputError("a page is written from a local export to a local folder; copy them")
    path, site = find_export(export)[1], remote.location(folder).resolve()
    form, card, tokenizer = read_export(path)
    _check_runs_in_browsers(form, path)
    is_chat = card.text.chat_template is not None
    if system and not is_chat:
        raise InputError(f"{path} has no chat template, so it can have no system message")
    vocabulary = tokenizer.data
    if card.text.tokenizer != TOKENIZER_JSON:
        vocabulary = as_tokenizer_json(vocabulary, card.text.special_tokens)
    script, runtime = _RUNTIMES[form.name]
    # Each ONNX file loads its own copy of the weights, so the page takes one prefill.
    if script == "onnx":
        nearest = sorted(card.prefill_lengths, key=lambda length: abs(length - 32))
        card = dataclasses.replace(card, prefill_lengths=nearest[:1])
    settings = {
        "title": path.resolve().name.removesuffix(form.suffix or ""),
        "about": f"Runs on {runtime}, with a context of {card.context} tokens."
        + " It has no chat template, so it continues each message." * (not is_chat),
        "runner": f"{script}.js",
        "card": dataclasses.asdict(card),
        "system": system,
        "temperature": float(temperature),
        "samples": _samples(tokenizer, system),
    }
    try:
        _check_replaceable(site, overwrite)
        site.parent.mkdir(parents=True, exist_ok=True)
        with scratch.folder(site.parent, site.name) as work:
            (staged := work / "site").mkdir()
            copy_libraries(script, staged / "lib", work)
            for file in Path(__file__).with_name("static").iterdir():
                shutil.copyfile(file, staged / file.name)
            _copy_model(form.name, path, card, staged)
            (staged / TOKENIZER_JSON).write_bytes(vocabulary)
            (staged / "settings.json").write_text(json.dumps(settings))
            names = (name for name in remote.entries(staged) if not name.endswith("/"))
            checksums = {name: _checksum(staged / name) for name in names}
            (staged / CHECKSUMS).write_text(json.dumps(checksums, indent=1))
            _check_replaceable(site, overwrite)
            atomic.replace(staged, site)
    except OSError as error:
        raise ExportError(f"cannot write {site}: {error}; what was there is unchanged") from error
    return site


def is_page(folder: Path) -> bool:
    return not remote.is_remote(folder) and "chat.js" in _recorded(folder)


def _check_runs_in_browsers(form: Format, path: Path) -> None:
    if form.name not in _RUNTIMES:
        problem = "has a format that no browser runs; export it to a .tflite file"
    elif size_on_disk(path) > _MAX_BYTES:
        problem = "has over 1 GiB, which a browser cannot hold; export it with quantize='int4'"
    elif _RUNTIMES[form.name] == _LITERT and "int8" in _cache_dtypes(form, path):
        problem = "has an int8 cache, which LiteRT.js cannot take; export it to an ONNX folder"
    else:
        return
    raise InputError(f"{path} {problem}")


def _cache_dtypes(form: Format, path: Path) -> set[str]:
    return {x.dtype for x in form.read(path).contents().signatures["decode"].inputs.values()}


def _samples(tokenizer: Tokenizer, system: str | None) -> dict[str, object]:
    """Returns conversations with their tokens, which the page's tokenizer has to match."""
    if template := tokenizer.text.chat_template:  # Without the date, which changes.
        template = re.sub(r"strftime_now\s*\(", "(", template)
    tokenizer = Tokenizer(
        tokenizer.data, dataclasses.replace(tokenizer.text, chat_template=template)
    )
    first = [{"role": "system", "content": system}] if system else []
    turns = [
        {"role": x, "content": text} for x, text in zip(("user", "assistant", "user"), _SAMPLES)
    ]
    prompts = [[first + x, tokenizer.prompt(first + x)] for x in (turns[:1], turns)]
    return {"template": template, "prompts": prompts}


def _copy_model(kind: str, path: Path, card: Card, site: Path) -> None:
    if kind == "onnx":
        signatures = ["decode", *(f"prefill_{length}" for length in card.prefill_lengths)]
        for file in [path / origin.SHARED_WEIGHTS, *(path / f"{x}.onnx" for x in signatures)]:
            shutil.copyfile(file, site / file.name)
    else:
        copy = container.copy_graph if kind == "litertlm" else shutil.copyfile
        copy(path, site / "model.tflite")


def _checksum(file: Path) -> dict[str, object]:
    """Returns a file's size, and its hash in the form that `fetch` checks."""
    with file.open("rb") as data:
        digest = base64.b64encode(hashlib.file_digest(data, "sha256").digest()).decode()
    return {"size": file.stat().st_size, "integrity": f"sha256-{digest}"}


def _recorded(site: Path) -> dict[str, object]:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return {**json.loads((site / CHECKSUMS).read_bytes())}
    return {}


def _check_replaceable(site: Path, overwrite: bool) -> None:
    if site.is_file():
        raise InputError(f"{site} is a file; choose a folder for the page")
    recorded = _recorded(site) if is_page(site) else {}
    for file in (x for x in site.rglob("*") if not x.is_dir() and x.name != ".DS_Store"):
        name = file.relative_to(site).as_posix()
        is_ours = name in recorded and recorded[name] == _checksum(file)
        if not (is_ours or (recorded and name == CHECKSUMS)):
            raise InputError(
                f"{file} is not as jax2tf wrote it, so its folder is left alone even with "
                "overwrite; choose another folder"
            )
    if recorded and not overwrite:
        raise InputError(f"{site} holds a page; replace it with overwrite=True")
